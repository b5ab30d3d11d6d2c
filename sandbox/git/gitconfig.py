"""Git's config files, read without running git, and the table of settings that run nothing."""

import os
from typing import NamedTuple

# Settings that only describe a repository. `*` stands for any subsection. All else is taken to run something.
_INERT = {
    "core": "repositoryformatversion filemode bare logallrefupdates ignorecase precomposeunicode symlinks "
    "autocrlf eol safecrlf quotepath sparsecheckout sparsecheckoutcone untrackedcache compression abbrev "
    "longpaths whitespace commentchar trustctime preloadindex sharedrepository",
    "extensions": "objectformat refstorage worktreeconfig partialclone preciousobjects relativeworktrees",
    "user": "name email useconfigonly",
    "author": "name email",
    "committer": "name email",
    "init": "defaultbranch",
    "remote": "pushdefault",
    "remote.*": "fetch push mirror tagopt prune promisor partialclonefilter gh-resolved",
    "branch": "autosetupmerge autosetuprebase sort",
    "branch.*": "merge rebase description vscode-merge-base",
    "submodule": "active",
    "submodule.*": "active branch ignore shallow",
    "commit": "gpgsign verbose cleanup",
    "tag": "gpgsign sort",
    "pull": "rebase ff",
    "push": "default autosetupremote followtags",
    "fetch": "prune",
    "merge": "ff conflictstyle renames",
    "rebase": "autostash autosquash",
    "diff": "renames algorithm",
    "rerere": "enabled",
    "receive": "denycurrentbranch denynonfastforwards denydeletes",
    "uploadpack": "allowfilter allowanysha1inwant",
    "gc": "auto autodetach",
    "maintenance": "auto",
    "index": "sparse version",
    "status": "showuntrackedfiles",
    "color": "ui",
    "advice": "detachedhead",
    "lfs": "repositoryformatversion",
}
# Settings that can name a program, with the values that do not.
_INERT_VALUES = {
    "core.hookspath": ("/dev/null",),
    "core.fsmonitor": ("false", ""),
    "submodule.*.update": ("checkout", "rebase", "merge", "none"),
}
# Settings that name a repository: inert unless the address picks a helper program.
_ADDRESSES = ("remote.*.url", "remote.*.pushurl", "submodule.*.url", "branch.*.remote", "branch.*.pushremote")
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


def is_inert(setting: Setting) -> bool:
    value = setting.value or ""
    if setting.key in _ADDRESSES:
        scheme, separator, _ = value.partition("://")
        return "::" not in value and not value.startswith("-") and (not separator or scheme in _SCHEMES)
    if setting.key in _INERT_VALUES:
        return value in _INERT_VALUES[setting.key]
    return setting.name in _INERT.get(setting.key.rpartition(".")[0], "").split()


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
