import os
import signal

import pytest
from msgspec import Struct, field

from batten_invoke.errors import CorruptRecordError, UnsupportedFormatError
from batten_invoke.serialization import decode_record, read_cached_record, read_record, write_record
from tests.sandbox import wait_until


class Note(Struct, frozen=True):
    text: str = field(name="text")
    attempt_count: int = field(default=0, name="tries")


@pytest.fixture
def synced_inodes(monkeypatch):
    """The inode of each descriptor that is passed to the real os.fsync, in order."""
    inodes, fsync = [], os.fsync

    def record_fsync(descriptor):
        inodes.append(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record_fsync)
    return inodes


def test_a_record_preserves_any_string_and_is_private(tmp_path):
    path, note = tmp_path / "nested/note.json", Note("caf\udce9 \0 日本")
    write_record(path, note)
    assert read_record(Note, path) == note
    assert path.stat().st_mode & 0o077 == 0


def test_a_record_is_synced_before_the_directories_that_lead_to_it(tmp_path, synced_inodes):
    path = tmp_path / "new/note.json"
    write_record(path, Note("a"))
    assert synced_inodes == [each.stat().st_ino for each in (path, path.parent, tmp_path)]


def test_an_interrupted_write_leaves_no_temporary_file(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        write_record(tmp_path / "note.json", Note("a"))
    assert not os.listdir(tmp_path)


def test_a_volatile_record_is_not_synced(tmp_path, synced_inodes):
    write_record(tmp_path / "note.json", Note("a"), sync=False)
    assert read_cached_record(Note, tmp_path / "note.json") == Note("a")
    assert synced_inodes == []


def test_missing_fields_get_defaults_and_unknown_fields_are_ignored():
    assert decode_record(Note, b'{"format": 1, "text": "a", "later": 1}', "") == Note("a")


@pytest.mark.parametrize(
    "data", [b"", b"[]", b'{"text": "a"}', b'{"format":1,"te', bytes(30), b"[" * 99_999], ids=len
)
def test_a_corrupt_record_is_an_error_unless_it_is_a_cache(tmp_path, data):
    path = tmp_path / "note.json"
    path.write_bytes(data)
    with pytest.raises(CorruptRecordError, match=r"note\.json"):
        read_record(Note, path)
    assert read_cached_record(Note, path) is None


def test_a_newer_format_is_rejected():
    with pytest.raises(UnsupportedFormatError):
        decode_record(Note, b'{"format": 2, "text": "a"}', "")


@pytest.mark.slow
@pytest.mark.parametrize("kept_bytes", [0, 15])
def test_landing_recovers_after_a_power_cut_truncates_every_state_file(sandbox, kept_bytes):
    started, unblocked = sandbox.make_unique_path("started"), sandbox.make_unique_path("unblocked")
    gate = f"test -e b.txt || exit 0; touch '{started}'; test -e '{unblocked}' || sleep 300"
    repository = sandbox.create_project(land={"gate": gate})
    repository.add_worktree("a", {"a.txt": "1"}).run_inv("land")
    worktree = repository.add_worktree("b", {"b.txt": "2"})
    worktree.start_inv("land")
    wait_until(started.exists, "the gate to start")
    sandbox.kill_processes()
    for path in (repository.path / ".git/batten").rglob("*"):
        if path.is_file() and not path.is_symlink():
            path.write_bytes(path.read_bytes()[:kept_bytes])

    unblocked.touch()
    worktree.run_inv("land")
    assert {"a.txt", "b.txt"} <= sandbox.origin.list_files()
