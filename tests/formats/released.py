"""Access to the fixtures that release 0.1.0 wrote, and to the classes that decode them today."""

import importlib
import json
import pkgutil
from dataclasses import is_dataclass
from functools import cache
from pathlib import Path

import msgspec

import batten_invoke

FIXTURES = Path(__file__).parent / "fixtures"

# For each fixture in fixtures/records/, the package that defines its class. Two are not decoded
# into a class: slot_metadata (see test_upgrade.py) and host_upload, which has no fields.
RECORD_PACKAGES = {
    "checkout": "checkouts",
    "forge_trace": "forge",
    "held_checkout": "checkouts",
    "host_offer": "landing",
    "host_teardown_failures": "checkouts",
    "host_tickets": "lease",
    "lease_observation": "lease",
    "lease_receipt": "lease",
    "outcome": "landing",
    "pending_push": "landing",
    "progress": "landing",
    "published_teardown_failures": "checkouts",
    "shared_ids": "landing",
    "shared_state": "landing",
    "submission": "landing",
    "withdrawal": "landing",
}


def read_json_lines(path):
    """Return the objects in the file `path`, which is absolute or relative to fixtures/."""
    return [json.loads(line) for line in (FIXTURES / path).read_text().splitlines()]


def list_field_paths(value, prefix=""):
    """Return the dotted path of every field in the JSON `value`. Array items share one path."""
    if isinstance(value, list):
        return set().union(*(list_field_paths(item, prefix) for item in value))
    if isinstance(value, dict):
        nested = (list_field_paths(item, f"{prefix}{key}.") for key, item in value.items())
        return {prefix + key for key in value}.union(*nested)
    return set()


@cache
def list_classes(package):
    """Return the Structs and dataclasses that `package` defines, each with its stored names."""
    classes = {}
    for module in pkgutil.iter_modules([f"{batten_invoke.__path__[0]}/{package}"]):
        if module.name == "__main__":
            continue
        module_name = f"batten_invoke.{package}.{module.name}"
        for value in vars(importlib.import_module(module_name)).values():
            if isinstance(value, type) and value.__module__ == module_name:
                if issubclass(value, msgspec.Struct):
                    classes[value] = set(value.__struct_encode_fields__)
                elif is_dataclass(value):
                    classes[value] = set(value.__dataclass_fields__)
    return classes


def find_record_class(kind):
    """Return the smallest class that has every stored field of the fixture `kind`."""
    names = read_json_lines(f"records/{kind}.jsonl")[0].keys() - {"format"}
    classes = list_classes(RECORD_PACKAGES[kind])
    matches = [cls for cls, stored_names in classes.items() if stored_names >= names]
    assert matches, f"no class in {RECORD_PACKAGES[kind]}/ has the stored fields {sorted(names)}"
    return min(matches, key=lambda cls: (not issubclass(cls, msgspec.Struct), len(classes[cls])))
