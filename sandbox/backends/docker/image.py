"""The image that commands run in: the user's choice, or ours, built on first use."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from typing import NamedTuple

from sandbox.backends.docker.engine import Client
from sandbox.values import SandboxError

_HERE = os.path.dirname(os.path.realpath(__file__))


class Image(NamedTuple):
    name: str
    id: str  # what runs, so that every container of a sandbox has the same image
    environment: dict[str, str]


def dockerfile() -> bytes:
    """A wheel has it beside this module, and a checkout in `containers/`."""
    folder = _HERE if os.path.exists(f"{_HERE}/Dockerfile") else f"{_HERE}/../../../containers"
    with open(f"{folder}/Dockerfile", "rb") as file:
        return file.read()


def obtain(client: Client, name: str | None, progress: Callable[[str], None]) -> Image:
    if name and (name.startswith("-") or not name.isprintable() or " " in name):
        raise SandboxError(f"{name!r} is not the name of an image. Correct `container_image`")
    base = os.environ.get("AGENT_CONTAINER_BASE", "")
    # Named after its recipe, so that a new version of either is built, and an old one never reused.
    wanted = name or "agent-sandbox:" + hashlib.sha256(dockerfile() + os.fsencode(base)).hexdigest()[:12]
    try:
        return _inspect(client, wanted)
    except SandboxError:
        progress(f"{'Pulling' if name else 'Building'} the image {wanted}. This happens once.")
    try:
        if name:
            client.follow("pull", name, progress=progress)
        else:
            _build(client, wanted, base, progress)
    except SandboxError as error:
        raise SandboxError(
            f"cannot get the image {wanted}: {error}. Set `container_image` to one that is here"
        ) from None
    return _inspect(client, wanted)


def _build(client: Client, tag: str, base: str, progress: Callable[[str], None]) -> None:
    with tempfile.TemporaryDirectory() as context:  # holds nothing of the workspace
        with open(f"{context}/Dockerfile", "wb") as file:
            file.write(dockerfile())
        arguments = [f"--build-arg=BASE={base}"] if base else []
        client.follow("build", "--force-rm", f"--tag={tag}", *arguments, context, progress=progress)


def _inspect(client: Client, name: str) -> Image:
    found = client.ask_json("image", "inspect", name)[0]
    variables = (entry.partition("=") for entry in (found.get("Config") or {}).get("Env") or ())
    return Image(name, found["Id"], {key: value for key, _, value in variables})
