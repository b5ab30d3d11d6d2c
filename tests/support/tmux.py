"""A real terminal: a tmux server of the test's own, which is waited on by what its screen shows."""

import fcntl
import os
import shlex
import subprocess
import termios
import time

from tests.support.needs import need


class Terminal:
    def __init__(self, argv, cwd, *, columns=80, rows=40, env=None):
        self._tmux = [need("tmux"), "-u", "-f", os.devnull, "-L", f"agent-test-{os.urandom(6).hex()}"]
        script = f'{shlex.join(map(str, argv))}; echo "[exit $?]"; exec sleep 600'
        size = ("-x", str(columns), "-y", str(rows))
        environment = os.environ | {"LC_ALL": "C.UTF-8", "SHELL": "/bin/sh"} | (env or {})
        environment.pop("TMUX", None)
        command = [*self._tmux, "set", "-g", "status", "off", ";", "new-session", "-d", *size, script]
        subprocess.run(command, cwd=cwd, env=environment, check=True)
        self._socket, pid, self._tty = self.tmux(
            "display", "-p", "#{socket_path} #{pane_pid} #{pane_tty}"
        ).split()
        self.shell_pid = int(pid)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def close(self):
        if os.path.exists(self._socket):
            self.tmux("kill-server")
            os.unlink(self._socket)

    def tmux(self, *arguments, **options):
        done = subprocess.run([*self._tmux, *arguments], capture_output=True, encoding="utf-8", **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def text(self, *flags):
        """The scrollback and the screen."""
        return self.tmux("capture-pane", "-p", "-S", "-", *flags).rstrip()

    def until(self, condition, what="the condition"):
        deadline = time.monotonic() + 30
        while not condition(text := self.text()):
            assert time.monotonic() < deadline, f"Waited in vain for {what}:\n{text}"
            time.sleep(0.02)
        return text

    def see(self, wanted, times=1):
        return self.until(lambda text: text.count(wanted) >= times, repr(wanted))

    def idle(self):
        return self.until(lambda text: "Esc " not in text, "the work to end")

    def keys(self, *names):
        self.tmux("send-keys", *names)

    def type(self, text):
        self.tmux("send-keys", "-l", "--", text)
        if "\r" in text:  # were the next line read with this one, the two would count as a paste
            self.until(lambda _: not self._unread(), "the keys to be read")

    def _unread(self):
        fd = os.open(self._tty, os.O_RDONLY | os.O_NOCTTY)
        try:
            is_raw = not termios.tcgetattr(fd)[3] & termios.ICANON
            return is_raw and any(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)))
        finally:
            os.close(fd)

    def send(self, text):
        self.type(f"{text}\r")

    def paste(self, text, *, marked=True):
        self.tmux("load-buffer", "-", ";", "paste-buffer", *["-p"] * marked, input=text)

    def answer(self, key):
        self.see("Press a key")
        self.type(key)
        self.until(lambda text: "Press a key" not in text)
