"""The records that hosts exchange: offers, redacted outcomes and the shared state."""

import json
import shlex

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from batten_invoke.checkouts.run_logs import read_command_output
from batten_invoke.errors import CorruptRecordError, UnsupportedFormatError
from batten_invoke.gate.output_tail import format_output_tail
from batten_invoke.landing.shared_state import MAX_RECENT_OUTCOMES, SharedState, append_outcomes
from batten_invoke.landing.sharing import Offer, is_valid_submission, redact_outcome
from batten_invoke.landing.submission import Submission
from batten_invoke.serialization import decode_record, encode_record

VALID = Submission(f"{'0' * 20}-{'0' * 16}", "a/b", "1" * 40, "other-host", 0)


def test_fields_that_git_or_the_lease_could_misread_are_invalid():
    assert is_valid_submission(VALID)
    for branch in ("--force", "a\nexpires: 0", "a:b", ""):
        assert not is_valid_submission(replace(VALID, branch=branch))
    assert not is_valid_submission(replace(VALID, head="--all"))
    assert not is_valid_submission(replace(VALID, fork_sha="--all"))
    assert not is_valid_submission(replace(VALID, id="../../x"))


def test_a_secret_that_spans_the_start_of_the_tail_is_not_shown(tmp_path):
    log, secret = tmp_path / "log", "QWERTY" * 5
    for padding in (*range(3950, 4050, 7), *range(2**16 - 50, 2**16, 7)):
        log.write_text(f"start\n{secret}\n" + "-" * padding)
        outcome = replace(VALID.create_outcome("blamed", ""), tail=read_command_output(log, 0))
        assert set(redact_outcome(outcome, [secret]).tail).isdisjoint(secret)


def test_a_secret_that_an_ellipsis_cuts_is_masked():
    secret = "QWERTYUIOPASDFGH"
    output = f"{'-' * 392}{secret}\nassert 'QWERTY...ASDFGH' == 1"
    tail = format_output_tail(output, "/checkout", find_error=False)

    redacted = redact_outcome(replace(VALID.create_outcome("blamed", ""), tail=tail), [secret])

    assert redacted.tail == f"{'-' * 392}***...\nassert '***...***' == 1"


def test_a_rerun_command_is_masked_or_omitted_if_it_could_quote_a_secret():
    outcome = replace(VALID.create_outcome("blamed", ""), rerun_command="check --key=it's")
    quoted = replace(outcome, failures=("a[it's]",), rerun_command=shlex.quote("a[it's]"))

    assert redact_outcome(outcome, ["it's"]).rerun_command == "check --key=***"
    assert redact_outcome(quoted, ["it's"]).rerun_command == ""


def test_an_outcome_that_no_other_host_awaits_is_stored_without_details():
    details = dict.fromkeys(("reason", "log", "tail", "step", "rerun_command"), "PRIVATE")
    lists = dict.fromkeys(("failures", "notes"), ("PRIVATE",))
    outcome = replace(VALID.create_outcome("blamed", ""), **details, **lists)

    assert "PRIVATE" not in encode_record(append_outcomes(SharedState(), [outcome], ()))


def test_the_state_keeps_what_is_awaited_and_stays_within_its_limit():
    long = replace(VALID.create_outcome("blamed", "why"), tail="é" * 2000)
    outcomes = [replace(long, id=str(number)) for number in range(1000)]
    assert [o.id for o in append_outcomes(SharedState(), outcomes, {"3"}).outcomes][:2] == [
        "3",
        "950",
    ]
    assert len(append_outcomes(SharedState(), outcomes, ()).outcomes) == MAX_RECENT_OUTCOMES
    full = append_outcomes(SharedState(), outcomes, {outcome.id for outcome in outcomes})
    assert len(decode_record(SharedState, encode_record(full).encode(), "").outcomes) == 1000


FIELDS = ["format", "outcomes", "submissions", "next_checkout", "withdrawing", "id", "kind"]
VALUES = st.recursive(
    st.none() | st.integers(-1, 3) | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(FIELDS), inner),
)


@given(
    st.binary() | VALUES.map(lambda v: json.dumps(v).encode()),
    st.sampled_from([SharedState, Offer]),
)
def test_anything_on_the_remote_is_a_record_or_a_clear_error(data, kind):
    try:
        assert isinstance(decode_record(kind, data, "the-ref"), kind)
    except (CorruptRecordError, UnsupportedFormatError) as error:
        assert str(error).startswith("the-ref ")
