"""The flags that several commands share. Each sets the config.toml key that it is listed under."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import typer

from agent import config
from agent.cli.confine import working_directory
from agent.config import Settings
from agent.config.files import project_root
from policies import ApprovalPolicy, Mode, PolicyError
from policies.paths import beneath, resolve, resolve_opened

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class Flag(NamedTuple):
    names: str
    type: Any
    value: str | None  # what to call its value; None for a switch, or to list the choices
    help: str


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
    "allow_read": Flag("--allow-read", _Words, "PATH", "Reveal a hidden path."),
    "read": Flag(
        "--read", Literal["all", "minimal"], None, "minimal: only the system, toolchains and workspace."
    ),
    "pass_env": Flag("--pass-env", _Words, "NAME", "Keep a variable that looks secret."),
    "allow_hosts": Flag("--allow-host", _Words, "HOST[:PORT]", "Allow a host, or *.example.com."),
    "allow_ports": Flag("--allow-port", _Numbers, "N", "Allow a service on this machine's loopback."),
    "publish": Flag("--publish", _Numbers, "N", "Show a sandboxed server on this machine's loopback."),
    "allow_network": Flag("--allow-network", bool, None, "Allow every public host."),
    "max_memory": Flag("--max-memory", str, "SIZE", "For all commands together, such as 4G."),
    "max_processes": Flag("--max-processes", int, "N", "For all commands together."),
    "backend": Flag("--backend", str, "NAME", "auto, linux, landlock, seatbelt or docker."),
    "container_image": Flag("--container-image", str, "IMAGE", "For the docker backend."),
    "without": Flag("--without", _Words, "NAME", "Waive a protection that this machine lacks."),
}
MODEL = SANDBOX | {
    "model": Flag("-m --model", str, "NAME", "The model."),
    "oss": Flag("--oss", bool, None, "Use Ollama or LM Studio on this machine."),
    "base_url": Flag("--base-url", str, "URL", "Any Responses API endpoint."),
}
PROMPTED = MODEL | {"images": Flag("-i --image", _Words, "FILE", "Attach an image to the first message.")}

_PATH_LISTS = ("add_dirs", "hide", "allow_read", "images")


class Shared(NamedTuple):
    flags: dict[str, Any]
    cwd: str | None
    profile: str | None
    images: list[str]

    def workspace(self) -> str:
        path = os.path.realpath(self.cwd or working_directory())
        if not os.path.isdir(path):
            raise PolicyError(f"-C {self.cwd}: there is no such folder.")
        return path

    def load(self, command: Literal["interactive", "exec", "sandbox"] = "interactive") -> Settings:
        return config.load(self.flags, cwd=self.workspace(), profile=self.profile, command=command)


def shared(table: dict[str, Flag]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Gives a command the table's flags, gathered into its first parameter."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def gathered(**values: Any) -> Any:
            given = {
                key: value for key in table if (value := values.pop(key)) is not None and value is not False
            }
            for key in given.keys() & _PATH_LISTS:  # as the user's shell would read them, whatever -C says
                given[key] = [_resolve(key, path, given.get("cwd")) for path in given[key]]
            rest = given.pop("cwd", None), given.pop("profile", None), given.pop("images", [])
            return command(Shared(given, *rest), **values)

        parameters = [*inspect.signature(command).parameters.values(), *map(_parameter, table.items())][1:]
        gathered.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return gathered

    return decorate


def _resolve(key: str, path: str, cwd: str | None) -> str:
    real, named = resolve(path, "."), os.path.abspath(os.path.expanduser(path))
    if key == "hide" or real == named:
        return real
    project = project_root(os.path.realpath(cwd or working_directory()))
    if key == "images":
        return named if beneath(named, project) else real  # `attachment` judges the link
    return resolve_opened(named, project)  # a repository's link does not choose what is opened


def _parameter(entry: tuple[str, Flag]) -> inspect.Parameter:
    key, flag = entry
    option = typer.Option(None, *flag.names.split(), metavar=flag.value, help=flag.help, show_default=False)
    return inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=flag.type)
