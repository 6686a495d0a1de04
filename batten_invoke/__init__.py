"""A merge queue with no server, and a cap on concurrent test runs.

PYTEST_DONT_REWRITE: otherwise pytest warns when its caller has already imported this package.
"""

TYPE_CHECKING = False  # Importing it from typing would take longer than the rest of this module.

if TYPE_CHECKING:
    from batten_invoke.slots.context import slot
else:

    def __getattr__(name: str) -> object:
        if name != "slot":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from batten_invoke.slots.context import slot

        return slot


__all__ = ["slot"]
