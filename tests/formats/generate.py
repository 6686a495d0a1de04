"""Generate fixtures by running a released version. The fixtures of a release never change.

BATTEN_TESTS_SOURCE=CHECKOUT_OF_THE_RELEASE python -m tests.formats.generate OUTPUT_DIRECTORY
"""

import json
import os
import re
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

from tests.formats import scenarios
from tests.landing.landing_fixture import LandingFixture
from tests.sandbox import Sandbox, create_sealed_environment, write_script

# The host name is neutral. Most records are short-lived, so each write or push is copied.
SITECUSTOMIZE = """
import os, sys
uname = os.uname_result((os.uname()[0], "host", *os.uname()[2:]))
os.uname = lambda: uname
def copy_record(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith(".json"):
        with open(arguments[0]) as record, open({log!r}, "a") as log:
            log.write(f"{{arguments[1]}}\\n{{record.read()}}\\0")
sys.addaudithook(copy_record)
"""
PRE_RECEIVE = """while read old new ref; do case $ref in refs/heads/batten-*)
    git log -1 --format="format:$ref%n%B%x00" $new >> {log} 2>/dev/null;;
esac; done; true"""
PATH_PATTERNS = {
    "submission": r"/queue/.*\.json$",
    "outcome": r"/outcomes/",
    "withdrawal": r"/withdrawals/",
    "pending_push": r"/intent\.json$",
    "shared_ids": r"/shared\.json$",
    "progress": r"/progress\.json$",
    "held_checkout": r"/news/",
    "checkout": r"/checkouts/",
    "published_teardown_failures": r"/releases-\w+\.json$",
    "lease_observation": r"/sighting\.json$",
    "lease_receipt": r"/lease-\w+\.json$",
    "slot_metadata": r"/slots/",
    "lease": r"^refs/heads/batten-land-lock",
    "shared_state": r"^refs/heads/batten-state/",
    "host_tickets": r"^refs/heads/batten-host/.*/line/",
    "host_teardown_failures": r"^refs/heads/batten-host/.*/releases$",
    "host_offer": r"^refs/heads/batten-host/.*/queue/",
    "host_upload": r"^refs/heads/batten-host/.*/upload/",
    "host_doctor": r"^refs/heads/batten-host/.*/doctor$",
    "forge_trace": r"/(forge|traces)/",
}
ENUM_FIELDS = {"event", "kind", "state", "cure", "outcome", "verdict"}


def list_features(value, path=""):
    """Return each field path in `value`, with its value if it is an enum and else its truth."""
    if isinstance(value, dict):
        prefix = path + value.get("event", "")
        keys = {key: "*" if re.search(r"[0-9a-f]{16}", key) else key for key in value}
        return {path}.union(*(list_features(value[k], f"{prefix}.{keys[k]}") for k in value))
    if isinstance(value, list) and value:
        return set().union(*(list_features(item, path) for item in value))
    return {(path, value if path.rpartition(".")[2] in ENUM_FIELDS else bool(value))}


def select_samples(texts):
    """Return those of the JSON `texts` that have a feature which no earlier one has."""
    seen, samples = set(), []
    for text in texts:
        if not (features := list_features(json.loads(text))) <= seen:
            seen |= features
            samples.append(text.strip())
    return samples


def export_clone(repository):
    """Return the branches, remote branches and state directory of `repository`."""
    repository.run_git("fetch", "-q")
    (state_directory,) = {path.parent for path in repository.path.glob(".git/batten/*/trunks")}
    paths = {str(path.relative_to(state_directory)): path for path in state_directory.rglob("*")}
    paths = {name: path for name, path in sorted(paths.items()) if path.suffix in ("", ".json")}
    return {
        "history": repository.run_git("fast-export", "--branches", "--remotes") + "\n",
        "files": {n: p.read_text() for n, p in paths.items() if p.is_file()},
        "symlinks": {n: str(p.readlink()) for n, p in paths.items() if p.is_symlink()},
    }


def generate_fixtures(root):
    """Run every scenario in the directory `root`, and return each fixture's text by file name."""
    log, home = root / "records", root / "home"
    home.mkdir()
    environment = create_sealed_environment(home)
    os.environ.clear()
    os.environ.update(environment, PYTHONPATH=f"{environment['PYTHONPATH']}:{home}")
    (home / "sitecustomize.py").write_text(SITECUSTOMIZE.format(log=str(log)))
    write_script(home / "template/hooks/pre-receive", PRE_RECEIVE.format(log=log))
    os.environ["GIT_TEMPLATE_DIR"] = str(home / "template")
    texts = defaultdict(list)

    def copy_slot_metadata():
        texts["records/slot_metadata"] += [p.read_text() for p in root.glob("**/line/*.json")]

    def run_single_host_scenarios(project):
        outputs = scenarios.run_landing_scenario(project, copy_slot_metadata)
        return outputs + scenarios.run_error_scenario(project)

    for index, scenario in enumerate([
        run_single_host_scenarios,
        scenarios.run_sharing_scenario,
        scenarios.run_forge_scenario,
        partial(scenarios.run_forge_scenario, via="try-branch"),
        scenarios.run_interrupted_scenario,
    ]):  # fmt: skip
        (root / str(index)).mkdir()
        project = LandingFixture(Sandbox(root / str(index), home))
        try:
            for task, output in scenario(project):
                texts[f"output/{task}"].append(json.dumps(output))
        finally:
            project.sandbox.kill_processes()

    for entry in log.read_text().split("\0")[:-1]:
        path, _, text = entry.partition("\n")
        kind = next(kind for kind, pattern in PATH_PATTERNS.items() if re.search(pattern, path))
        texts[f"records/{kind}"].append(text)
    variants = ("expires: 0", "owner: driver", "turn: ")
    leases = {tuple(v in text for v in variants): text for text in texts.pop("records/lease")}
    texts.pop("records/host_doctor", None)  # Nothing reads it.
    files = {f"{name}.jsonl": "\n".join(select_samples(texts[name])) + "\n" for name in texts}
    files["leases.txt"] = "\n".join(leases.values())
    for name in ("journal.jsonl", "logbook.jsonl"):
        files[name] = next(root.glob(f"0/*/.git/batten/{name}")).read_text()
    files["clone.json"] = json.dumps(export_clone(project.repo), indent=1) + "\n"

    replacements = {
        r'(?<="PATH":")[^"]*': "/usr/bin:/bin",
        re.escape(environment["PYTHONPATH"]): "/opt/batten-invoke",
        re.escape(sys.prefix): "/opt/venv",
        re.escape(str(root)): "/srv",
    }
    for pattern, replacement in replacements.items():
        files = {name: re.sub(pattern, replacement, text) for name, text in files.items()}
    return files


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        for name, text in generate_fixtures(Path(directory).resolve()).items():
            path = Path(sys.argv[1], name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
