import json
import shutil
from contextlib import chdir

import pytest
from msgspec import convert
from msgspec.structs import replace

from batten_invoke.clone import Clone
from batten_invoke.commands.logs import run_logs
from batten_invoke.errors import InvalidRequestError
from batten_invoke.events import Journal
from batten_invoke.git.trunk import Trunk
from batten_invoke.landing.journal_events import RunFinished, RunSkipped, RunStarted, WaitStarted
from batten_invoke.landing.queue_store import QueueStore
from batten_invoke.landing.submission import Outcome, Submission
from batten_invoke.reports.timeline import select_events
from batten_invoke.serialization import write_record
from tests.formats.released import FIXTURES, read_json_lines
from tests.sandbox import wait_until

SECRET = "s3cr3t-t0ken-value"


class History:
    """The records of one submission of `work`, written as a client and a driver write them."""

    def __init__(self, repo, capsys):
        self.repo, self._capsys = repo, capsys
        self.trunk = Trunk.from_clone(Clone.from_directory(repo.path))
        self.journal = Journal.in_directory(self.trunk.clone.data_directory)
        self.store = QueueStore(self.trunk)
        self.log = repo.sandbox.path / "run.log"

    def add_submission(self):
        id = self.store.generate_id("work")
        submission = Submission(id, "work", self.repo.get_sha(), "host", 0)
        return self.store.add_submission(submission)

    def add_run(self, submission, verdict, log=None):
        identity = "main", "sluice/try/main/1", False
        self.journal.append_event(RunStarted(*identity, "a" * 40, 1, (submission.id,), log))
        self.journal.append_event(RunFinished(*identity, verdict, 1, False))

    def add_blame(self, output, log=None):
        self.log.write_text(output)
        submission, log = self.add_submission(), log or str(self.log)
        self.add_run(submission, "red", log)
        self.store.record_outcomes([replace(submission.create_outcome("blamed", "Bad."), log=log)])

    def read_text(self, branch="work", status=0, **options):
        with chdir(self.repo.path):
            assert run_logs(branch, **options) == status
        return self._capsys.readouterr().out

    def read_events(self, branch="work", **options):
        return parse_events(self.read_text(branch, as_json=True, **options))


@pytest.fixture
def history(sandbox, capsys):
    return History(sandbox.create_project(checkout={"pass_env": ["API_TOKEN"]}), capsys)


def parse_events(text):
    return [json.loads(line) for line in text.split("\n")[:-1]]


def list_names(events):
    return [event["code"] if event["event"] == "note" else event["event"] for event in events]


def read_files(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def test_only_the_runs_that_concern_a_submission_are_selected():
    def create_run(name, ids, verdict, *, is_probe=False):
        start = RunStarted("main", name, is_probe, "", len(ids), tuple(ids))
        return [start, RunFinished("main", name, is_probe, verdict, 0, False)]

    entries = [
        WaitStarted("main", "waiting for the run ahead", ("a", "b")),
        WaitStarted("main", "waiting for trunk", ("x",)),
        *create_run("other-batch", "x", "red"),
        *create_run("other-probe", "x", "red", is_probe=True),
        *create_run("other-baseline", "", "green"),
        *create_run("batch", "ab", "red"),
        *create_run("prefix", "a", "green", is_probe=True),
        *create_run("baseline", "", "green"),
        *create_run("neighbour", "a", "green"),
        RunSkipped("main", "cached", False, "", ("lint",), ("b",)),
    ]
    waiting, *runs = select_events(entries, "b")

    assert waiting.reason == "waiting for the run ahead"
    assert {run.run_name: (run.kind, run.verdict) for run in runs if hasattr(run, "verdict")} == {
        "batch": ("full", "failed"),
        "prefix": ("probe", "passed"),
        "baseline": ("baseline", "passed"),
        "cached": ("full", "passed"),
    }


def test_output_is_masked_and_cannot_control_the_terminal(history, monkeypatch):
    monkeypatch.setenv("API_TOKEN", SECRET)
    history.add_blame(f"\x1b]0;title\x07\x1b[31m{SECRET[:4]}\x1b[0m{SECRET[4:]} \u202e[bold]end\n")

    assert "| *** \\u202e[bold]end\n" in history.read_text()
    assert history.read_events()[-2]["text"] == "*** \u202e[bold]end"


def test_reading_changes_nothing(history, monkeypatch):
    monkeypatch.setattr("batten_invoke.reports.event_stream.DRIVER_TIMEOUT", 0)
    history.add_blame("error")
    before = read_files(history.repo.path)
    assert history.read_events(follow=True, status=1)[-1]["outcome"] == "blamed"
    assert read_files(history.repo.path) == before

    history.add_submission()
    before = read_files(history.repo.path)
    assert list_names(history.read_events()) == ["submitted", "no-driver"]
    assert list_names(history.read_events(follow=True, status=3)) == ["submitted", "no-driver"]
    assert read_files(history.repo.path) == before


def test_each_record_can_be_missing(history):
    history.add_blame("error")
    runs = ["run-started", "run-finished"]
    assert list_names(history.read_events()) == ["submitted", *runs, "output", "outcome"]

    history.log.unlink()
    events = history.read_events()
    assert (list_names(events)[-2], events[-1]["log"]) == ("log-pruned", None)

    outcomes = history.trunk.state_directory / "outcomes"
    moved = outcomes.rename(history.log)
    events = history.read_events()
    assert list_names(events) == ["submitted", *runs, "log-pruned", "outcome"]
    assert events[-1]["outcome"] == "blamed"

    moved.rename(outcomes)
    history.journal.path.write_bytes(b"")
    history.journal.backup_path.write_bytes(b'{"format":1,"event":"run","tr')
    names = list_names(history.read_events())
    assert names == ["submitted", "journal-rotated", "log-pruned", "outcome"]


def test_a_forge_run_shows_its_url_and_a_later_commit_is_noted(history):
    url = "https://forge.invalid/runs/1"
    history.add_blame("", url)
    history.repo.add_worktree("work", {"fix": ""})

    assert list_names(history.read_events())[-3:] == ["run-finished", "branch-moved", "outcome"]
    assert history.read_text().count(url) == 2


def test_the_records_of_the_release_are_read(history):
    shutil.copy(FIXTURES / "journal.jsonl", history.journal.path)
    from_journal = history.read_events("add/flaky")
    outcome = convert(read_json_lines("records/outcome.jsonl")[0], Outcome)
    write_record(history.trunk.state_directory / "outcomes" / f"{outcome.id}.json", outcome)

    for events in (from_journal, history.read_events("add/flaky")):
        verdicts = [event["verdict"] for event in events if "verdict" in event]
        assert verdicts == ["failed", "passed", "passed", "passed"]
        assert events[-1]["outcome"] == "landed"
    assert "2 probes" in history.read_text("add/flaky")


@pytest.mark.parametrize("branch", [None, "../\x1b"])
def test_an_unknown_branch_is_an_error_that_creates_no_state(sandbox, branch):
    repo = sandbox.create_project(remote=False)
    with chdir(repo.path), pytest.raises(InvalidRequestError) as raised:
        run_logs(branch)
    assert raised.value.code == "not-submitted"
    assert not (repo.path / ".git/batten").exists()


def test_the_suggested_command_keeps_the_trunk(history):
    with pytest.raises(InvalidRequestError, match=r"land --to v1$"):
        history.read_text(to="v1")


@pytest.mark.slow
def test_a_real_landing_is_followed_from_its_wait_to_its_blame(project, capsys):
    repo = project.create_repository(land={"gate": f"echo starting; {project.gate.command}"})
    project.gate.report_failures()
    project.gate.block_runs()
    repo.run_inv("lock", "acquire")
    project.create_branch("bad-x").run_inv("land", "--no-wait")
    history = History(repo, capsys)
    follower = repo.start_inv("logs", "add/bad-x", "--follow", "--json")
    wait_until(lambda: "waiting" in list_names(parse_events(follower.stdout)))
    repo.run_inv("lock", "release")
    wait_until(lambda: "\\nstarting" in follower.stdout or '"starting' in follower.stdout)
    wait_until(lambda: list_names(history.read_events("add/bad-x"))[-2:] == ["output", "queued"])
    project.gate.unblock_runs()

    events = parse_events(follower.expect_exit(1).stdout)
    assert list_names(events).count("submitted") == 1
    ends = [event for event in events if event["event"] == "run-finished"]
    assert [end["verdict"] for end in ends] == [run.detail for run in project.gate.ended]
    assert ends[0]["failures"] == events[-1]["failures"] == ["x"]
    output = "\n".join(
        e["text"] for e in events if e["event"] == "output" and e["run"] == ends[0]["run"]
    )
    assert output.split("\n").count("starting") == output.count("FAILED x") == 1
    assert "FAILED x" in history.read_text("add/bad-x")
    assert not history.store.list_outcomes(1)[0].delivered
