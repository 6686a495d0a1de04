"""Hooks pytest 7 or later: records the failed tests, and in a probe runs only the selected ones.

A test id is pytest's node id with a path relative to the worktree root. It is therefore the same
in every checkout, whichever directory the gate runs pytest from.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Generator, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

import pytest

from .channel import MAX_EXCERPT_TESTS, SESSION_VARIABLE, Channel, hide_variable

if TYPE_CHECKING:
    from _pytest.nodes import Node

    _Report = pytest.TestReport | pytest.CollectReport

WORKER_INPUT_KEY = "batten_probe"
_RESOLVER_NAME = "batten-test-ids"
_COVERED_IDS: pytest.StashKey[list[str]] = pytest.StashKey()
# The options that decide whether a test can be imported and run at all.
_RERUN_OPTION = re.compile(
    r"(?:^| )(--doctest-\S+|(?:-[cop]|--(?:ds|import-mode|rootdir))[= ]\S+)(?= |$)"
)


class SessionPlugin:
    """Registered by startup.py, for a pytest that does not have our plugin installed."""

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        if hasattr(config, "workerinput"):
            configure_worker(config)
        elif channel := Channel.from_environment("pytest"):
            _configure_controller(config, Path(channel.root), channel.selected_tests, None)


def configure_from_protocol(config: pytest.Config, worktree: Path) -> None:
    """Write failures to BATTEN_FAILURES, and run only the tests in BATTEN_FOCUS."""
    failures_path = _hide_variable(config, "BATTEN_FAILURES")
    selection_path = _hide_variable(config, "BATTEN_FOCUS")
    selected_ids = _read_selected_ids(selection_path) if selection_path else None
    _configure_controller(config, worktree, selected_ids, failures_path)


def configure_worker(config: Any) -> None:
    """Configure an xdist worker as its controller requested, unless that is already done."""
    settings = config.workerinput.get(WORKER_INPUT_KEY)
    if settings and not config.pluginmanager.has_plugin(_RESOLVER_NAME):
        _register_selector(config, Path(settings["root"]), settings["selected_ids"])


def _configure_controller(
    config: pytest.Config, worktree: Path, selected_ids: list[str] | None, failures_path: str | None
) -> None:
    channel = Channel.from_environment("pytest")
    _hide_variable(config, SESSION_VARIABLE)
    resolver = _register_selector(config, worktree, selected_ids)
    failures_path = failures_path and os.path.abspath(failures_path)
    config.pluginmanager.register(_FailureRecorder(resolver, config, failures_path, channel))


def _register_selector(
    config: pytest.Config, worktree: Path, selected_ids: list[str] | None
) -> _IdResolver:
    resolver = _IdResolver(worktree, selected_ids)
    config.pluginmanager.register(resolver, _RESOLVER_NAME)
    if selected_ids is not None:
        config.pluginmanager.register(_ProbeSelector(resolver, selected_ids, config))
    return resolver


class _IdResolver:
    """Adds the test id to each failed report in the process that ran it, xdist workers included."""

    def __init__(self, worktree: Path, selected_ids: list[str] | None) -> None:
        self.worktree = worktree
        self._selected_ids = selected_ids
        self._node_ids: dict[Node, str] = {}

    def get_node_id(self, node: Node) -> str:
        # `node.nodeid` varies with the rootdir and with xdist's groups.
        if node not in self._node_ids:
            chain = node.listchain()
            # In pytest 7, a Package is the File `__init__.py`, and the parent of its modules.
            files = (n for n in chain if isinstance(n, pytest.File))
            file = next((n for n in files if not isinstance(n, pytest.Package)), node)
            names = [child.name for child in chain[chain.index(file) + 1 :]]
            self._node_ids[node] = self.format_id(file.path, names)
        return self._node_ids[node]

    def format_id(self, path: Path, names: Iterable[str] = ()) -> str:
        prefix, text = f"{self.worktree}/", os.path.normpath(path)
        # A path outside the worktree may reach it through a symlink, as /tmp does on macOS.
        if not text.startswith(prefix):
            text = prefix + os.path.relpath(path.resolve(), self.worktree)
        test_id = "::".join([text[len(prefix) :], *names])
        return test_id.replace(prefix, "./").replace("\n", r"\n").replace("\r", r"\r")

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, None]:
        self._annotate_report((yield), item)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        self._annotate_report((yield), collector)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        settings = {"root": str(self.worktree), "selected_ids": self._selected_ids}
        node.workerinput[WORKER_INPUT_KEY] = settings

    def _annotate_report(self, outcome: Any, node: Node) -> None:
        if outcome.excinfo is None and (report := outcome.get_result()).failed:
            report.batten_id = self.get_node_id(node)


class _FailureRecorder:
    """Records each failure immediately, because a gate may be terminated or run pytest again."""

    def __init__(
        self,
        resolver: _IdResolver,
        config: pytest.Config,
        failures_path: str | None,
        channel: Channel | None,
    ) -> None:
        self._resolver = resolver
        self._config = config
        self._failures_path = failures_path
        self._channel = channel
        self._recorded_ids: set[str] = set()
        self._file_seconds: dict[str, float] = {}  # By path relative to pytest's rootdir.
        self._program = ["pytest"]
        if os.path.basename(sys.argv[0]) != "pytest":
            self._program = ["python3", "-m", "pytest"]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        path = report.nodeid.partition("::")[0]
        self._file_seconds[path] = self._file_seconds.get(path, 0) + report.duration
        self.pytest_collectreport(report)

    def pytest_collectreport(self, report: _Report) -> None:
        if not report.failed:
            return
        if not (test_id := getattr(report, "batten_id", None)):
            # xdist synthesizes the report of a crashed worker, with only a nodeid.
            path, *names = report.nodeid.split("::")
            test_id = self._resolver.format_id(self._config.rootpath / path, names)
        if test_id in self._recorded_ids:
            return
        self._recorded_ids.add(test_id)
        if self._failures_path:
            # Without the ids, bisection is slower but reaches the same verdict.
            with suppress(OSError), open(self._failures_path, "ab") as file:
                file.write(test_id.encode(errors="surrogateescape") + b"\n")
        if self._channel:
            self._write_details(self._channel, test_id, report)

    def _write_details(self, channel: Channel, test_id: str, report: _Report) -> None:
        invocation = self._config.invocation_params
        path, separator, name = test_id.partition("::")
        relative_path = os.path.relpath(self._resolver.worktree / path, invocation.dir)
        text = report.longreprtext
        # The failing statement, its explanation, and the locations in the traceback.
        lines = re.findall(r"(?m)^(?:[>E] .*|\S+:\d+:.*)", text)
        channel.write_record(
            "failed",
            test_id,
            "\n".join(lines) or text,
            directory=self._resolver.format_id(invocation.dir),
            program=self._program,
            options=" ".join(_RERUN_OPTION.findall(" ".join(map(str, invocation.args)))).split(),
            argument=relative_path + separator + name,
        )

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._write_covered(getattr(node, "workeroutput", {}).get(WORKER_INPUT_KEY, ()))

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if exitstatus != pytest.ExitCode.INTERRUPTED:
            self._write_covered(self._config.stash.get(_COVERED_IDS, ()))
        if self._channel:
            root, format_id = self._config.rootpath, self._resolver.format_id
            durations = self._file_seconds.items()
            self._channel.write_summary({format_id(root / path): s for path, s in durations})

    def _write_covered(self, test_ids: Iterable[str]) -> None:
        if self._channel:
            for test_id in test_ids:
                self._channel.write_record("covered", test_id)


class _ProbeSelector:
    """Runs those of the selected tests that exist, and imports no other test file."""

    def __init__(
        self, resolver: _IdResolver, selected_ids: list[str], config: pytest.Config
    ) -> None:
        self._resolver = resolver
        self._selected_ids = set(selected_ids)
        paths = {PurePath(test_id.partition("::")[0]) for test_id in selected_ids}
        self._prefixes = tuple(f"{path}/" if path.parts else "" for path in paths)
        # pytest 7 sets up a package only if it collects its `__init__.py`.
        directories = {directory for path in paths for directory in path.parents}
        self._ancestors = {str(d / name) for d in directories for name in ("", "__init__.py")}
        self._failed_node_ids: set[str] = set()
        self._collected_paths: set[str] = set()
        self._existing_ids: set[str] = set()
        self._executed_ids: set[str] = set()

        options, directory = config.option, config.invocation_params.dir
        # A selected test that is not reported counts as passed, so the run must not stop early.
        options.maxfail = 0
        options.continue_on_collection_errors = True
        if not options.pyargs:
            targets = {arg: directory / arg.partition("::")[0] for arg in config.args}
            config.args = [
                arg for arg, path in targets.items() if path.exists() and self._should_collect(path)
            ]
        if getattr(options, "numprocesses", 0) and all("::" in name for name in selected_ids):
            options.tx = options.tx[: max(1, len(selected_ids))]

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        return None if self._should_collect(collection_path) else True

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.File):
            self._collected_paths.add(self._resolver.format_id(collector.path))

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._existing_ids |= self._find_selecting_ids(item)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, None]:
        yield
        self._executed_ids |= self._find_selecting_ids(item)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        is_selected = {item: bool(self._find_selecting_ids(item)) for item in items}
        config.hook.pytest_deselected(items=[item for item in items if not is_selected[item]])
        items[:] = [item for item in items if is_selected[item]]

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, None]:
        """Use Python's traceback format for a failure that no excerpt will show.

        pytest's own format parses every source file in the traceback, again for each failure.
        """
        options, failed_ids = item.config.option, self._failed_node_ids
        style = getattr(options, "tbstyle", "auto")
        if item.nodeid in failed_ids or len(failed_ids) >= MAX_EXCERPT_TESTS:
            options.tbstyle = "native"
        yield
        options.tbstyle = style

    def pytest_runtest_logreport(self, report: _Report) -> None:
        if report.failed:
            self._failed_node_ids.add(report.nodeid)

    pytest_collectreport = pytest_runtest_logreport

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, None]:
        """Store the selected ids that ran, or that their file was seen not to contain."""
        yield
        absent_ids = {
            test_id
            for test_id in self._selected_ids - self._existing_ids
            if test_id.partition("::")[0] in self._collected_paths
        }
        covered_ids = sorted(self._executed_ids | absent_ids)
        session.config.stash[_COVERED_IDS] = covered_ids
        getattr(session.config, "workeroutput", {})[WORKER_INPUT_KEY] = covered_ids

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Exit with 0 if no test failed, even if none exists or a coverage threshold is missed."""
        overridable = (pytest.ExitCode.NO_TESTS_COLLECTED, pytest.ExitCode.TESTS_FAILED)
        if session.exitstatus in overridable and not self._failed_node_ids:
            session.exitstatus = pytest.ExitCode.OK

    def _should_collect(self, path: Path) -> bool:
        relative_path = self._resolver.format_id(path)
        return relative_path in self._ancestors or f"{relative_path}/".startswith(self._prefixes)

    def _find_selecting_ids(self, item: pytest.Item) -> set[str]:
        # The id of a directory, file or class that failed to collect selects all of its tests.
        return self._selected_ids.intersection(map(self._resolver.get_node_id, item.listchain()))


def _hide_variable(config: pytest.Config, name: str) -> str | None:
    stack = ExitStack()
    config.add_cleanup(stack.close)
    return stack.enter_context(hide_variable(name))


def _read_selected_ids(path: str) -> list[str]:
    try:
        text = Path(path).read_text("utf-8", errors="surrogateescape")
    except OSError as error:
        raise pytest.UsageError(
            f"Cannot read BATTEN_FOCUS ({path}): {error.strerror}. Unset it to run every test."
        ) from None
    return [line for line in text.split("\n") if line]
