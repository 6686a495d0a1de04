"""A gate that keeps its own log, can be blocked in mid-run, and fails on certain file names."""

import shlex
from typing import NamedTuple

from tests.sandbox import wait_until, write_script

# A file `bad-X` fails the test X. So do `left-X` and `right-X` when both are there.
SCRIPT = r"""
logs=$(dirname "$0")
sha=$(git rev-parse HEAD)
kind=full; [ -z "$BATTEN_FOCUS" ] || kind=probe
echo "$sha $kind $BATTEN_CHECKOUT" >> "$logs/started"
while [ -e "$logs/blocked" ]; do sleep 0.02; done
failing=$(
    ls | sed -n 's/^bad-//p'
    for left in left-*; do [ ! -e "right-${left#left-}" ] || echo "${left#left-}"; done
    ! rm "$logs/flake" 2>/dev/null || echo flaky
)
[ $kind = full ] || failing=$(echo "$failing" | grep -Fxf "$BATTEN_FOCUS")
verdict=passed; [ -z "$failing" ] || verdict=failed
echo "$sha $kind $verdict" >> "$logs/ended"
[ $verdict = failed ] || exit 0
echo "FAILED $failing"
[ ! -e "$logs/names" ] || echo "$failing" > "$BATTEN_FAILURES"
exit 1
"""


class Run(NamedTuple):
    sha: str
    kind: str
    detail: str  # The checkout's name in `started`, and the verdict in `ended`.


class GateFixture:
    def __init__(self, sandbox):
        self.directory = sandbox.make_unique_path("gate")
        self.command = shlex.quote(str(write_script(self.directory / "run", SCRIPT)))

    @property
    def started(self):
        return self._read_runs("started")

    @property
    def ended(self):
        return self._read_runs("ended")

    @property
    def full_runs(self):
        return sum(run.kind == "full" for run in self.started)

    def block_runs(self):
        (self.directory / "blocked").touch()

    def unblock_runs(self):
        (self.directory / "blocked").unlink()

    def flake_once(self):
        (self.directory / "flake").touch()

    def report_failures(self):
        (self.directory / "names").touch()

    def wait_for_runs(self, count):
        wait_until(lambda: len(self.started) >= count, f"run {count} to start")

    def _read_runs(self, name):
        path = self.directory / name
        return (
            [Run(*line.split()) for line in path.read_text().splitlines()] if path.exists() else []
        )
