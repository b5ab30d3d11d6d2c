"""Reads an image through the sandbox, as a part of a message."""

import os
from binascii import b2a_base64
from collections.abc import Sequence

from agent.items import Json
from policies import Grant
from policies.paths import resolve
from policies.permissions import HIDDEN
from sandbox import Sandbox

MAX_IMAGE_BYTES = 7 << 20  # in base64, under the API's 10 MiB for a tool's output
_SIGNATURES = (
    (0, b"\x89PNG", "png"),
    (0, b"\xff\xd8\xff", "jpeg"),
    (0, b"GIF8", "gif"),
    (8, b"WEBP", "webp"),
)


class ImageError(Exception):
    pass


def attachment(box: Sandbox, name: str, cwd: str) -> Json:
    """An image that the user named. That opens its file, unless it is hidden or a link led to it."""
    path = resolve(name, cwd)
    rule, linked = box.permissions.blocks_read(path), path != os.path.abspath(os.path.join(cwd, name))
    return image_part(box, path, () if rule == HIDDEN or (rule and linked) else [Grant("read", path)])


def image_part(box: Sandbox, path: str, grants: Sequence[Grant] = ()) -> Json:
    try:
        data = box.read_file(path, limit=MAX_IMAGE_BYTES + 1, truncate=True, grants=grants)
    except OSError as error:
        rule = os.path.exists(path) and box.permissions.blocks_read(path)
        why = f"Permission denied ({rule})" if rule else error.strerror
        raise ImageError(f"Cannot read the image {path}: {why}.") from None
    if len(data) > MAX_IMAGE_BYTES:
        raise ImageError(f"{path} is over {MAX_IMAGE_BYTES >> 20} MiB. Scale it down.")
    for offset, signature, kind in _SIGNATURES:
        if data.startswith(signature, offset):
            url = f"data:image/{kind};base64,{b2a_base64(data, newline=False).decode()}"
            return {"type": "input_image", "image_url": url, "detail": "auto"}
    raise ImageError(f"{path} is not a PNG, JPEG, GIF or WebP image. Convert it to one.")
