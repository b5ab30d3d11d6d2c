"""The flags, as tables, and the value that a command gets from them."""

import os
from typing import Any, Literal, NamedTuple

from agent import config
from agent.config.files import project_root
from policies import ApprovalPolicy, Mode, PolicyError
from policies.paths import beneath, resolve, resolve_opened

MAX_SECONDS = 10**7


class Flag(NamedTuple):
    names: str  # empty for the words that are no flag
    type: Any
    value: str | None  # what to call its value; None for a switch, or to list the choices
    help: str


# Each of these sets the config.toml key that it is listed under.
_Words, _Numbers = list[str], list[int]
PLACE = {
    "cwd": Flag("-C --cd", str, "DIR", "The workspace. Default: the current folder."),
    "profile": Flag("-p --profile", str, "NAME", "A profile from config.toml."),
}
SANDBOX = PLACE | {
    "sandbox_mode": Flag("-s --sandbox", Mode, None, "What commands may touch."),
    "approval_policy": Flag("-a --ask-for-approval", ApprovalPolicy, None, "When you are asked."),
    "add_dirs": Flag("--add-dir", _Words, "PATH", "Make this writable too."),
    "hide": Flag("--hide", _Words, "PATH", "Hide this too."),
    "allow_read": Flag("--allow-read", _Words, "PATH", "Open a closed or hidden path for reading."),
    "read": Flag(
        "--read",
        Literal["minimal", "all"],
        None,
        "minimal (the default): the system, toolchains and workspace.",
    ),
    "pass_env": Flag("--pass-env", _Words, "NAME", "Keep a variable that looks secret."),
    "allow_hosts": Flag("--allow-host", _Words, "HOST[:PORT]", "Allow a host, or *.example.com."),
    "allow_ports": Flag("--allow-port", _Numbers, "N", "Allow a service on this machine's loopback."),
    "publish": Flag("--publish", _Numbers, "N", "Show a sandboxed server on this machine's loopback."),
    "forward": Flag("--forward", _Words, "PORT=HOST:PORT", "Put a service on the sandbox's loopback."),
    "allow_sockets": Flag("--allow-socket", _Words, "PATH", "Allow one of this machine's unix sockets."),
    "share": Flag("--share", _Words, "gpu|udp", "Let commands use the GPU, or the loopback's UDP."),
    "allow_network": Flag("--allow-network", bool, None, "Allow every public host."),
    "allow_presets": Flag(
        "--allow-preset", _Words, "NAME", "Allow reading a registry or forge, such as npm."
    ),
    "allow_remotes": Flag("--allow-remote", _Words, "NAME", "Let git fetch that remote with your login."),
    "allow_push": Flag("--allow-push", _Words, "NAME[:BRANCH]", "And push to it, but never force or delete."),
    "allow_signing": Flag("--allow-signing", bool, None, "Let git sign commits and tags with your key."),
    "credentials": Flag("--credential", _Words, "NAME=HOST", "Let commands use a secret there, unseen."),
    "max_memory": Flag("--max-memory", str, "SIZE", "For all commands together, such as 4G."),
    "max_processes": Flag("--max-processes", int, "N", "For all commands together."),
    "backend": Flag("--backend", str, "NAME", "auto, linux, landlock, seatbelt or docker."),
    "container_image": Flag("--container-image", str, "IMAGE", "For the docker backend."),
    "without": Flag("--without", _Words, "NAME", "Waive a protection that this machine lacks."),
}
MODEL = SANDBOX | {
    "model": Flag("-m --model", str, "NAME", "The model."),
    "plan": Flag("--plan", bool, None, "Stay read-only until you accept a plan."),
    "oss": Flag("--oss", bool, None, "Use Ollama or LM Studio on this machine."),
    "base_url": Flag("--base-url", str, "URL", "Any model endpoint."),
}
PROMPTED = MODEL | {"images": Flag("-i --image", _Words, "FILE", "Attach an image to the first message.")}

# These belong to one command.
_TIMEOUT = Flag("--timeout", float, "SECONDS", "Stop after this long.")
NEW_THREAD = PROMPTED | {"worktree": Flag("--worktree", bool, None, "Work in a copy. See `agent apply`.")}
EXEC = NEW_THREAD | {
    "prompt": Flag("", str, "[PROMPT|-]", "The task; - reads it from stdin."),
    "resume": Flag("--resume", str, "ID|last", "Go on with a thread."),
    "json": Flag("--json", bool, None, "Print events as JSON lines."),
    "output_file": Flag("-o --output-last-message", str, "FILE", "Write the answer here too."),
    "patch_out": Flag("--patch-out", str, "FILE", "Write all that the run changed as one patch."),
    "output_schema": Flag("--output-schema", str, "FILE", "A JSON Schema for the answer."),
    "max_steps": Flag("--max-steps", int, "N", "Stop after N requests."),
    "max_tokens": Flag("--max-tokens", int, "N", "Stop after N tokens, in and out."),
    "max_cost": Flag("--max-cost", float, "DOLLARS", "Stop once this much is spent."),
    "timeout": _TIMEOUT,
    "fail_on_denial": Flag("--fail-on-denial", bool, None, "Exit 6 if anything was denied."),
    "ephemeral": Flag("--ephemeral", bool, None, "Store no thread or log, and nothing for undo."),
}
_NOT_FOR_REVIEW = ("sandbox_mode", "approval_policy", "add_dirs", "resume", "plan", "worktree", "patch_out")
REVIEW = {key: flag for key, flag in EXEC.items() if key not in _NOT_FOR_REVIEW} | {
    "prompt": Flag("", str, "[FOCUS]", "What to look at most."),
    "base": Flag(
        "--base", str, "REF", "Review all since this branch left REF. Default: what is uncommitted."
    ),
}
CONFINE = SANDBOX | {
    "command": Flag("", _Words, "-- COMMAND...", "One word is a script."),
    "timeout": _TIMEOUT,
    "ephemeral": Flag("--ephemeral", bool, None, "Keep no record, and nothing for undo."),
    "clear_caches": Flag("--clear-caches", bool, None, "Empty this project's private home and caches."),
}
RESUME = PROMPTED | {
    "thread": Flag("", str, "[ID]", "A thread's id, or the start of it."),
    "last": Flag("--last", bool, None, "This workspace's newest thread."),
}
FORK = NEW_THREAD | {
    "thread": Flag("", str, "[ID]", "Default: this workspace's newest thread."),
    "before": Flag("--before", int, "N", "Leave out your Nth message, and all after it."),
}

_PATH_LISTS = ("add_dirs", "hide", "allow_read", "allow_sockets", "images")
_MOST = {"timeout": MAX_SECONDS, "max_steps": 10**9, "max_tokens": 10**12, "max_cost": 10**6}


class Shared(NamedTuple):
    flags: dict[str, Any]  # a layer of configuration
    own: dict[str, Any]  # the command's
    cwd: str | None
    profile: str | None
    images: list[str]

    def workspace(self) -> str:
        path = os.path.realpath(self.cwd or _working_directory())
        if not os.path.isdir(path):
            raise PolicyError(f"-C {self.cwd}: there is no such folder.")
        return path

    def load(self, command: Literal["interactive", "exec", "sandbox"] = "interactive") -> config.Settings:
        return config.load(self.flags, cwd=self.workspace(), profile=self.profile, command=command)


def gather(values: dict[str, Any]) -> Shared:
    given = {key: value for key, value in values.items() if value is not None and value is not False}
    for key in given.keys() & _MOST:
        if not 0 < given[key] <= _MOST[key]:
            raise PolicyError(
                f"{EXEC[key].names} must be over 0 and at most {_MOST[key]:,}, not {given[key]}."
            )
    for key in given.keys() & _PATH_LISTS:  # as the user's shell would read them, whatever -C says
        given[key] = [_resolve(key, path, given.get("cwd")) for path in given[key]]
    own = {key: given.pop(key) for key in given.keys() - PROMPTED.keys()}
    return Shared(given, own, given.pop("cwd", None), given.pop("profile", None), given.pop("images", []))


def _resolve(key: str, path: str, cwd: str | None) -> str:
    real, named = resolve(path, "."), os.path.abspath(os.path.expanduser(path))
    if key == "hide" or real == named:
        return real
    project = project_root(os.path.realpath(cwd or _working_directory()))
    if key == "images":
        return named if beneath(named, project) else real  # `attachment` judges the link
    return resolve_opened(named, project)  # a repository's link does not choose what is opened


def _working_directory() -> str:
    try:
        return os.getcwd()
    except OSError:
        raise PolicyError("The current folder was deleted. Change to another, or pass -C.") from None
