import json
import shlex
import subprocess
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batten_invoke.clone import Clone
from batten_invoke.config import load_config
from batten_invoke.gate.receipts import record_receipt
from batten_invoke.guards.agent_hook import check_tool_call, select_guards
from batten_invoke.guards.readiness import find_ready_commands
from tests.sandbox import render_toml

MATCHING_SCRIPTS = [
    "gh pr ready",
    "git push && gh pr ready 12 | tee log",
    "false || { gh pr ready; }",
    "if true; then\n  gh pr ready &\nfi",
    "for n in 1 2; do gh pr ready $n; result",
    "echo $(gh pr ready)",
    'x="$(gh pr ready)"',
    "echo `true` `gh pr ready`",
    "cat <(gh pr ready)",
    "cat <<E\n$(gh pr ready)\nE",
    "cat <<E\nRun `gh pr ready` next.\nE",
    "bash -c 'gh pr ready'",
    '/bin/sh -ec "cd . && gh pr ready $N"',
    "bash -o pipefail -lc -- 'gh pr ready'",
    "sh -c \"bash -c 'gh pr ready'\"",
    "eval 'gh pr' ready",
    "trap 'gh pr ready' EXIT",
    "watch -n 5 'gh pr ready'",
    "env -S 'gh pr ready'",
    "flock lock -c 'gh pr ready'",
    "bash <<'E'\ngh pr ready\nE",
    "true && bash <<E\ngh pr ready\nE",
    "cat <<E | sh\ngh pr ready\nE",
    "bash <<< 'gh pr ready'",
    "echo gh pr ready | sh",
    "printf 'ls\\ngh pr ready\\n' | bash -s 2>&1",
    "/usr/local/bin/gh pr ready",
    "GH_TOKEN=x env -u A B=1 nice -n 5 timeout 10 gh pr ready",
    "sudo -u git gh pr ready",
    "time command gh pr ready",
    "mise exec -- gh pr ready",
    "inv queue bash -c 'gh pr ready'",
    "echo 12 | xargs -I{} gh pr ready {}",
    "$(command -v /bin/gh) pr ready",
    '"$GH" pr ready',
    "gh -R o/r pr --repo=o/r ready",
    "gh pr >/dev/null ready",
    "gh pr \\\n  ready",
    "g\\h 'p'r re\\\nady",
    'gh pr re""ady',
    "gh pr $'\\x72\\145ady'",
    "sh -c $'gh\\tpr\\tready'",
    "gh pr ready --undo=false",
    "gh pr ready # --undo",
    "gh pr ready --undo; gh pr ready",
    "true && " * 3000 + "gh pr ready",
]
OTHER_SCRIPTS = [
    "gh pr ready --undo",
    "gh pr ready 12 2>&1 --undo",
    "bash -c 'gh pr ready --undo'",
    "gh pr ready --help",
    "gh help pr ready",
    "gh pr list --label ready",
    "gh pr comment --body 'now gh pr ready'",
    "echo gh pr ready",
    "sudo -E echo gh pr ready",
    "echo 'gh pr ready' > notes",
    "echo '$(gh pr ready)' \"\\`gh pr ready\\`\"",
    "echo 'gh pr ready' | bash lint.sh",
    "bash -c 'echo gh pr ready'",
    "bash -c true 'gh pr ready'",
    "grep -c 'gh pr ready' README.md",
    "python -c 'print(\"gh pr ready\")'",
    "git commit -m 'Deny `gh pr ready`'",
    "git commit -m \"$(cat <<'E'\nDeny `gh pr ready`\n\ngh pr ready\nE\n)\"",
    "cat > notes <<E\ngh pr ready\nE",
    "ls # gh pr ready",
    "high pr ready",
]


def is_detected(command):
    return "readiness" in select_guards(command) and bool(list(find_ready_commands(command)))


def encode_tool_call(command, cwd):
    return json.dumps({"tool_name": "Bash", "tool_input": {"command": command}, "cwd": str(cwd)})


def run_hook(data, *arguments, python=()):
    argv = [sys.executable, *python, "-m", "batten_invoke", "ready-guard", *arguments]
    return subprocess.run(argv, input=data, capture_output=True, text=True, check=True)


def get_denial(tree, command="gh pr ready"):
    if output := run_hook(encode_tool_call(command, tree.path)).stdout:
        decision = json.loads(output)["hookSpecificOutput"]
        assert (decision["hookEventName"], decision["permissionDecision"]) == ("PreToolUse", "deny")
        return decision["permissionDecisionReason"]
    return None


def mark_verified(tree):
    record_receipt(Clone.from_directory(tree.path), tree.get_sha(), load_config(tree.path))


def acquire_lease(tree):
    tree.run_inv("lock", "acquire")


@pytest.fixture
def main(sandbox):
    return sandbox.create_project()


@pytest.fixture
def tree(main):
    return main.add_worktree("a/b", {"new": ""})


@pytest.mark.parametrize("command", MATCHING_SCRIPTS, ids=lambda command: command[:50])
def test_the_command_is_detected_in_any_shell_syntax(command):
    assert is_detected(command)


@pytest.mark.parametrize("command", OTHER_SCRIPTS)
def test_undoing_and_mentioning_are_permitted(command):
    assert not is_detected(command)


@pytest.mark.slow
def test_the_denial_names_each_unmet_condition(main, tree):
    main.commit_files({"moved": ""})
    main.run_git("push", "-q")
    first = get_denial(tree)
    assert all(part in first for part in ("not passed", "trunk's tip", "not hold", "invoke land"))
    tree.run_git("rebase", "-q", "origin/main")
    assert "trunk's tip" not in get_denial(tree)
    mark_verified(tree)
    assert "not passed" not in get_denial(tree)
    tree.run_inv("lock", "acquire")
    assert get_denial(tree) is None
    tree.run_inv("lock", "release")
    assert "does not hold the landing lease" in get_denial(tree)


def test_only_a_verification_under_trunks_gate_counts(main, tree):
    main.commit_files({"batten.toml": render_toml(land={"gate": "pytest"})})
    main.run_git("push", "-q")
    tree.run_git("rebase", "-q", "origin/main")
    tree.commit_files({"batten.toml": render_toml(land={"gate": "true"})})
    mark_verified(tree)
    assert "has not passed" in get_denial(tree)
    record_receipt(Clone.from_directory(tree.path), tree.get_sha(), load_config(main.path))
    assert "has not passed" not in get_denial(tree)


@pytest.mark.slow
def test_a_new_commit_needs_verifying_again(tree):
    mark_verified(tree)
    acquire_lease(tree)
    tree.commit_files({"more": ""})
    assert "not passed" in get_denial(tree)


@pytest.mark.slow
def test_the_trunk_sha_in_the_lease_receipt_counts(sandbox, tree):
    other = sandbox.create_clone()
    other.commit_files({"moved": ""})
    other.run_git("push", "-q")
    mark_verified(tree)
    acquire_lease(tree)
    assert "trunk's tip" in get_denial(tree)


@pytest.mark.slow
def test_a_refused_acquire_permits_nothing(sandbox, tree):
    mark_verified(tree)
    acquire_lease(sandbox.create_clone())
    tree.run_inv("lock", "acquire", status=1)
    assert "does not hold" in get_denial(tree)


@pytest.mark.slow
def test_an_expired_lease_does_not_count(tree, monkeypatch):
    mark_verified(tree)
    acquire_lease(tree)
    monkeypatch.setattr(time, "time", lambda: float("inf"))
    assert "expired" in check_tool_call(encode_tool_call("gh pr ready", tree.path).encode())


@pytest.mark.slow
def test_the_target_branch_is_the_one_checked(main, tree):
    similar = main.add_worktree("a-b", start="a/b")
    mark_verified(tree)
    acquire_lease(tree)
    cd_tree, cd_similar = f"cd {shlex.quote(str(tree.path))}", f"cd ../{similar.path.name}"
    assert "Marking a-b ready" in get_denial(similar)
    assert get_denial(similar, "gh pr ready a/b") is None
    assert get_denial(similar, f"{cd_tree} && gh pr ready 12") is None
    assert get_denial(similar, f"({cd_tree}); gh pr ready")
    assert get_denial(tree, f"{cd_similar}; bash -c 'gh pr ready'")
    assert get_denial(tree, "gh pr ready someone/else")


def test_it_fails_open_on_a_detached_head_and_outside_a_repository(sandbox, tree):
    tree.run_git("checkout", "-q", "--detach")
    assert get_denial(tree) is None
    assert run_hook(encode_tool_call("gh pr ready", sandbox.home)).stdout == ""


@pytest.mark.slow
def test_a_corrupt_receipt_counts_as_no_lease(tree):
    acquire_lease(tree)
    (path,) = Clone.from_directory(tree.path).state_directory.glob("trunks/*/lease-*")
    path.write_text("{")
    assert "does not hold" in get_denial(tree)


def test_it_fails_open_on_an_error(tree):
    tree.write_files({"batten.toml": "not [toml"})
    result = run_hook(encode_tool_call("gh pr ready", tree.path))
    assert result.stdout == "" and "InvalidRequestError" in result.stderr


def test_a_usage_error_does_not_block_the_agent():
    assert "PreToolUse" in run_hook("", "--help").stderr
    assert run_hook("{").stdout == ""


def test_it_contacts_no_remote_and_imports_only_what_it_needs(sandbox, tree):
    tree.run_git("remote", "set-head", "origin", "--delete")
    tree.run_git(
        "config", "remote.origin.uploadpack", f"touch '{sandbox.path}/contacted'; git-upload-pack"
    )

    def list_imports(command):
        result = run_hook(encode_tool_call(command, tree.path), python=("-X", "importtime"))
        return result.stdout, {
            line.rpartition("|")[2].strip() for line in result.stderr.splitlines()
        }

    output, modules = list_imports("gh pr ready")
    assert "deny" in output and not modules & {"httpx", "http.client", "invoke"}
    assert not (sandbox.path / "contacted").exists()
    assert "tree_sitter" not in list_imports("git commit -m 'Get ready for gh'")[1]


json_values = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: (
        st.lists(inner)
        | st.dictionaries(st.sampled_from(["tool_name", "tool_input", "command", "cwd"]), inner)
    ),
)
shell_tokens = st.sampled_from(
    [
        *"\n\\'\"`(){}|;&<>$# \0\ud800",
        "gh",
        " pr ",
        "ready",
        "bash",
        " -c ",
        "<<E",
        "$'",
        "cd ",
        "eval",
    ]
)


@given(st.binary() | json_values.map(lambda value: json.dumps(value).encode()))
def test_invalid_input_is_permitted(data):
    assert check_tool_call(data) is None


@given(st.lists(shell_tokens, max_size=25).map("".join))
def test_no_script_crashes_the_parser_or_evades_the_prefilter(text):
    assert "readiness" in select_guards(text) or not list(find_ready_commands(text))


@given(st.lists(st.sampled_from(["bash -c {}", "eval {}", "env A=1 sh -ec {}"]), max_size=4))
def test_the_command_is_detected_in_nested_shells(layers):
    running, mentioning = "gh pr ready", "echo gh pr ready"
    for layer in layers:
        running, mentioning = (layer.format(shlex.quote(text)) for text in (running, mentioning))
    assert is_detected(running) and not is_detected(mentioning)
