import json

import pytest

pytestmark = pytest.mark.slow

# Stand-ins for our tasks, so that these tests are about the adapter alone.
STUB_TASKS = '''
import json
from invoke import Collection, task as plain_task
from batten_invoke import messages
from batten_invoke.errors import InvalidRequestError, UnavailableError
from batten_invoke.cli.command import VERBATIM, declare_task
from batten_invoke.tasks.adapter import BattenTask

def record_call(*fields):
    print(json.dumps(fields))
    return 0

@BattenTask
@declare_task(max_positionals=VERBATIM)
def wrap(*arguments):
    """Wraps a command."""
    return record_call("wrap", arguments)

@BattenTask
@declare_task(max_positionals=2, to="Where to.", no_wait="Return at once.")
def pair(*arguments, to=None, no_wait=False):
    """Takes two arguments."""
    return record_call("pair", arguments, to, no_wait)

@BattenTask
@declare_task(unavailable_status=3)
def fail(*, error=""):
    raise eval(error)("Run: " + messages.format_command("pair", "a b"))

@BattenTask
@declare_task(unavailable_status=1)
def crash():
    raise RuntimeError("A bug.")

@plain_task
def own(c, name):
    record_call("own", name)

@plain_task
def caller(c):
    wrap(c, "pytest", "-x")
'''
NESTED = "ns = Collection(own, Collection('batten', wrap, pair, fail))"
RENAMED = "ns = Collection(fail); ns.add_task(wrap, 'run'); ns.add_task(pair, 'two')"
SPECIAL_ARGUMENTS = [
    "cmd",
    "-V",
    "--help",
    "-e",
    "",
    "a b",
    "--to=x",
    "pair",
    "--",
    "-x",
    "--",
    "é\udcff",
]


def parse_calls(process):
    return [json.loads(line) for line in process.stdout.splitlines()]


@pytest.fixture
def repo(sandbox):
    return sandbox.create_project({"tasks.py": STUB_TASKS}, remote=False)


@pytest.mark.parametrize(
    ("registration", "prefix"),
    [
        ("", ["wrap"]),
        ("", ["wrap", "--"]),
        ("", ["--echo", "-T", "5", "wrap"]),
        (NESTED, ["batten.wrap"]),
        (RENAMED, ["run"]),
        (NESTED + "; ns.collections['batten'].default = 'wrap'", ["batten"]),
    ],
)
def test_every_token_after_a_verbatim_task_arrives_unchanged(repo, registration, prefix):
    repo.write_files({"tasks.py": STUB_TASKS + registration})
    assert parse_calls(repo.run_inv(*prefix, *SPECIAL_ARGUMENTS)) == [["wrap", SPECIAL_ARGUMENTS]]


@pytest.mark.parametrize(
    ("command", "call"),
    [
        ("pair", [[], None, False]),
        ("pair a --to wrap b --no-wait", [["a", "b"], "wrap", True]),
        ("pair --to=x/y wrap", [["wrap"], "x/y", False]),
        ("pair a -- -b", [["a", "-b"], None, False]),
    ],
)
def test_positionals_mix_with_options(repo, command, call):
    assert parse_calls(repo.run_inv(*command.split())) == [["pair", *call]]


def test_each_call_in_a_chain_gets_its_own_positionals(repo):
    command = "pair a b own x pair c d wrap cmd own"
    assert parse_calls(repo.run_inv(*command.split())) == [
        ["pair", ["a", "b"], None, False],
        ["own", "x"],
        ["pair", ["c", "d"], None, False],
        ["wrap", ["cmd", "own"]],
    ]


@pytest.mark.parametrize("value", [["wrap"], ["--name", "wrap"]])
def test_another_tasks_value_is_not_taken_for_our_task(repo, value):
    assert parse_calls(repo.run_inv("own", *value, "pair")) == [
        ["own", "wrap"],
        ["pair", [], None, False],
    ]


def test_a_users_task_can_call_ours_with_positionals(repo):
    assert parse_calls(repo.run_inv("caller")) == [["wrap", ["pytest", "-x"]]]


@pytest.mark.parametrize(
    "command",
    [
        "pair a b c",
        "pair --nope",
        "pair -x",
        "pair --to",
        "pair --to --no-wait",
        "pair --no-wait=yes",
        "pair a b -- c",
        "own x pair --nope",
    ],
)
def test_a_usage_error_exits_2_before_anything_runs(repo, command):
    process = repo.run_inv(*command.split(), status=2)
    assert process.stdout == ""
    assert process.stderr.endswith("For the usage, run: inv --help pair\n")


@pytest.mark.parametrize("command", ["--help pair", "pair --help", "pair a -h", "wrap --help"])
def test_help_shows_the_task_and_not_the_hidden_option(repo, command):
    help_text = repo.run_inv(*command.split()).stdout
    assert ("Where to." if "pair" in command else "Wraps a command.") in help_text
    assert "packed" not in help_text


@pytest.mark.parametrize(
    ("error", "status"), [("InvalidRequestError", 2), ("UnavailableError", 3), ("OSError", 3)]
)
def test_an_error_becomes_a_message_and_a_status(repo, error, status):
    assert repo.run_inv("fail", "--error", error, status=status).stderr == "Run: inv pair 'a b'\n"


@pytest.mark.parametrize(("command", "status"), [("fail --error KeyError", 3), ("crash", 2)])
def test_an_unexpected_exception_never_exits_1(repo, command, status):
    assert "Traceback" in repo.run_inv(*command.split(), status=status).stderr


def test_ctrl_c_exits_130_quietly(repo):
    assert repo.run_inv("fail", "--error", "KeyboardInterrupt", status=130).stderr == ""


@pytest.mark.parametrize(
    ("registration", "name", "hint"),
    [(NESTED, "batten.fail", "batten.pair"), (RENAMED, "fail", "two")],
)
def test_hints_spell_commands_as_they_were_registered(repo, registration, name, hint):
    repo.write_files({"tasks.py": STUB_TASKS + registration})
    assert (
        repo.run_inv(name, "--error", "InvalidRequestError", status=2).stderr
        == f"Run: inv {hint} 'a b'\n"
    )


@pytest.mark.parametrize(
    ("tasks", "invocation"),
    [
        ("from batten_invoke.tasks import *", "inv queue"),
        ("from batten_invoke.tasks import queue", "inv queue"),
        (
            "from invoke import Collection\nfrom batten_invoke.tasks import collection\n"
            "ns = Collection()\nns.add_collection(collection)",
            "inv batten.queue",
        ),
        (None, "python -m batten_invoke queue"),
    ],
)
def test_the_real_tasks_work_in_every_registration_style(repo, tasks, invocation):
    repo.write_files({"tasks.py": tasks})
    assert (
        repo.start_process(*invocation.split(), "echo", "-V", "--help").expect_exit(0).stdout
        == "-V --help\n"
    )
    assert (
        f"{invocation} pytest -x" in repo.start_process(*invocation.split()).expect_exit(2).stderr
    )


def test_importing_the_tasks_leaves_argv_unchanged(repo):
    code = "import sys, batten_invoke.tasks; print(sys.argv[1:])"
    assert (
        repo.start_process("python", "-c", code, "queue", "-x").expect_exit(0).stdout
        == "['queue', '-x']\n"
    )
