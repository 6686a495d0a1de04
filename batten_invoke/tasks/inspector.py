"""Prints, as JSON, what the tasks module in a directory defines, for `inv init` and `inv doctor`.

It runs in its own process because loading that module runs the project's code.
"""

import json
import sys

from invoke.collection import Collection
from invoke.loader import FilesystemLoader

from batten_invoke.tasks import collection
from batten_invoke.tasks.adapter import BattenTask


def main() -> None:
    module, _ = FilesystemLoader(start=sys.argv[1]).load("tasks")
    tasks, variables = Collection.from_module(module), vars(module)
    ours = {name: tasks[name] for name in tasks.task_names if isinstance(tasks[name], BattenTask)}
    roots = [name for name in ("ns", "namespace") if isinstance(variables.get(name), Collection)]
    definitions = {
        "available_tasks": list(collection.tasks),
        "registered_tasks": {task.name: name for name, task in ours.items()},
        "project_tasks": [
            alias
            for name, aliases in tasks.task_names.items()
            if name not in ours
            for alias in (name, *aliases)
        ],
        "variables": list(variables),
        "root_collection": next((name for name in roots if variables[name]), None),
    }
    print("\n" + json.dumps(definitions))  # The module may have printed an unterminated line.


if __name__ == "__main__":
    main()
