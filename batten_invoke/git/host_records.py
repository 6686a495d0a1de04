"""Records that each host publishes on the remote, at `batten-host/<host>/<topic>`."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Generic

from batten_invoke.errors import CorruptRecordError, UnsupportedFormatError
from batten_invoke.git.remote import Heads, RefUpdate, Remote
from batten_invoke.serialization import RecordT, decode_record, encode_record

HOST_REF_PREFIX = "batten-host/"


@dataclass(frozen=True)
class HostRecords(Generic[RecordT]):
    """Every host's record on one topic."""

    by_host: dict[str, RecordT]
    problems: list[str]  # One message for each record that cannot be decoded.


class HostRecordStore(Generic[RecordT]):
    """Reads every host's record on `topic`, and writes only that of `host`."""

    def __init__(self, remote: Remote, host: str, topic: str, record_type: type[RecordT]) -> None:
        self.remote = remote
        self.branch = f"{HOST_REF_PREFIX}{host}/{topic}"
        self._topic = topic
        self._record_type = record_type
        self._messages_by_sha: dict[str, bytes] = {}

    def read_records(self, heads: Heads) -> HostRecords[RecordT]:
        """Return the records listed in `heads`. A corrupt one does not affect the others."""
        shas_by_host = {}
        for branch, sha in heads.items():
            host, _, topic = branch.removeprefix(HOST_REF_PREFIX).partition("/")
            if branch.startswith(HOST_REF_PREFIX) and topic == self._topic:
                shas_by_host[host] = sha
        unread_shas = set(shas_by_host.values()) - self._messages_by_sha.keys()
        messages = self._messages_by_sha | self.remote.read_messages(unread_shas)
        self._messages_by_sha = {sha: messages[sha] for sha in shas_by_host.values()}
        records: HostRecords[RecordT] = HostRecords({}, [])
        for host, sha in shas_by_host.items():
            source = f"{HOST_REF_PREFIX}{host}/{self._topic}"
            try:
                records.by_host[host] = decode_record(self._record_type, messages[sha], source)
            except (CorruptRecordError, UnsupportedFormatError) as error:
                records.problems.append(str(error))
        return records

    def publish_record(self, heads: Heads, record: RecordT, parents: Collection[str] = ()) -> str:
        """Replace this host's `record` and return its SHA. The commits `parents` are pushed too."""
        sha = self.remote.create_commit(encode_record(record), dict.fromkeys(parents))
        if sha != heads.get(self.branch):
            push = self.remote.push_large_updates if parents else self.remote.push_updates
            push(RefUpdate(self.branch, heads.get(self.branch), sha))
        return sha

    def remove_record(self, heads: Heads, empty_record: RecordT) -> None:
        """Delete this host's record, or publish `empty_record` if the remote refuses deletes."""
        if self.branch in heads and not self.remote.delete_branches(self.branch):
            self.publish_record(heads, empty_record)
