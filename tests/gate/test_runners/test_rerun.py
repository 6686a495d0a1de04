import pytest

from batten_invoke.gate.test_runners.adapter import Record
from batten_invoke.gate.test_runners.rerun import format_rerun_command


@pytest.mark.parametrize(
    ("command", "launcher"),
    [
        ("make test", "python3 -m pytest"),
        (
            "ruff check . && A='b c' poetry run pytest -x tests 2>&1 | tail",
            "A='b c' poetry run pytest",
        ),
        ("uv run --with pytest python -m pytest", "uv run --with pytest python -m pytest"),
        ("pip install pytest && .venv/bin/pytest", ".venv/bin/pytest"),
        ("$PYTHON -m pytest", "python3 -m pytest"),
        ("echo 'a; pytest", "pytest"),
    ],
)
def test_the_command_keeps_the_users_launcher_and_quotes_the_tests(command, launcher):
    program = ("python3", "-m", "pytest")
    failures = [Record("pytest", "failed", program=program, argument=a) for a in ("a", "$(b)", "a")]
    assert format_rerun_command(command, failures) == f"{launcher} a '$(b)'"
