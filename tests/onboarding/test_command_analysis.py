import pytest

from batten_invoke.onboarding.command_analysis import is_vacuous, split_into_steps


@pytest.mark.parametrize(
    "gate",
    [
        *("", " ", "true", "/bin/true", ":", "# pytest", "A=1 env true", "sh -c true"),
        *("pytest || true", "pytest; echo done", "pytest | tee log || true"),
        *("set -e; pytest || true", "set -e; echo done", "set -x; pytest; exit 0"),
        *("pytest\necho done\n", "pytest || true # for now", "pytest || echo failed >&2"),
        *("(cd api && pytest || true)", "sh -c 'pytest || true'", "pytest; mypy || :"),
    ],
)
def test_a_gate_whose_status_cannot_depend_on_the_code_is_vacuous(gate):
    assert is_vacuous(gate)


@pytest.mark.parametrize(
    "gate",
    [
        *("pytest", "cd a && make", "sh -c pytest", "sh t.sh", "a || true; b", "[ -f ok ]"),
        *("set -e; pytest; echo done", "set -euo pipefail; a; b || true", "pytest | cat"),
        *("set -o errexit; pytest; true", "pytest || exit 1; echo done", "a; echo x\npytest"),
        *("bash -ec 'pytest; echo done'", "pytest &&\necho done", "mypy && (pytest || true)"),
        *("set -e; (pytest; echo done)", "pytest || { echo failed; exit 1; }", "[[ -f ok ]]"),
        *("./run -k 'a; echo b'", "pytest || (echo failed && false)", "log=$(pytest)"),
        *("if ! pytest; then exit 1; fi", "while read f; do test -f $f; done < list"),
    ],
)
def test_any_other_gate_may_test_something(gate):
    assert not is_vacuous(gate)


@pytest.mark.parametrize(
    "steps",
    [
        {"ruff check": "ruff check .", "mypy": "uv run --locked mypy", "test": "./run 'a && b'"},
        {"pytest": "python3 -m pytest -k 'a or b'", "npm test": "CI=true npm test"},
        {"pytest": "pytest unit", "pytest 2": "pytest integration"},
        {"tsc": "npx tsc --noEmit", "test": "npm run build && npm test"},
        {"flake8": "flake8", "test": "cd api && mypy && pytest"},
    ],
)
def test_independent_commands_become_steps(steps):
    actual = split_into_steps(" && ".join(steps.values()))
    assert [(step.name, step.command) for step in actual] == [*steps.items()]


@pytest.mark.parametrize(
    "gate",
    [
        *("cd api && pytest", "export A=1 && pytest", ". venv/bin/activate && pytest"),
        *("make && make test", "tsc && jest", "ruff check --fix && pytest", "black . && pytest"),
        *("pytest && coverage report", "pytest --cov && pytest --cov-append", "mypy && echo ok"),
        *("mypy && pytest || ./retry", "mypy && a; b", "mypy $(a && b)", "mypy # && pytest"),
        *('mypy "$(echo "&&")"', "mypy > report && pytest", "mypy && ", "mypy 'a && b"),
    ],
)
def test_commands_that_may_depend_on_each_other_stay_one_step(gate):
    assert [step.command.strip() for step in split_into_steps(gate)] == [gate.strip()]
