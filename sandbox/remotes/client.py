"""What git runs inside the sandbox: a remote helper (gitremote-helpers), and a stand-in for the signer.

It is copied there as one file, and is not trusted.
"""

import io
import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

URL = "http://git.sandbox.invalid"
PORT = int(os.environ.get("SANDBOX_PROXY_PORT", "0"))
TOKEN = f"Sandbox-Token: {os.environ.get('SANDBOX_TOKEN')}"
COMMANDS = io.FileIO(0, closefd=False)  # git's; unbuffered, as other data follows them


def call(path: str, about: str = "{}", body: bytes = b"") -> socket.socket:
    """The connection, after the head of a good answer. Any other answer ends the program."""
    proxy = socket.create_connection(("127.0.0.1", PORT))
    head = [f"POST {URL}/{path} HTTP/1.1", "Host: git", TOKEN, f"Git-Remote: {about}"]
    proxy.sendall("\r\n".join([*head, f"Content-Length: {len(body)}", "", ""]).encode() + body)
    answer = b""
    while not answer.endswith(b"\r\n\r\n") and (byte := proxy.recv(1)):
        answer += byte
    if not answer.startswith(b"HTTP/1.1 200"):
        sys.exit(rest(proxy).decode(errors="replace").strip() or "The sandbox closed the connection.")
    return proxy


def rest(proxy: socket.socket) -> bytes:
    with proxy, proxy.makefile("rb") as file:
        return file.read()


def git(*words: str) -> str | None:
    done = subprocess.run(["git", *words], stdin=subprocess.DEVNULL, capture_output=True, check=False)
    return None if done.returncode else os.fsdecode(done.stdout).strip()


def become(*argv: str) -> NoReturn:
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        sys.exit(f"Cannot run {argv[0]}: {error.strerror}.")


def push_arguments() -> list[str] | None:
    """Those of the `git push` that started this program, where /proc tells."""
    pid = os.getppid()
    try:
        for _ in range(4):
            with open(f"/proc/{pid}/cmdline", "rb") as file:
                words = os.fsdecode(file.read()).split("\0")[:-1]
            if "push" in words and os.path.basename(words[0]) == "git":
                return words[words.index("push") + 1 :]
            with open(f"/proc/{pid}/stat", "rb") as file:
                pid = int(file.read().rpartition(b")")[2].split()[1])
    except OSError:  # then the user is asked twice: to read the remote, and to push
        pass
    return None


def expected_updates(remote: str, words: list[str]) -> list[str]:
    """Git names its updates only once it has read the remote. A forecast lets one question cover both.

    It grants nothing: the updates that git really sends are checked, and asked about if they differ.
    """
    options = {word.partition("=")[0] for word in words if word.startswith("-")}
    if options & {"--all", "--branches", "--mirror", "--tags", "--prune", "-n", "--dry-run", "-o"}:
        return []
    updates = []
    for refspec in [word for word in words if not word.startswith("-")][1:] or ["HEAD"]:
        source, _, target = refspec.removeprefix("+").partition(":")
        if options & {"-d", "--delete"}:
            source, target = "", source
        local = git("rev-parse", "--verify", "--symbolic-full-name", source or target) or ""
        kind = "tags" if local.startswith("refs/tags/") else "heads"
        ref = target if target.startswith("refs/") else f"refs/{kind}/{target}" if target else local
        zero = "0" * len(git("rev-parse", "HEAD") or "")
        old = git("rev-parse", "--verify", f"refs/remotes/{remote}/{ref.removeprefix('refs/heads/')}") or zero
        new = git("rev-parse", "--verify", source) if source else zero
        if not new or old == new or not ref.startswith("refs/"):
            continue
        forced = refspec.startswith("+") or options & {"-f", "--force", "--force-with-lease"}
        if forced or zero in (old, new) or git("merge-base", "--is-ancestor", old, new) is not None:
            updates.append(f"{old} {new} {ref}")
    return updates


def remote(name: str, url: str) -> None:
    words = push_arguments()
    about = json.dumps({"url": url, "expected": expected_updates(name, words) if words is not None else []})
    route = rest(call("route", about)).decode()
    if route == "not relayed":  # a folder, say, beside a push address that is relayed
        scheme, separator, _ = url.partition("://")
        if separator and scheme != "file":
            become("git", f"remote-{scheme}", name, url)
        folder = url.removeprefix("file://").replace("%", "%%").replace(" ", "% ")
        become("git", "remote-ext", name, f"git %s {folder}")
    if not url.startswith("https://"):
        return over_ssh(about)
    os.environ["SANDBOX_TOKEN_HEADER"] = TOKEN  # not on a command line, which other users can read
    relayed = [
        "git",
        "-c",
        f"http.proxy=http://127.0.0.1:{PORT}",
        "-c",
        f"http.extraHeader=Git-Remote: {about}",
    ]
    relayed += ["--config-env=http.extraHeader=SANDBOX_TOKEN_HEADER", "remote-http", URL, URL]
    if route == "relayed":
        become(*relayed)
    return direct_or_relayed(["git", "-c", "core.askPass=", "remote-https", name, url], relayed, route)


def direct_or_relayed(direct: list[str], relayed: list[str], route: str) -> None:
    """Goes directly if that works without the user's login. Git says late which service it wants."""
    helper, said = start(direct), []
    while (line := COMMANDS.readline()).startswith((b"capabilities", b"option ")):
        said.append(line)
        answer = exchange(helper, line)
        while line.startswith(b"capabilities") and not answer.endswith(b"\n\n") and helper.poll() is None:
            answer += exchange(helper, b"")
        os.write(1, answer)
    pushing = line == b"list for-push\n"
    trial, quiet = b"list for-push\n\n" if pushing else b"list\n\n", os.environ | {"GIT_TERMINAL_PROMPT": "0"}
    if (pushing and route != "try both") or subprocess.run(
        direct, input=trial, env=quiet, capture_output=True, check=False
    ).returncode:
        helper.communicate(b"\n")
        helper = start(relayed)
        for option in said[1:]:
            exchange(helper, option)
    assert helper.stdin and helper.stdout
    helper.stdin.write(line)
    relay(helper.stdout.fileno(), helper.stdin.fileno(), helper.stdin.close)
    os._exit(helper.wait())


def start(argv: list[str]) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)


def exchange(helper: "subprocess.Popen[bytes]", line: bytes) -> bytes:
    assert helper.stdin and helper.stdout
    helper.stdin.write(line)
    return helper.stdout.readline()


def over_ssh(about: str) -> None:
    while (line := COMMANDS.readline().decode().strip()) == "capabilities":
        os.write(1, b"connect\n\n")
    if line.startswith("connect "):
        connection = call(f"ssh/{line.removeprefix('connect ')}", about)
        os.write(1, b"\n")
        relay(connection.fileno(), connection.fileno(), lambda: connection.shutdown(socket.SHUT_WR))


def relay(source: int, sink: int, end_input: Callable[[], None]) -> None:
    """Joins git to the other end, until that has said all."""

    def upload() -> None:
        with suppress(OSError):  # the other direction ends too, and git reports it
            copy(0, sink)
            end_input()

    threading.Thread(target=upload, daemon=True).start()
    copy(source, 1)


def copy(source: int, sink: int) -> None:
    while data := os.read(source, 1 << 16):
        while data:
            data = data[os.write(sink, data) :]


def signer(words: list[str]) -> None:
    if words[:2] == ["-Y", "sign"]:
        with open(words[-1], "rb") as file:
            signature = rest(call("sign", body=file.read()))
        with open(f"{words[-1]}.sig", "wb") as output:
            output.write(signature)
    elif "-bsau" in words:
        sys.stdout.buffer.write(rest(call("sign", body=sys.stdin.buffer.read())))
        sys.stderr.write("\n[GNUPG:] SIG_CREATED \n")
    else:  # checking a signature takes no secret
        become("ssh-keygen" if words[:1] == ["-Y"] else "gpg", *words)


if __name__ == "__main__":
    if sys.argv[1:2] == ["remote"]:
        remote(sys.argv[2], sys.argv[-1])
    else:
        signer(sys.argv[1:])
