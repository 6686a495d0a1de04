"""The first step of a CI job: cancel this run if another branch holds the lease.

The step runs trunk's vendored copy of this module, concatenated with lease/wire_format.py, in a
repository into which it has fetched the lease refs. So only Python 3.8's standard library is used.
"""

from __future__ import annotations

import os
import subprocess
import time

from batten_invoke.lease.wire_format import (
    STOP,
    LeaseRecord,
    MalformedLease,
    authorise_ci,
    parse_lease,
    select_lease_branch,
)

CANCEL_TIMEOUT = 120


def main() -> None:
    branch, trunk = os.environ["GITHUB_HEAD_REF"], os.environ["GITHUB_BASE_REF"]
    is_default = trunk == os.environ["BATTEN_DEFAULT_BRANCH"]
    lease_branch = select_lease_branch(trunk, is_default, _read_lease)
    authorisation = authorise_ci(_read_lease(lease_branch), branch, time.time())
    summary = f"Read {lease_branch}: {authorisation.reason}."
    if authorisation.status != STOP:
        _print_annotation("warning" if authorisation.warning else "", f"{summary} {branch} runs.")
        return
    _print_annotation(
        "notice", f"{summary} Cancelling this run of {branch}. To test it, run: inv land"
    )
    error = _cancel_run()
    if not error:
        # Cancellation is asynchronous. Failing would report a false failure, and returning would
        # start the job's other steps.
        time.sleep(float(os.environ.get("BATTEN_CANCEL_SECONDS") or CANCEL_TIMEOUT))
    _print_annotation("warning", f"{branch} runs anyway: {error or 'the cancellation timed out'}.")


def _read_lease(lease_branch: str) -> LeaseRecord | MalformedLease | None:
    def run_git(*arguments: str) -> bytes:
        return subprocess.run(["git", *arguments], check=True, stdout=subprocess.PIPE).stdout

    ref = f"refs/heads/{lease_branch}"
    sha = run_git("for-each-ref", "--format=%(objectname)", ref).decode().strip()
    return parse_lease(run_git("cat-file", "commit", sha).split(b"\n\n", 1)[-1]) if sha else None


def _cancel_run() -> str | None:
    """Request the cancellation of the current run. Return the reason if the request fails."""
    import urllib.error
    import urllib.request

    url = "{GITHUB_API_URL}/repos/{GITHUB_REPOSITORY}/actions/runs/{GITHUB_RUN_ID}/cancel"
    request = urllib.request.Request(url.format(**os.environ), b"", method="POST")
    request.add_unredirected_header("Authorization", f"Bearer {os.environ['BATTEN_TOKEN']}")
    try:
        with urllib.request.urlopen(request, timeout=20) as response:
            status = response.status
    except urllib.error.HTTPError as error:
        status = error.code
    except OSError as error:
        return f"the forge is unreachable ({error})"
    if status in (202, 409):  # 409: another job of this run requested it first.
        return None
    return f"cancelling needs `actions: write`, which a fork's token never has (HTTP {status})"


def _print_annotation(level: str, text: str) -> None:
    """Print `text` at `level`, escaped: the runner executes `::...` and `##[...]` in output."""
    text = ascii(text)[1:-1].replace("##[", "## [")
    print(f"::{level}::{text.replace('%', '%25')}" if level else text, flush=True)


if __name__ == "__main__":
    main()
