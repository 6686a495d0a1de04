"""Which of another host's submissions the lease holder accepts, in process."""

from batten_invoke.clone import Clone
from batten_invoke.git.trunk import Trunk
from batten_invoke.isolation.environment import capture_environment
from batten_invoke.landing.queue_store import QueueStore
from batten_invoke.landing.remote_snapshot import PolicyCache, RemoteSnapshot
from batten_invoke.landing.sharing import OfferExchange
from batten_invoke.landing.submission import Submission
from tests.sandbox import render_toml


def open_exchange(repo):
    trunk = Trunk.from_clone(Clone.from_directory(repo.path))
    store = QueueStore(trunk)
    return trunk, store, OfferExchange(trunk, store, PolicyCache(trunk))


def test_an_offer_that_changes_the_policy_is_left_to_its_own_host(sandbox):
    holder = sandbox.create_project(land={"gate": "true"})
    author = sandbox.create_clone()
    policy = render_toml(land={"gate": "true"}, checkout={"pass_env": ["DB_URL"]})
    trunk, store, exchange = open_exchange(author)
    for branch, files in {"code": {"a": ""}, "policy": {"batten.toml": policy}}.items():
        head = author.add_worktree(branch, files).get_sha()
        store.add_submission(Submission(store.generate_id(branch), branch, head, "author", 0))
    exchange.publish_offer(trunk.remote.list_heads(), store.list_submissions())

    trunk, _, exchange = open_exchange(holder)
    snapshot = RemoteSnapshot(trunk.remote.list_heads(), holder.get_sha())
    offer = exchange.read_offers(snapshot, capture_environment(holder.path, ()))

    assert [submission.branch for submission in offer.submissions] == ["code"]
