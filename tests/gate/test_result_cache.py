"""The cache of passed steps is bounded, expires, and survives any damage to its file."""

import sqlite3
import sys
import time
from contextlib import closing

import pytest

from batten_invoke.gate import result_cache
from batten_invoke.gate.database import COMMIT_AUDIT_EVENT
from batten_invoke.gate.result_cache import ResultCache


@pytest.fixture
def cache(tmp_path):
    return ResultCache(tmp_path)


def test_a_pass_is_stored_until_it_is_removed(cache, tmp_path):
    cache.record_pass("a")

    assert ResultCache(tmp_path).has_pass(["b", "a"])
    assert not cache.has_pass(["b"])
    cache.remove_passes(["a"])
    assert not cache.has_pass(["a"])


def test_only_the_newest_entries_are_kept(cache, monkeypatch):
    monkeypatch.setattr(result_cache, "MAX_ENTRIES", 3)
    for key in "abcad":
        cache.record_pass(key)

    assert [key for key in "abcd" if cache.has_pass([key])] == ["a", "c", "d"]


@pytest.mark.parametrize("sign", [1, -1])
def test_a_pass_expires_whichever_way_the_clock_moves(cache, monkeypatch, sign):
    cache.record_pass("a")
    now = time.time() + sign * (result_cache.MAX_AGE_SECONDS + 60)
    monkeypatch.setattr(time, "time", lambda: now)

    assert not cache.has_pass(["a"])


def replace_schema(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("DROP TABLE passes; CREATE TABLE passes (other)")


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b"not a database" * 100),
        lambda path: path.write_bytes(path.read_bytes()[:5000]),
        lambda path: path.unlink() or path.mkdir(),
        replace_schema,
    ],
    ids=["garbage", "truncated", "directory", "schema"],
)
def test_a_damaged_database_is_rebuilt(cache, damage):
    cache.record_pass("a")
    damage(cache.path)

    assert not cache.has_pass(["a"])
    cache.record_pass("b")
    assert cache.has_pass(["b"])


def test_an_unwritable_cache_is_always_a_miss(tmp_path):
    cache = ResultCache(tmp_path / "missing")
    cache.record_pass("a")

    assert not cache.has_pass(["a"])


def test_each_commit_is_a_fault_point_and_a_failed_removal_keeps_no_pass(cache, monkeypatch):
    events = []

    def fail_commit(*event):
        events.append(event)
        raise OSError

    cache.record_pass("a")
    monkeypatch.setattr(sys, "audit", fail_commit)
    assert cache.has_pass(["a"])
    assert events == []

    cache.remove_passes(["a"])

    assert events == [(COMMIT_AUDIT_EVENT, str(cache.path))]
    assert not cache.has_pass(["a"])
