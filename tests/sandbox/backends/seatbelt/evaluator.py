"""Reads a profile and decides as Seatbelt is reported to. It stands in for a Mac, and is no proof of one."""

import re

from policies.paths import beneath

TOKEN = re.compile(r'\s+|;[^\n]*|([()]|"[^"\\]*"|[\w*.-]+)')
OPERATIONS = {
    *("default", "file-read*", "file-read-metadata", "file-write*", "file-write-data", "file-write-unlink"),
    *(
        "file-write-create",
        "file-link",
        "file-clone",
        "file-ioctl",
        "network-bind",
        "network-inbound",
        "network-outbound",
    ),
    *("process-exec", "process-fork", "process-info*", "signal", "sysctl-read", "sysctl-write", "nvram*"),
    *(
        "mach-lookup",
        "iokit-open",
        "ipc-posix-sem",
        "ipc-posix-shm",
        "pseudo-tty",
        "system-socket",
        "system-fcntl",
        "system-mac-syscall",
        "file-map-executable",
    ),
}


def parse(text):
    stack, position = [[]], 0
    while position < len(text):
        match = TOKEN.match(text, position)
        assert match, f"not a token: {text[position : position + 40]!r}"
        position, token = match.end(), match[1]
        if token == "(":
            stack.append([])
        elif token == ")":
            finished = stack.pop()
            stack[-1].append(finished)
        elif token:
            assert len(token.encode()) < 1024, "too long for the profile's reader"
            stack[-1].append(token)
    (forms,) = stack
    return forms


class Seatbelt:
    def __init__(self, profile):
        self.parameters = profile.parameters
        version, *forms = parse(profile.text)
        assert version == ["version", "1"]
        self.rules = []
        for verdict, *rest in forms:
            operations = [word for word in rest if isinstance(word, str)]
            assert verdict in ("allow", "deny") and operations and set(operations) <= OPERATIONS
            self.rules.append((verdict == "allow", operations, [f for f in rest if isinstance(f, list)]))

    def allows(self, operation, target, /, **facts):
        """Sources differ on whether an operation's rules beat its family's. Ours must not depend on it."""
        own, either = [], []
        for allowed, operations, filters in self.rules:
            family = any(name.endswith("*") and operation.startswith(name[:-1]) for name in operations)
            if not (family or operation in operations):
                continue
            if not filters or any(self.matches(form, target, facts) for form in filters):
                either.append(allowed)
                own += [allowed] * (not family)
        assert not own or own[-1] == either[-1], f"{operation} on {target!r} depends on precedence"
        return bool(either) and either[-1]

    def matches(self, form, target, facts):
        kind, *arguments = form
        nested = (self.matches(inner, target, facts) for inner in arguments)
        if kind.startswith("require-"):
            return {"require-all": all, "require-any": any, "require-not": lambda m: not next(m)}[kind](
                nested
            )
        if kind in ("local", "remote"):
            return facts.get("side") == kind and self.address(*arguments, target, facts)
        if kind in ("vnode-type", "extension", "target"):
            return facts.get(kind.replace("-", "_")) == arguments[0].strip('"')
        (value,) = map(self.value, arguments)
        if kind == "regex":
            assert "(?" not in value.replace("\\(", "")
            return bool(re.search(re.sub(r"(?<!\\)\$", r"\\Z", value), target))
        if kind == "subpath":
            return beneath(target, value)
        if kind == "xpc-service-name-prefix":
            return facts.get("xpc", False) and target.startswith(value)
        if kind.endswith("-prefix"):
            return target.startswith(value)
        assert kind in ("literal", "sysctl-name", "global-name")
        return target == value

    def address(self, protocol, where, target, facts):
        if protocol == "unix-socket":
            return target.startswith("/") and self.matches(where, target, facts)
        host, port = self.value(where).split(":")
        assert host == "localhost" and protocol in ("ip", "tcp")
        return target.startswith("localhost:") and port in ("*", target.split(":")[1])

    def value(self, form):
        if isinstance(form, str):
            assert form.startswith('"')
            return form[1:-1]
        function = {
            "param": self.parameters.__getitem__,
            "regex-quote": re.escape,
            "string-append": lambda *parts: "".join(parts),
        }[form[0]]
        return function(*map(self.value, form[1:]))
