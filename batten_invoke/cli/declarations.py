"""Each task's options, help and exit statuses. It imports its implementation only when it runs."""

import sys
from collections.abc import Sequence

from batten_invoke.cli.command import VERBATIM, Command, declare_task


@declare_task(
    unavailable_status=3,
    branch="Land or withdraw this local branch, not the current one. It can be repeated.",
    no_wait="Queue it and return. A later `land` reports the outcome.",
    withdraw="Remove it from the queue.",
    dry_run="Report conflicts with trunk and with what is queued. Queue and run nothing.",
    squash="Land it as one commit.",
    message="With --squash: the message of that commit.",
    priority="Go to the front of the queue.",
    wait_for_trunk="Stay queued while trunk fails, and continue when trunk moves.",
    to="Land on this branch instead of the default trunk.",
    own_policy="Test a change to batten.toml with the new file alone.",
    json="Print each outcome as one line of JSON.",
)
def land(
    *,
    branch: Sequence[str] = (),
    no_wait: bool = False,
    withdraw: bool = False,
    dry_run: bool = False,
    squash: bool = False,
    message: str | None = None,
    priority: bool = False,
    wait_for_trunk: bool = False,
    to: str | None = None,
    own_policy: bool = False,
    json: bool = False,
) -> int:
    """Test this branch on top of trunk, and fast-forward trunk to it if it passes.

    Exits 0 landed or queued, 1 blamed, 2 refused, 3 no verdict, 4 withdrawn, and for several
    branches the highest. Ctrl-C withdraws, and exits 130.
    """
    from contextlib import nullcontext

    from batten_invoke.landing.driver_process import prestart_driver

    with nullcontext() if dry_run else prestart_driver() as clone:
        from batten_invoke.commands.land import run_land
        from batten_invoke.landing.client.options import LandOptions

        options = LandOptions(
            to=to,
            no_wait=no_wait,
            withdraw=withdraw,
            dry_run=dry_run,
            squash=squash,
            message=message,
            priority=priority,
            own_policy=own_policy,
            wait_for_trunk=wait_for_trunk,
        )
        return run_land(options, [branch] if isinstance(branch, str) else branch, json, clone)


@declare_task(max_positionals=VERBATIM)
def queue(*argv: str) -> int:
    """Run a command once a test slot is free: queue [--] COMMAND ...

    Every argument after the task's name goes to the command unchanged, with no shell. The cap is
    [queue] cap in batten.toml, or BATTEN_TEST_CAP. With neither, the command runs immediately.

    Exits as the command does; 127 if it cannot start; 2 for no command or an invalid config.
    """
    from batten_invoke.commands.queue import run_queue

    return run_queue(argv)


@declare_task(
    watch="Refresh until Ctrl-C.",
    json="Print everything as JSON. With --watch, one line per second.",
    to="Show the queue of this branch instead of the default trunk's.",
)
def status(*, watch: bool = False, json: bool = False, to: str = "") -> int:
    """Show why this branch has not landed: the lease, the queue, slots and checkouts.

    It changes nothing. Exits 0, even if the remote is unreachable, or 2 on an error.
    """
    from batten_invoke.commands.status import run_status

    return run_status(to=to or None, watch=watch, as_json=json)


@declare_task(
    max_positionals=1,
    follow="Keep printing until the submission has an outcome.",
    json="Print one JSON object for each event.",
    to="The trunk that the branch was submitted to.",
)
def logs(*branch: str, follow: bool = False, json: bool = False, to: str = "") -> int:
    """Show why a branch has or has not landed: its events, and the output that decided it.

    logs [BRANCH]  The last submission of BRANCH, or of this worktree's branch.

    Exits 0, or 2 on an error. With --follow, it exits as land would.
    """
    from batten_invoke.commands.logs import run_logs

    return run_logs(*branch, follow=follow, as_json=json, to=to or None)


@declare_task(
    yes="Remove them without asking.",
    json="Print what is removed and kept as JSON.",
    to="The trunk that they have landed on.",
)
def prune(*, yes: bool = False, json: bool = False, to: str = "") -> int:
    """List the worktrees and branches whose work has landed, and remove them.

    It asks first on a terminal, and elsewhere removes nothing without --yes. It keeps any that
    has later commits, edits, other files, a lock or a process, and says why.

    Exits 0, 1 if a release or a removal failed, or 2 on an error.
    """
    from batten_invoke.commands.prune import run_prune

    return run_prune(yes=yes, as_json=json, to=to or None)


@declare_task(json="Print the statistics as JSON.", to="Count only the events of this trunk.")
def stats(*, json: bool = False, to: str = "") -> int:
    """Show what landing has cost in this clone: runs, waits, pushes and flakes.

    It reads this clone's journal, and contacts no remote. Exits 0, or 2 on an error.
    """
    from batten_invoke.commands.stats import run_stats

    return run_stats(to=to or None, as_json=json)


@declare_task(
    unavailable_status=1,
    to="The trunk whose gate to run.",
    own_policy="Use this worktree's batten.toml, not trunk's. No commit is recorded as verified.",
)
def verify(*, to: str = "", own_policy: bool = False) -> int:
    """Run the gate in this worktree, in a slot and with its own ports.

    The ports, and any process that the gate starts, are kept until `release`.
    Exits 0 passed, 1 failed or no verdict, 2 refused.
    """
    from batten_invoke.commands.verify import run_verify

    return run_verify(to=to, own_policy=own_policy)


@declare_task(
    max_positionals=1,
    unavailable_status=1,
    own_policy="Use this worktree's batten.toml, not trunk's.",
    json="Print its name, path and ports as JSON.",
)
def preview(*revision: str, own_policy: bool = False, json: bool = False) -> int:
    """Start a revision in its own checkout, and keep it until it is released.

    preview [REV]  Run checkout.preview on REV, or on trunk. Prints its name and ports.

    Exits 0 started, 1 failed, 2 refused.
    """
    from batten_invoke.commands.preview import run_preview

    return run_preview(*revision, own_policy=own_policy, as_json=json)


@declare_task(
    max_positionals=1,
    accept_failure="Skip the teardown commands: end its processes, and free its files and ports.",
    gone="Release every checkout whose working copy has been deleted.",
)
def release(*name: str, accept_failure: bool = False, gone: bool = False) -> int:
    """Tear a checkout down, or retry a teardown that failed.

    release NAME  A held checkout or a preview, as `status` names it.
    release       What `verify` holds for this worktree. The worktree stays.

    Exits 0 freed or nothing to release, 1 the teardown failed, 2 refused.
    """
    from batten_invoke.commands.release import run_release

    return run_release(*name, accept_failure=accept_failure, gone=gone)


@declare_task(
    max_positionals=2,
    wait="With acquire or hold: wait for up to this many seconds.",
    to="The trunk whose lease to use.",
    reason="With freeze: why. It is shown in `status` and to whoever waits.",
)
def lock(*arguments: str, wait: str = "", to: str = "", reason: str = "") -> int:
    """Inspect the landing lease, or acquire it manually.

    lock [status]           Show the holder. Exits 1 if it is someone else.
    lock acquire [BRANCH]   Acquire it for one TTL, for this worktree's branch by default.
    lock renew              Keep it for another TTL.
    lock hold [BRANCH]      Acquire it and keep it until interrupted.
    lock freeze             Stop all landing, on every host, until it is unfrozen.
    lock unfreeze           End a freeze, from any clone.
    lock held               Whether this worktree holds it for at least one more heartbeat.
    lock release            Release it.
    lock check              Report a lease that no correct holder would have written.
    lock authorises BRANCH  Whether CI may run for BRANCH now: 0 run, 3 stop.

    Exits 0 yes, 1 no or held by someone else, 2 on an error.
    """
    from batten_invoke.commands.lock import run_lock

    return run_lock(*arguments, wait=wait, to=to, reason=reason)


@declare_task(
    max_positionals=1,
    to="The trunk whose required checks count.",
    json="Print the result as JSON.",
)
def checks(*revision: str, to: str = "", json: bool = False) -> int:
    """Show the forge's required checks for a commit: checks [SHA], by default HEAD.

    Exits 0 if all passed, 1 if one failed, 2 if they cannot be read, and 3 if there is
    no verdict: a check is running, missing, skipped or cancelled.
    """
    from batten_invoke.commands.checks import run_checks

    return run_checks(*revision, to=to, json=json)


@declare_task(
    gate="The command that runs the tests. By default it is detected, or prompted for.",
    trunk="The branch to land on. By default the remote's HEAD.",
    remote="The remote to land on, if there are several.",
    github="Add the CI precondition and a sample workflow.",
    agents="Register the agent hook, and add instructions to AGENTS.md.",
)
def init(
    *,
    gate: str | None = None,
    trunk: str | None = None,
    remote: str | None = None,
    github: bool = False,
    agents: bool = False,
) -> int:
    """Set this project up: write batten.toml and, unless installed as a tool, tasks.py.

    It overwrites nothing of yours and commits nothing, so it is safe to run again.
    Exits 0, or 2 if it refuses.
    """
    from batten_invoke.commands.init import run_init

    return run_init(gate=gate, trunk=trunk, remote=remote, github=github, agents=agents)


@declare_task(json="Print the reports as JSON.")
def doctor(*, json: bool = False) -> int:
    """Check everything that landing needs, and print the remediation of each fault.

    To test the remote, it pushes its own branch and deletes it. It repairs nothing.
    Exits 0 no faults, 1 faults found, 2 if something could not be checked.
    """
    from batten_invoke.commands.doctor import run_doctor

    return run_doctor(as_json=json)


@declare_task(step="Print the precondition step, to paste into a job.")
def parity(*, step: bool = False) -> int:
    """Check that no pull request job can run without checking the lease.

    Each job that checks out the repository needs the precondition as its first step,
    `actions: write`, and a condition that skips drafts. Its workflow needs the
    `ready_for_review` trigger.

    Exits 0 no faults, 1 faults found, 2 if a workflow cannot be read.
    """
    from batten_invoke.commands.parity import run_parity

    return run_parity(step=step)


@declare_task(max_positionals=sys.maxsize)
def mutants(*names: str) -> int:
    """Break each guard that batten.toml declares, and check that its test fails.

    mutants [NAME ...]   Only the [[mutant]] tables with these names.

    It works on a temporary copy of this worktree, uncommitted edits included. Each test
    must pass unmodified, and then fail with its mutant's edit.

    Exits 0 if all were caught, 1 if any was not, 2 on an error.
    """
    from batten_invoke.commands.mutants import run_mutants

    return run_mutants(names)


COMMANDS = {name: value for name, value in globals().items() if isinstance(value, Command)}
