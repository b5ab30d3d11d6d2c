"""Keeps the trusted side from importing what a command has written.

We import much only when it is needed. A program started from inside its workspace has that folder first on
`sys.path`, so a command could plant a `psutil.py` or a `socket.py` there, and we would run it unconfined.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

from policies.permissions import Permissions

# Our packages and what they depend on. All that one of these imports is guarded too, found or not, and joins
# them. The standard library itself looks for `org`, which only Jython has.
_NAMES = """agent sandbox policies org acp anyio cryptography genai_prices h11 httpcore httpx httpx2
jsonschema jwt landlock markdown_it mcp prompt_toolkit psutil pydantic pyseccomp referencing
rich tomlkit tree_sitter tree_sitter_bash typer yaml"""
GUARDED = set(_NAMES.split())


def _importer() -> str:
    """The top package of the code whose import is under way."""
    frame = sys._getframe(2)
    while frame.f_back and "importlib" in str(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0]


class _Finder:
    def __init__(self) -> None:
        self.policies: dict[tuple[str, ...], Permissions] = {}  # kept: a planted file outlasts its sandbox

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if path is not None:
            return None
        if not (name in sys.stdlib_module_names or name.startswith("_sysconfigdata")):
            if name not in GUARDED and _importer() not in GUARDED:
                return None
            GUARDED.add(name)
        spec = PathFinder.find_spec(name)
        if spec is None or not self._writable(spec):
            return spec
        for entry in sys.path:
            if (spec := PathFinder.find_spec(name, [entry])) and not self._writable(spec):
                return spec
        raise ModuleNotFoundError(f"No module named {name!r} outside the sandbox's reach", name=name)

    def _writable(self, spec: ModuleSpec) -> bool:
        # The folder is resolved and the name is not: a link that a command made counts as the command's.
        found = next(iter(spec.submodule_search_locations or ()), spec.origin or "")
        path = os.path.join(os.path.realpath(os.path.dirname(found)), os.path.basename(found))
        return any(policy.blocks_write(path) is None for policy in list(self.policies.values()))


_finder = _Finder()


def distrust(permissions: Permissions) -> None:
    """From now on, those modules never load from where these permissions can write."""
    if not permissions.confined or not permissions.writable:
        return
    _finder.policies[permissions.writable] = permissions._replace(caches=(), hidden=())
    if _finder not in sys.meta_path and PathFinder in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _finder)
