import re
import sys
from pathlib import Path

import pytest

from tests.sandbox import Repository

DEMO_SCRIPT = Path(__file__).parent.parent / "scripts/demo.py"


@pytest.mark.slow
def test_demo_lands_six_branches_blames_one_and_refuses_one(sandbox):
    process = Repository(sandbox, sandbox.path).start_process(sys.executable, DEMO_SCRIPT)
    stdout = process.expect_exit(0).stdout

    assert re.findall(r"(?m)^  (blamed|refused) +(\S+)", stdout) == [
        ("blamed", "tune/rounding"),
        ("refused", "name/measures"),
    ]
    assert "tests/test_length.py::test_to_metres" in stdout
    assert "6 landed, " in stdout
