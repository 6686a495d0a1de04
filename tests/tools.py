"""What scripts/install-tools provides."""

import os
import sys
from pathlib import Path

import pytest

TOOLS = Path(sys.prefix, "share/tools")  # Where a temporary copy of this worktree finds them too.


def require_tool(name):
    """Return the path of tool `name`. If it is missing, skip the test or, in CI, fail it."""
    path = TOOLS / name
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"{path} is missing. Run: scripts/install-tools"
        )
    return path
