import ast
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batten_invoke.lease import wire_format
from batten_invoke.lease.wire_format import (
    MAX_BYTES,
    RUN,
    STOP,
    LeaseRecord,
    MalformedLease,
    authorise_ci,
    parse_lease,
    render_lease,
    select_lease_branch,
)

names = st.text(st.characters(exclude_characters="\n\r\t ", codec="utf-8"), min_size=1, max_size=30)
timestamps = st.integers(0, 10**12)
optional_names = names | st.just("")
records = st.builds(
    LeaseRecord, names, timestamps, optional_names, names, timestamps, names, names, optional_names
)
KEYS = ["holder", "expires", "branch", "owner", "since", "turn", "nonce", "trunk", "other"]
lines = st.tuples(st.sampled_from(KEYS), st.text(max_size=20) | timestamps.map(str)).map(": ".join)
messages = st.lists(lines, max_size=8).map(lambda body: "\n".join(["land-lock", *body]).encode())


@given(records)
def test_a_lease_round_trips_with_the_nonce_last(lease):
    assert parse_lease(render_lease(lease).encode()) == lease
    assert render_lease(lease).endswith(f"\nnonce: {lease.nonce}\n")


def test_the_stored_keys_are_fixed():
    assert render_lease(LeaseRecord("h", 5, "a/b", "driver", 4, "1 h driver", "n", "main")) == (
        "land-lock\nholder: h\nexpires: 5\nbranch: a/b\nowner: driver\nsince: 4\n"
        "turn: 1 h driver\ntrunk: main\nnonce: n\n"
    )


@given(records, names)
def test_unknown_keys_and_crlf_line_endings_are_ignored(lease, value):
    text = render_lease(lease).replace("\n", f"\r\nx-extra: {value}\r\n")
    assert parse_lease(text.encode()) == lease


@given(st.binary() | messages, names, timestamps)
def test_only_an_unexpired_lease_for_another_branch_stops_ci(data, branch, now):
    lease = parse_lease(data)
    if authorise_ci(lease, branch, now).status != RUN:
        assert lease.expires > now and lease.branch not in ("", branch)


@pytest.mark.parametrize(
    ("unsuffixed", "suffixed", "is_default", "expected_suffix"),
    [
        (None, None, True, ""),
        (None, None, False, "-a%2Fb"),
        (None, LeaseRecord("h", 0), True, "-a%2Fb"),
        (LeaseRecord("h", 0, trunk="a/b"), None, False, ""),
        (LeaseRecord("h", 9, trunk="other"), None, True, "-a%2Fb"),
        (LeaseRecord("h", 9), None, False, "-a%2Fb"),
        (LeaseRecord("h", 9), LeaseRecord("h", 8), True, ""),
        (LeaseRecord("h", 8), LeaseRecord("h", 9), True, "-a%2Fb"),
        (LeaseRecord("h", 0), LeaseRecord("h", 0), True, "-a%2Fb"),
        (MalformedLease("it is empty"), LeaseRecord("h", 0), True, ""),
    ],
)
def test_select_lease_branch(unsuffixed, suffixed, is_default, expected_suffix):
    leases = {"batten-land-lock": unsuffixed, "batten-land-lock-a%2Fb": suffixed}
    branch = select_lease_branch("a/b", is_default, leases.get)
    assert branch == f"batten-land-lock{expected_suffix}"


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"holder: a\nexpires: 5\n",
        b"land-lock\nholder: a\n",
        b"land-lock\nexpires: 5\n",
        b"land-lock\nholder: a\nexpires: -5\n",
        b"land-lock\nholder: a\nexpires: nan\n",
        "land-lock\nholder: a\nexpires: \u0665\n".encode(),
        b"land-lock\nholder: a\nexpires: " + b"9" * 5000,
        b"land-lock\nholder: a\nexpires: 5\nexpires: 0\n",
        b"land-lock\nholder: a\nexpires: 5\n" + b"#" * MAX_BYTES,
    ],
    ids=range(10),
)
def test_an_invalid_lease_is_malformed(data):
    assert isinstance(parse_lease(data), MalformedLease)


def test_a_branch_name_cannot_add_a_line():
    with pytest.raises(ValueError, match="newline"):
        render_lease(LeaseRecord("a", 5, "x\nexpires: 0"))


@pytest.mark.parametrize(
    ("lease", "branch", "status", "warning"),
    [
        (None, "a/b", RUN, False),
        (LeaseRecord("h", 0, "c/d"), "a/b", RUN, False),
        (LeaseRecord("h", 100, "c/d"), "a/b", RUN, False),
        (LeaseRecord("h", 101, "a/b"), "a/b", RUN, False),
        (LeaseRecord("h", 101, "c/d"), "a/b", STOP, False),
        (LeaseRecord("h", 101, "a-b"), "a/b", STOP, False),
        (LeaseRecord("h", 101, "c/d"), "sluice/try/main/7", RUN, False),
        (LeaseRecord("h", 101), "a/b", RUN, True),
        (MalformedLease("it is empty"), "a/b", RUN, True),
    ],
)
def test_authorise_ci(lease, branch, status, warning):
    decision = authorise_ci(lease, branch, now=100)
    assert (decision.status, decision.warning) == (status, warning)


def test_the_module_needs_only_python_3_8_and_its_standard_library():
    tree = ast.parse(Path(wire_format.__file__).read_text(), feature_version=(3, 8))
    imported = {n.module for n in ast.walk(tree) if isinstance(n, ast.ImportFrom)}
    imported |= {a.name for n in ast.walk(tree) if isinstance(n, ast.Import) for a in n.names}
    assert {name.partition(".")[0] for name in imported} <= sys.stdlib_module_names
