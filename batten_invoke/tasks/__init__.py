"""The Invoke tasks. They are declared in cli/declarations.py."""

from invoke.collection import Collection

from batten_invoke.cli import declarations
from batten_invoke.tasks.adapter import BattenTask

checks = BattenTask(declarations.checks)
doctor = BattenTask(declarations.doctor)
init = BattenTask(declarations.init)
land = BattenTask(declarations.land)
lock = BattenTask(declarations.lock)
mutants = BattenTask(declarations.mutants)
parity = BattenTask(declarations.parity)
preview = BattenTask(declarations.preview)
queue = BattenTask(declarations.queue)
release = BattenTask(declarations.release)
stats = BattenTask(declarations.stats)
status = BattenTask(declarations.status)
verify = BattenTask(declarations.verify)
# `import *` binds only the prefixed variables, so it cannot rebind a project's `logs` or `prune`.
batten_logs = logs = BattenTask(declarations.logs)
batten_prune = prune = BattenTask(declarations.prune)

__all__ = [
    "batten_logs",
    "batten_prune",
    "checks",
    "doctor",
    "init",
    "land",
    "lock",
    "mutants",
    "parity",
    "preview",
    "queue",
    "release",
    "stats",
    "status",
    "verify",
]

collection = Collection("batten", *(globals()[name] for name in declarations.COMMANDS))
