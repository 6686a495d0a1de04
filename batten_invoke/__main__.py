"""The entry point of the `batten-invoke` console script and of `python -m batten_invoke`."""

import gc
import sys


def main() -> None:
    # Imports create no garbage, and collecting at the default threshold slows them by a tenth.
    gc.set_threshold(100_000)
    if sys.argv[1:2] == ["ready-guard"]:
        # This runs before every shell command of an agent, so it imports nothing else.
        from batten_invoke.guards import agent_hook

        agent_hook.main()
    else:
        from batten_invoke.cli.script import run_script

        sys.exit(run_script())


if __name__ == "__main__":
    main()
