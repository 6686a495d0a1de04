import hashlib
import json

import pytest
import yaml

from batten_invoke.guards.vendoring import PRECONDITION_PATH, read_workflow_step
from batten_invoke.guards.workflow_lint import is_always_false, lint_workflows
from tests.sandbox import Repository

(STEP,) = yaml.safe_load(read_workflow_step())
CHECKOUT = {"uses": "actions/checkout@v5"}
NOT_DRAFT = "${{ !github.event.pull_request.draft }}"
EVENTS = {"pull_request": {"types": ["synchronize", "ready_for_review"]}}
VALID_JOB = {"if": NOT_DRAFT, "permissions": {"actions": "write"}, "steps": [STEP, CHECKOUT]}


def render_workflow(events=EVENTS, top_level=None, **jobs):
    jobs = {name: {k: v for k, v in job.items() if v is not None} for name, job in jobs.items()}
    return yaml.safe_dump({"on": events, **(top_level or {}), "jobs": jobs}).replace("'on':", "on:")


@pytest.fixture
def lint_texts(sandbox):
    def write_and_lint(text, **other_texts):
        files = {
            f".github/workflows/{name}.yml": t for name, t in {"ci": text, **other_texts}.items()
        }
        Repository(sandbox, sandbox.path).write_files(files)
        return [f"{d.problem} {d.remediation}" for d in lint_workflows(sandbox.path)]

    return write_and_lint


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"steps": [CHECKOUT]}, "without the precondition"),
        ({"steps": [{"name": STEP["name"], "run": "true"}, CHECKOUT]}, "without the precondition"),
        ({"steps": [{"run": "cd x && git clone -q $URL ."}]}, "without the precondition"),
        ({"steps": [CHECKOUT, STEP]}, "not as its first"),
        ({"steps": [STEP | {"if": "false"}, CHECKOUT]}, "`if` is stale or was edited"),
        ({"steps": [STEP | {"run": f"# {PRECONDITION_PATH}"}, CHECKOUT]}, "`run` is stale"),
        ({"permissions": None}, "actions: write"),
        ({"permissions": {"actions": "read"}}, "actions: write"),
        ({"if": None}, "runs on drafts"),
    ],
)
def test_each_fault_is_one_finding_that_names_its_job(lint_texts, change, expected):
    (message,) = lint_texts(render_workflow(valid=VALID_JOB, faulty=VALID_JOB | change))
    assert message.startswith(".github/workflows/ci.yml: job faulty ") and expected in message


@pytest.mark.parametrize(
    "events", ["pull_request", ["push", "pull_request"], {"pull_request": None}]
)
def test_a_missing_ready_trigger_is_found_however_the_events_are_written(lint_texts, events):
    (message,) = lint_texts(render_workflow(events, test=VALID_JOB))
    assert "ready_for_review" in message


def test_jobs_that_check_out_nothing_for_a_pull_request_are_exempt(lint_texts):
    unguarded = {"steps": [CHECKOUT]}
    no_checkout = {"steps": [{"run": "echo git clone # uses: actions/checkout@v5"}]}
    deploy = unguarded | {"if": "github.event_name == 'push'"}
    assert not lint_texts(
        render_workflow(
            test=VALID_JOB,
            no_checkout=no_checkout,
            deploy=deploy,
            after=unguarded | {"needs": "deploy"},
        ),
        nightly=render_workflow("push", test=unguarded),
        cleanup=render_workflow({"pull_request": {"types": "closed"}}, test=unguarded),
    )


def test_a_jobs_permissions_replace_the_workflows(lint_texts):
    jobs = {
        "inheriting": VALID_JOB | {"permissions": None},
        "own": VALID_JOB | {"permissions": {"id": "read"}},
    }
    (message,) = lint_texts(render_workflow(top_level={"permissions": "write-all"}, **jobs))
    assert "job own " in message


def test_a_job_skips_drafts_with_the_one_it_needs_unless_it_always_runs(lint_texts):
    after = VALID_JOB | {"needs": ["first"], "if": None}
    (message,) = lint_texts(
        render_workflow(first=VALID_JOB, second=after, final=after | {"if": "always()"})
    )
    assert "job final runs on drafts" in message


def test_a_local_reusable_workflow_is_followed(lint_texts):
    caller = VALID_JOB | {"steps": None, "uses": "./.github/workflows/inner.yml"}
    inner = render_workflow("workflow_call", test={"steps": [CHECKOUT]}, again=caller)
    (message,) = lint_texts(render_workflow(outer=caller), inner=inner)
    assert "job outer calls .github/workflows/inner.yml, whose job test checks out" in message


@pytest.mark.parametrize(
    ("condition", "is_false"),
    [
        ("github.event.pull_request.draft == false", True),
        ("github.event.pull_request.draft != true && contains(a.*.b, 'it''s ||')", True),
        ("${{ github.event_name != 'PULL_REQUEST'\n || !github.event.pull_request.draft }}", True),
        ("!cancelled() && !(github.event.pull_request.draft)", True),
        ("github.event.pull_request.draft", False),
        ("github.event.pull_request.draft == false || inputs.force", False),
        ("!github.event.pull_request.draft == false", False),
        ("${{ !github.event.pull_request.draft }}\n", False),
        ("${{ false }} && ${{ false }}", False),
        ("((", False),
    ],
)
def test_conditions_are_evaluated_and_not_searched(condition, is_false):
    context = {"github.event_name": "pull_request", "github.event.pull_request.draft": True}
    assert is_always_false(condition, context) == is_false


@pytest.mark.slow
def test_the_exit_status_reflects_the_findings_and_the_printed_step_fixes_them(sandbox):
    repo, name = sandbox.create_project(remote=False), ".github/workflows/ci.yaml"
    repo.write_files({name: render_workflow(test=VALID_JOB | {"steps": [CHECKOUT]})})
    assert "inv parity --step" in repo.run_inv("parity", status=1).stderr
    steps = [*yaml.safe_load(repo.run_inv("parity", "--step").stdout), CHECKOUT]
    repo.write_files({name: render_workflow(test=VALID_JOB | {"steps": steps})})
    repo.run_inv("parity")
    repo.write_files({name: "on: [pull_request\njobs: 3"})
    assert "line 2" in repo.run_inv("parity", status=2).stderr


def test_the_compared_keys_of_the_step_are_those_of_the_first_release():
    # Changing them would make `inv parity` fail on every existing workflow.
    compared = json.dumps([STEP[key] for key in ("if", "env", "run")])
    assert hashlib.sha256(compared.encode()).hexdigest().startswith("406538b241253caf")
