"""Our tasks never replace a project's own `logs` or `prune`."""

from types import ModuleType

import pytest
from invoke import Collection

from batten_invoke import tasks
from batten_invoke.cli.declarations import COMMANDS

IMPORT_ALL = "from batten_invoke.tasks import *\n"
ADD_ALL = """
import batten_invoke.tasks
for each in batten_invoke.tasks.collection.tasks.values():
    ns.add_task(each)
"""
OWN_TASKS = [
    "@task\ndef logs(c): 'own'\n",
    "@task(name='logs')\ndef show(c): 'own'\n",
    "@task(aliases=['logs'])\ndef show(c): 'own'\n",
]


def load_module(source):
    module = ModuleType("tasks")
    exec(f"from invoke import Collection, task\n{source}", vars(module))
    return module


def test_import_all_registers_every_task():
    assert set(Collection.from_module(load_module(IMPORT_ALL)).tasks) == set(COMMANDS)


@pytest.mark.parametrize("own_task", OWN_TASKS)
@pytest.mark.parametrize(
    "template",
    [
        "{}" + IMPORT_ALL,
        IMPORT_ALL + "{}",
        "{}ns = Collection(globals().get('show') or logs)" + ADD_ALL,
    ],
    ids=["before", "after", "collection"],
)
def test_a_projects_own_task_keeps_its_name(template, own_task):
    collection = Collection.from_module(load_module(template.format(own_task)))
    assert collection["logs"].__doc__ == "own"
    assert (collection["batten-logs"], collection["prune"]) == (tasks.logs, tasks.prune)


def test_a_projects_own_variable_and_subcollection_are_kept():
    assert load_module("prune = 'own'\n" + IMPORT_ALL).prune == "own"
    module = load_module("ns = Collection(Collection('logs'))" + ADD_ALL)
    assert module.ns["batten-logs"] is tasks.logs
