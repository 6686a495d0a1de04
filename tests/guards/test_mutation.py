import pytest

from batten_invoke.config import MutantConfig
from batten_invoke.guards.mutants import BrokenMutantError, apply_mutant, find_invalid_code_error

SOURCE = b"import os\nLIMIT = 18\ndef is_allowed(age):\n    return age >= LIMIT and injected\n"


def create_mutant(find="age >= LIMIT", replace="True"):
    return MutantConfig(name="mutant", file="guard.py", find=find, replace=replace, test="true")


@pytest.mark.parametrize(
    ("find", "replace"),
    [
        ("absent", "True"),
        ("age", "years"),
        ("LIMIT = 18", "LIMIT = 18"),
        ("age >= LIMIT", "("),
        ("age >= LIMIT", "years >= LIMIT"),
        ("age >= LIMIT", "[misspelt for _ in [1]]"),
        ("LIMIT = 18", "pass"),
    ],
)
def test_an_edit_that_would_prove_nothing_is_broken(find, replace):
    with pytest.raises(BrokenMutantError):
        apply_mutant(create_mutant(find, replace), SOURCE)


@pytest.mark.parametrize(
    "replace", ["len(os.name)", "__file__", "any(x for x in [age])", "(n := 1) + n", "is_allowed"]
)
def test_an_edit_may_use_any_name_in_scope(replace):
    assert replace.encode() in apply_mutant(create_mutant(replace=replace), SOURCE)


def test_find_matches_crlf_line_endings():
    mutant = create_mutant("import os\nLIMIT = 18", "LIMIT = 0\n")
    assert apply_mutant(mutant, SOURCE.replace(b"\n", b"\r\n")).startswith(b"LIMIT = 0\r\n\r\n")


@pytest.mark.parametrize(
    "output",
    [
        "NameError: name 'x' is not defined",
        "\x1b[1m\x1b[31mE       UnboundLocalError: cannot access local variable 'x'\x1b[0m",
        "E     ModuleNotFoundError: No module named 'x'",
        "AttributeError: 'User' object has no attribute 'renamed'",
        "______ ERROR collecting test_a.py ______",
        "ReferenceError: x is not defined",
        "Error: Cannot find module './x'",
        "error: could not compile `app` (lib) due to 1 previous error",
        "FAIL\texample/app [build failed]",
    ],
)
def test_an_error_of_invalid_code_counts_unless_the_baseline_printed_it(output):
    mutant = create_mutant(replace="user.renamed")
    assert find_invalid_code_error(mutant, f"first\n{output}\nlast", "")
    assert not find_invalid_code_error(mutant, output, output)


@pytest.mark.parametrize(
    ("find", "output"),
    [
        ("guard", "E   AssertionError: assert not True"),
        ("guard", "E   Failed: DID NOT RAISE <class 'ImportError'>"),
        ("guard", "AttributeError: 'NoneType' object has no attribute 'renamed'"),
        ("guard", "AttributeError: 'str' object has no attribute 'items'"),
        ("except ImportError:", "ModuleNotFoundError: No module named 'optional'"),
    ],
)
def test_a_failure_that_the_guard_prevents_is_not_invalid_code(find, output):
    assert find_invalid_code_error(create_mutant(find, "user.renamed"), output, "") is None
