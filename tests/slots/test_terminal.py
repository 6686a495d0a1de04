"""The wrapper under an interactive shell, on a real pseudo-terminal."""

import psutil
import pytest

from tests.sandbox import wait_until
from tests.slots.test_wrapper import SIGNAL_PRINTER
from tests.terminal import open_shell

pytestmark = pytest.mark.slow


@pytest.fixture
def terminal(repo):
    with open_shell(repo.path) as terminal:
        yield terminal


def test_pytest_has_its_colours_and_pdb_reads_the_keyboard_and_survives_ctrl_c(repo, terminal):
    repo.write_files({"test_a.py": "def test_a():\n    answer = 6 * 7\n    breakpoint()\n"})
    terminal.send_keys("inv queue pytest -q\n").wait_for_text("(Pdb) ")
    # Python misses a signal that arrives between its prompt and its read.
    wait_until(
        lambda: all(p.status() == psutil.STATUS_SLEEPING for p in repo.sandbox.list_processes())
    )
    terminal.send_keys("\x03").wait_for_text("KeyboardInterrupt")
    terminal.send_keys("p answer + 1000\n").wait_for_text("1042")
    assert "\x1b[32m" in terminal.send_keys("c\n").wait_for_text("1 passed")
    terminal.wait_for_text("ready> ")
    terminal.send_keys("echo status=$?\n").wait_for_text("status=0")


def test_ctrl_c_reaches_the_command_once(repo, terminal):
    repo.write_files(
        {"print_signals.py": SIGNAL_PRINTER.replace("os.getpid(),", "'pids', os.getppid(), '.',")}
    )
    terminal.send_keys("inv queue python print_signals.py\n").wait_for_text("pids ")
    wrapper = psutil.Process(int(terminal.wait_for_text(" .")))
    terminal.send_keys("\x03").wait_for_text("SIGINT")
    wrapper.terminate()
    assert "SIGINT" not in terminal.wait_for_text("SIGTERM")


def test_ctrl_c_stops_a_shell_loop(runs, terminal):
    command = runs.create_blocking_script("run")
    terminal.send_keys(f"for n in 1 2; do inv queue {command}; done\n")
    runs.wait_for_start("run")
    assert "Traceback" not in terminal.send_keys("\x03").wait_for_text("ready> ")
    terminal.send_keys("echo status=$?\n").wait_for_text("status=130")
    assert runs.started == ["run"]


def test_ctrl_z_suspends_the_command_and_fg_resumes_it(runs, terminal):
    terminal.send_keys(f"inv queue {runs.create_blocking_script('run')}\n")
    command = psutil.Process(runs.wait_for_start("run"))
    terminal.send_keys("\x1a").wait_for_text("Stopped")
    wait_until(lambda: command.status() == psutil.STATUS_STOPPED)
    terminal.send_keys("fg; echo status=$?\n")
    runs.unblock_command("run")
    terminal.wait_for_text("status=0")
