import pytest

from batten_invoke.config import (
    ConflictConfig,
    StepConfig,
    list_config_keys,
    parse_config,
    parse_policy,
)
from batten_invoke.errors import InvalidRequestError

VALID_CONFIG = (
    '[land]\ngate = """\npytest\nmypy"""\n[queue]\ncap = 2\n[checkout]\nkeep = [".venv"]\n'
)


def get_error_message(text, *tables):
    with pytest.raises(InvalidRequestError) as caught:
        parse_config(text if isinstance(text, bytes) else text.encode(), "batten.toml", *tables)
    assert caught.value.code == "invalid-config"
    assert str(caught.value).startswith("batten.toml: ")
    return str(caught.value)


def test_a_byte_order_mark_and_crlf_line_endings_are_ignored():
    config = parse_config(VALID_CONFIG.encode(), "")
    assert (config.land.gate, config.queue.cap, config.checkout.keep) == (
        "pytest\nmypy",
        2,
        (".venv",),
    )
    assert parse_config(VALID_CONFIG.replace("\n", "\r\n").encode("utf-8-sig"), "") == config


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('[queue]\ncap = "2"', "queue.cap must be an integer, without quotes"),
        ("[queue]\ncap = true", "queue.cap must be an integer"),
        ("[queue]\ncap = -1", "queue.cap must be from 0"),
        ("[land]\ntimeout = nan", "land.timeout must be above 0"),
        ('[land]\nGate = "x"', "unknown key land.Gate. Did you mean land.gate?"),
        ("[land]\nmax-laps = 1", "Did you mean land.max_laps?"),
        ("[land]\ncap = 1", "Did you mean queue.cap?"),
        ('gate = "x"', "Did you mean land.gate?"),
        ("[land]\n\ngate = \u201cpytest\u201d", "line 3: Invalid value. Use straight quotes"),
        ("[land]\ngate = pytest", "line 2"),
        ('[land]\ngate =\u00a0"pytest"', "Replace its no-break spaces"),
        ('[land]\ngate = "pytest\u00a0-q"', "land.gate must be a string without no-break spaces"),
        ('[land]\rgate = "pytest"\r', "LF or CRLF"),
        ('[land]\ngate = " "', "land.gate must be a non-empty string"),
        ('[land]\ngate = ["pytest"]', "land.gate must be a non-empty string"),
        ('[land]\nshare = "yes"', "land.share must be true or false"),
        ('[checkout]\nkeep = ".venv"', "checkout.keep must be a list"),
        ('[checkout]\nports = ["a-b", "A_B"]', "one port twice"),
        ('[queue]\nscope = "Machine"', '"clone" or "machine"'),
        ("[lock]\nttl = 10", "at most half of lock.ttl (10)"),
        ('[[mutant]]\nname = "x"', "mutant.file is missing"),
        ('version = 1\nmust_land_on = "main"', "unrelated `batten` policy tool"),
        (VALID_CONFIG.encode("utf-16"), "Save it as UTF-8"),
        ("[queue]\ncap = " + "9" * 5000, "too long"),
        ('[land]\ngate = "a\\u0000"', "without NUL"),
        ("#" * 300_000, "exceeds the limit"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_an_error_names_the_cause_and_the_remediation(text, expected):
    assert expected in get_error_message(text)


def test_only_the_requested_table_and_its_misspellings_are_validated():
    assert parse_config(b"[land]\ngaet = 1\n[queue]\ncap = 3", "", "queue").queue.cap == 3
    assert "Did you mean queue?" in get_error_message("[Queue]\ncap = 3", "queue")


def test_a_policy_needs_a_gate():
    with pytest.raises(InvalidRequestError, match=r"land\.gate is missing"):
        parse_policy(b"[queue]\ncap = 1", "batten.toml")


def test_config_keys_are_listed_under_their_table_names():
    assert {"land.gate", "checks.forge", "mutant.find"} <= set(list_config_keys())


STEP = '[[step]]\nname = "unit tests"\ncommand = "pytest"\n'


def test_steps_are_a_policy():
    policy = parse_policy(f'{STEP}paths = ["/src/", "!*.[mt]d"]\njunit = "a/*.xml"'.encode(), "")

    assert policy.step == (StepConfig("unit tests", "pytest", ("/src/", "!*.[mt]d"), "a/*.xml"),)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f'[land]\ngate = "x"\n{STEP}', "land.gate cannot be combined with [[step]]"),
        (f'[land]\nprobe = "x"\n{STEP}', "land.probe cannot be combined with [[step]]"),
        (STEP * 2, "two steps have the name 'unit tests'"),
        (STEP.replace("[[step]]", "[step]"), "tables headed [[step]]"),
        (STEP.replace("[[step]]", "[[steps]]"), "Did you mean step?"),
        (STEP.replace("unit tests", "test:unit"), "step.name must be"),
        ('[[step]]\nname = "a"', "step.command is missing"),
        (f'{STEP}path = ["a"]', "Did you mean step.paths?"),
        (f'{STEP}paths = "src/"', "step.paths must be a list"),
        (f"{STEP}paths = []", "selects no file"),
        (f'{STEP}paths = ["!docs/"]', "selects no file"),
        (f'{STEP}paths = ["./src"]', 'Write "/src/"'),
        (f'{STEP}paths = ["#a"]', "is a comment"),
        (f'{STEP}paths = ["*.{{js,ts}}"]', "has braces"),
        (f'{STEP}paths = ["[z-a]"]', "invalid character range"),
        (f"{STEP}paths = ['src\\']", "trailing backslash"),
        (f'{STEP}junit = "../report.xml"', "inside the repository"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_an_error_in_a_step_names_its_cause(text, expected):
    assert expected in get_error_message(text)


RULE = '[[conflict]]\npaths = ["/uv.lock"]\n'


def test_a_conflict_rule_has_a_strategy_or_a_command():
    text = f'{RULE}strategy = "keep-both"\n{RULE}regenerate = "uv lock"\ntimeout = 9'

    assert parse_config(text.encode(), "").conflict == (
        ConflictConfig(("/uv.lock",), strategy="keep-both"),
        ConflictConfig(("/uv.lock",), regenerate="uv lock", timeout=9),
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (RULE, "number 1 must have exactly one of"),
        (f'{RULE}strategy = "keep-both"\nregenerate = "x"', "exactly one of"),
        (f'{RULE}strategy = "union"', 'conflict.strategy must be "keep-both"'),
        ('[[conflict]]\nregenerate = "x"', "conflict.paths is missing"),
        ('[[conflict]]\nregenerate = "x"\npaths = []', "selects no file"),
        ('[[conflict]]\nregenerate = "x"\npaths = ["./a"]', "no empty, . or .. component"),
        ('[conflict]\nregenerate = "x"', "tables headed [[conflict]]"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_an_error_in_a_conflict_rule_names_its_cause(text, expected):
    assert expected in get_error_message(text)
