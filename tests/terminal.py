"""An interactive shell on a real pseudo-terminal."""

import os
import select
import subprocess
import sys
import termios
from contextlib import contextmanager

LOGIN = "import os; os.login_tty(0); os.execvp('bash', ['bash', '--norc', '--noediting', '-i'])"


class Terminal:
    def __init__(self, master):
        self.master = master
        self.screen = ""

    def send_keys(self, keys):
        os.write(self.master, keys.encode())
        return self

    def wait_for_text(self, text):
        """Wait for `text`, and return the output between the previous match and it."""
        while text not in self.screen:
            assert select.select([self.master], [], [], 60)[0], f"no {text!r} in {self.screen!r}"
            self.screen += os.read(self.master, 4096).decode(errors="replace")
        before, _, self.screen = self.screen.partition(text)
        return before


@contextmanager
def open_shell(directory, **env):
    master, slave = os.openpty()
    termios.tcsetwinsize(slave, (24, 80))
    env = {**os.environ, "PS1": "ready> ", "TERM": "xterm", **env}
    with subprocess.Popen([sys.executable, "-c", LOGIN], stdin=slave, cwd=directory, env=env) as sh:
        try:
            terminal = Terminal(master)
            terminal.wait_for_text("ready> ")
            yield terminal
        finally:
            os.close(master)
            sh.kill()
    os.close(slave)
