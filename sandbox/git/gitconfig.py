"""Git's config files, read without running git, and what a command may not add to them."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from policies.tables import git_settings

# Settings that decide where the user's next push goes, or what it overwrites there.
_PUSHING = ("remote.*.url", "remote.*.pushurl", "remote.*.push", "remote.*.mirror")
_PUSH_REMOTES = ("remote.pushdefault", "branch.*.pushremote")
# Settings that take the name of a remote, and treat any other word as an address.
_TRACKING = ("branch.*.remote", "extensions.partialclone")
# How the names of settings that hold a program or a command line end, in git-config(1) and git-lfs-config(5).
PROGRAM_ENDINGS = (
    *("askpass", "browser", "clean", "cmd", "command", "difffilter", "driver", "editor", "external"),
    *("fsmonitor", "gitproxy", "helper", "hook", "httpd", "pager", "path", "process", "program"),
    *("receivepack", "smtpserver", "smudge", "textconv", "tunnel", "uploadpack"),
)
_SPELLINGS = {
    name.lower(): name for name in ("hooksPath", "sshCommand", "askPass", "pushDefault", "pushRemote")
}
_MAX_SHOWN = 120  # characters of one setting
_SCHEMES = ("https", "http", "ssh", "git", "file")
_ESCAPES = {"n": "\n", "t": "\t", "b": "\b", "\\": "\\", '"': '"', "\n": ""}
_SPACE = " \t\r"


class Setting(NamedTuple):
    section: str
    subsection: str | None
    name: str
    value: str | None

    @property
    def key(self) -> str:
        return f"{self.section}.{'' if self.subsection is None else '*.'}{self.name}"


_Name = tuple[str, str | None]  # a setting's key and subsection
_Values = dict[_Name, list[str | None]]


def objections(new: bytes, known: Iterable[bytes], *, users_repository: bool) -> list[str]:
    """Each reason why a command may not land this config. `known` are versions that the user stands behind.

    `core.worktree` is left to the caller, who knows where the file lies.
    """
    versions = set(known)
    if new in versions:
        return []
    settings, whole = parse(new)
    if not whole:
        return ["it is not a well-formed git config"]
    now, before = _values(settings), [_values(parse(version)[0]) for version in versions]
    approved: dict[_Name, list[list[str | None]]] = {}
    for version in before:
        for (key, subsection), values in version.items():
            approved.setdefault((key, subsection), []).append(values)
            if key.startswith("branch.*.") and (key, subsection) not in now:  # the branch may be renamed
                approved.setdefault((key, None), []).append(values)
    remotes = {name for version in before for key, name in version if key.startswith("remote.*.")}
    found = []
    for setting in settings:
        key, subsection, value = setting.key, setting.subsection, setting.value
        lists = approved.get((key, subsection), []) + approved.get((key, None), []) * (subsection is not None)
        # The last value wins, so one that the user had overridden is not theirs to end with.
        last = value == now[key, subsection][-1]
        if any(value == values[-1] if last else value in values for values in lists):
            continue
        if users_repository and key.startswith("remote.*.") and subsection not in remotes:
            found.append(f"{_printable(subsection or '')} is a new remote")
        elif harm := _harm(setting, now, users_repository):
            found.append(f"{_shown(setting)} {harm}")
    # A setting is dropped if each known version has it.
    for key, subsection in before[0] if before else ():
        if (key, subsection) in now or not all((key, subsection) in version for version in before):
            continue
        if key == "core.hookspath":
            found.append("without core.hooksPath, other hooks run")
        elif key == "remote.*.pushurl" and users_repository and ("remote.*.url", subsection) in now:
            found.append(f"without its pushurl, a push to {_printable(subsection or '')} goes elsewhere")
    return list(dict.fromkeys(found))


def _values(settings: list[Setting]) -> _Values:
    values: _Values = {}
    for setting in settings:
        values.setdefault((setting.key, setting.subsection), []).append(setting.value)
    return values


def _harm(setting: Setting, config: _Values, users_repository: bool) -> str | None:
    key, value, runs = setting.key, setting.value or "", "can run a program"
    if key.startswith("remote.*.") and not _is_plain_address(setting.subsection or ""):
        return runs  # with no url, a remote's name is its address
    if key in (*_PUSHING, *_PUSH_REMOTES, *_TRACKING, "submodule.*.url"):
        if not _is_plain_address(value):
            return runs
        tracks = key in _TRACKING and (value == "." or ("remote.*.url", value) in config)
        harmless = tracks or key == "submodule.*.url" or not users_repository
        return None if harmless else "redirects your next push"
    if key == "core.hookspath" and value == os.devnull:
        return "turns your hooks off" if users_repository else None
    if key == "core.worktree" or git_settings.covers(key, value):
        return None
    return runs if names_program(setting) else "is not known to be harmless"


def names_program(setting: Setting) -> bool:
    """Whether git runs the value, or takes hooks or more settings from it."""
    if setting.section == "alias" or setting.key == "submodule.*.update":
        return (setting.value or "").startswith("!")
    return setting.section == "pager" or setting.name.endswith(PROGRAM_ENDINGS)


def _is_plain_address(value: str) -> bool:
    """Any other picks a helper program."""
    scheme, separator, _ = value.partition("://")
    if separator and scheme in _SCHEMES:
        return True
    return not separator and "::" not in value and not value.startswith("-")


def _printable(text: str) -> str:
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:_MAX_SHOWN])
    return shown + "..." * (len(text) > _MAX_SHOWN)


def _shown(setting: Setting) -> str:
    name = _SPELLINGS.get(setting.name, setting.name)
    key = ".".join(part for part in (setting.section, setting.subsection, name) if part is not None)
    return _printable(key) + ("" if setting.value is None else f" = {_printable(setting.value)}")


def parse(data: bytes) -> tuple[list[Setting], bool]:
    """The settings up to the first fault, and whether that was the whole file. Follows git's config.c."""
    text = os.fsdecode(data.removeprefix(b"\xef\xbb\xbf")).replace("\r\n", "\n") + "\n\n"
    settings: list[Setting] = []
    section, subsection, at = "", None, 0
    try:
        while at < len(text):
            if text[at] in _SPACE + "\n":
                at += 1
            elif text[at] in "#;":
                at = text.index("\n", at)
            elif text[at] == "[":
                section, subsection, at = _header(text, at + 1)
            else:
                name, value, at = _assignment(text, at)
                settings.append(Setting(section, subsection, name, value))
    except (ValueError, LookupError):
        return settings, False
    return settings, b"\0" not in data


def render(settings: list[Setting]) -> bytes:
    lines, last = [], ""
    for section, subsection, name, value in settings:
        header = f"[{section}]\n" if subsection is None else f"[{section} {_quote(subsection)}]\n"
        assigned = "" if value is None else " = " + _quote(value).replace("\n", "\\n")
        lines.append(f"{header if header != last else ''}\t{name}{assigned}\n")
        last = header
    return os.fsencode("".join(lines))


def _quote(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _word(text: str, at: int, also: str) -> tuple[str, int]:
    start = at
    while text[at] in also or (text[at].isascii() and text[at].isalnum()):
        at += 1
    if at == start:
        raise ValueError("a name is missing")
    return text[start:at].lower(), at


def _skip_space(text: str, at: int) -> int:
    while text[at] in _SPACE:
        at += 1
    return at


def _header(text: str, at: int) -> tuple[str, str | None, int]:
    word, at = _word(text, at, "-.")
    section, dot, old_style = word.partition(".")
    if text[at] == "]":
        return section, old_style if dot else None, at + 1
    at = _skip_space(text, at)
    if text[at] != '"':
        raise ValueError("a subsection must be quoted")
    letters = [old_style, dot]
    while text[at := at + 1] != '"':
        at += text[at] == "\\"
        if text[at] == "\n":
            raise ValueError("a header must fit on its line")
        letters.append(text[at])
    if text[at + 1] != "]":
        raise ValueError("a header must be closed")
    return section, "".join(letters), at + 2


def _assignment(text: str, at: int) -> tuple[str, str | None, int]:
    name, at = _word(text, at, "-")
    at = _skip_space(text, at)
    if text[at] == "\n":
        return name, None, at
    if text[at] != "=":
        raise ValueError("a name must be followed by =")
    letters: list[str] = []
    quoted, spaces = False, 0
    while (letter := text[at := at + 1]) != "\n" and (quoted or letter not in "#;"):
        if letter in _SPACE and not quoted:
            spaces += bool(letters)
            continue
        letters += " " * spaces
        spaces = 0
        if letter == '"':
            quoted = not quoted
        else:
            letters += _ESCAPES[text[at := at + 1]] if letter == "\\" else letter
    if quoted:
        raise ValueError("a quote must be closed")
    return name, "".join(letters), at
