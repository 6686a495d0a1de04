"""Hooks unittest's loader and runner, which Django uses too. A test is named `FILE > CLASS.METHOD`.

FILE is the file from which discovery loaded the test, so a probe imports only that file.
"""

from __future__ import annotations

import functools
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from unittest.loader import TestLoader
from unittest.runner import TextTestRunner
from unittest.suite import BaseTestSuite

from .channel import SESSION_VARIABLE, Channel, hide_variable

_get_time = time.monotonic  # A test may patch the module.


def install_hook() -> None:
    if channel := Channel.from_environment("unittest"):
        hook = _UnittestHook(channel)
        _wrap_method(TestLoader, "_find_test_path", hook.load_path)
        _wrap_method(TextTestRunner, "run", hook.run_suite)


def _wrap_method(owner: type, name: str, wrapper: Any) -> None:
    """Route the method `name` of `owner` through `wrapper`, except in a nested run."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def call_wrapper(*args: Any, **kwargs: Any) -> Any:
        if SESSION_VARIABLE not in os.environ:
            return original(*args, **kwargs)
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, call_wrapper)


class _UnittestHook:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._selected_tests = channel.selected_tests
        self._loaded_paths: set[str] = set()
        self._directory = os.getcwd()
        self._file_seconds: dict[str, float] = {}

    def load_path(self, original: Any, loader: Any, full_path: str, *args: Any, **kw: Any) -> Any:
        """Discover the tests in `full_path` unless the probe excludes it, and tag them with it."""
        path = self._channel.get_relative_path(full_path)
        if os.path.isfile(full_path) and not self._is_file_selected(path):
            return None, False
        suite, should_recurse = original(loader, full_path, *args, **kw)
        if suite is not None:
            self._loaded_paths.add(path)
            for test in _list_tests(suite):
                getattr(test, "__dict__", {}).setdefault("_batten_path", path)
        return suite, should_recurse

    def run_suite(self, original: Any, runner: Any, test: Any, *args: Any, **kwargs: Any) -> Any:
        if self._selected_tests is not None:
            runner.failfast = False
            self._remove_unselected(test)
        create_result = runner._makeResult
        runner._makeResult = lambda: self._observe_result(create_result())
        try:
            with hide_variable(SESSION_VARIABLE):
                result = original(runner, test, *args, **kwargs)
        finally:
            del runner._makeResult
        try:
            self._record_result(result)
        except Exception:  # A custom result or test class must not change the exit status.
            return result
        if self._selected_tests is not None:
            result.testsRun = result.testsRun or 1  # From Python 3.12, 0 causes exit status 5.
        return result

    def _observe_result(self, result: Any) -> Any:
        """Make `result` record each test's duration and failures as soon as that test ends."""
        stop_test, last_time, counts = result.stopTest, _get_time(), [0, 0]

        def observe_test(test: Any) -> None:
            nonlocal last_time
            stop_test(test)
            with suppress(Exception):
                path, now = self._describe_test(test)[0], _get_time()
                self._file_seconds[path] = self._file_seconds.get(path, 0) + now - last_time
                self._record_failures([*result.failures[counts[0] :], *result.errors[counts[1] :]])
                last_time, counts[:] = now, [len(result.failures), len(result.errors)]

        result.stopTest = observe_test
        return result

    def _record_result(self, result: Any) -> None:
        unexpected = [(test, "Unexpected success") for test in result.unexpectedSuccesses]
        self._record_failures([*result.failures, *result.errors, *unexpected])
        if self._selected_tests and not result.shouldStop:
            for path in self._loaded_paths:
                self._channel.write_record("covered", path)
        self._channel.write_summary({path: s for path, s in self._file_seconds.items() if path})

    def _record_failures(self, failures: list[tuple[Any, str]]) -> None:
        for test, traceback in failures:
            path, name, label = self._describe_test(getattr(test, "test_case", test))
            if path:
                program, options = _get_invocation()
                self._channel.write_record(
                    "failed",
                    _format_test(path, name),
                    traceback,
                    directory=self._channel.get_relative_path(self._directory),
                    program=program,
                    options=options,
                    argument=label,
                )

    def _describe_test(self, test: Any) -> tuple[str, str, str]:
        """Return the path of `test` ("" if unknown), its name in that file, and its dotted name."""
        label, module = test.id(), type(test).__module__
        if module == "unittest.loader":  # Its file failed to import.
            return getattr(test, "_batten_path", ""), "", test._testMethodName
        if fixture := re.fullmatch(r"(?:setUp|tearDown)(Class|Module) \((.+)\)", label):
            label = fixture[2]
            module = label.rpartition(".")[0] if fixture[1] == "Class" else label
        file = getattr(sys.modules.get(module), "__file__", None) or os.sep
        path = getattr(test, "_batten_path", None) or self._channel.get_relative_path(file)
        name = re.sub(rf"^{re.escape(module)}(\.|$)", "", label)
        if module == "doctest":  # Its dotted name is that of the documented object.
            label = os.path.relpath(os.path.join(self._channel.root, path), self._directory)
        return "" if path.startswith(os.pardir) else path, name, label.replace("__main__.", "", 1)

    def _is_file_selected(self, path: str) -> bool:
        if self._selected_tests is None:
            return True
        return any(_contains_test(test.partition(" > ")[0], path) for test in self._selected_tests)

    def _remove_unselected(self, test: Any) -> bool:
        """Filter the suite `test` in place. Return whether its parent should keep it."""
        if isinstance(test, BaseTestSuite):
            children: list[Any] = list(test)
            test._tests = [child for child in children if self._remove_unselected(child)]
            return True
        path, name, _ = self._describe_test(test)
        self._loaded_paths.add(path)
        # A file that fails to import must fail the probe, since its tests may exist.
        return not name or any(
            _contains_test(selected, _format_test(path, name))
            for selected in self._selected_tests or ()
        )


def _list_tests(test: Any) -> Iterator[Any]:
    if isinstance(test, BaseTestSuite):
        for child in test:
            yield from _list_tests(child)
    else:
        yield test


def _format_test(path: str, name: str) -> str:
    return f"{path} > {name}" if name else path


def _contains_test(parent: str, test: str) -> bool:
    """Return whether `parent` names `test`, or its directory, file or class."""
    return test == parent or test.startswith((f"{parent}/", f"{parent} > ", f"{parent}."))


def _get_invocation() -> tuple[list[str], list[str]]:
    """Return the program and options that run a test by its dotted name, or no program."""
    main = sys.modules["__main__"]
    arguments = sys.argv[1:]
    if "django.test.runner" in sys.modules:
        options = re.findall(r"^test\b|--settings[= ]\S+", " ".join(arguments))
        is_script = sys.argv[0].endswith(".py") and not getattr(main, "__spec__", None)
        program = ["python3", sys.argv[0]] if is_script else ["python3", "-m", "django"]
        return program, [option.replace(" ", "=") for option in options]
    if getattr(main, "__package__", None) != "unittest":
        return [], []
    # Discovery from another top-level directory names modules relative to that directory.
    top_level = os.path.relpath(sys.path[0])
    prefix = [] if top_level == os.curdir else ["env", f"PYTHONPATH={top_level}"]
    return [*prefix, "python3", "-m", "unittest"], []
