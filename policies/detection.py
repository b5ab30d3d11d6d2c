"""Whether a setting is a secret, judged by its name and its value together. Pure."""

from typing import Literal

MASK = "masked-by-sandbox"  # what commands see in a secret's place

_PASSWORDS = ("password", "passwd", "passphrase", "passcode", "passwords", "mnemonic")
_PASSWORD_WORDS = frozenset({"pass", "pw", "pwd", "psw", "pswd", "pin", "psk"})
_SECRET_CODES = frozenset({"access", "recovery", "backup", "unlock", "invite", "activation"})
_TOKENS = (
    *("token", "secret", "secrets", "credential", "credentials", "authident", "authtoken"),
    *("apikey", "apikeys", "accesskey", "secretkey", "privatekey", "accountkey", "licensekey", "masterkey"),
)
_TOKEN_WORDS = frozenset({"key", "pat", "creds", "authorization", "salt", "pepper"})
_ORDINARY_WORDS = frozenset({"bypass", "compass", "multipass", "overpass", "askpass", "subpass"})
# Often part of a secret's name, and as often of a harmless one.
_HINTS = frozenset(
    {"key", "keys", "tokens", "auth", "jwt", "cookie", "session", "webhook", "license", "sig", "signature"}
    | {"private", "hmac", "encryption", "bearer", "seed", "dsn", "sk"}
)
# After a secret's word, these say where it is or how it is used.
_ABOUT = frozenset(
    """file filename path dir directory folder location helper provider type mode backend enabled enable
    disabled required name names id ids arn url uri endpoint host domain port header prefix algorithm alg
    algo method ttl expiry expiration expire expires lifetime life timeout duration age length size limit
    count min max rounds interval version issuer audience scope scopes store storage format policy strategy
    driver command cmd address symbol reset region user username email alias""".split()
)
# Before `key` or `token`, these say that it is for all to see, or is no credential.
_OPEN = frozenset(
    """public pub publishable site cache sort primary partition foreign routing idempotency max min gpg
    pgp""".split()
)
# Their values are random, and name something.
_IDENTIFIERS = frozenset(
    """id ids uuid guid sha sha1 sha256 commit hash checksum digest revision rev ref version public
    publishable address fingerprint arn bucket name host hostname tenant project nonce""".split()
)
_SWITCHES = frozenset({"", "true", "false", "yes", "no", "on", "off", "0", "1", "null", "none", "undefined"})

# What issuers put at the start of their tokens, so that they can be recognised.
TOKEN_PREFIXES = (
    *("ghp_", "gho_", "ghs_", "ghu_", "ghr_", "github_pat_", "glpat-", "glrt-", "gldt-", "npm_", "pypi-"),
    *("xoxb-", "xoxp-", "xoxa-", "xapp-", "sk-", "sk_live_", "sk_test_", "rk_live_", "whsec_", "hf_", "gsk_"),
    *("AKIA", "ASIA", "AIza", "ya29.", "GOCSPX-", "SG.", "shpat_", "dop_v1_", "dckr_pat_", "hvs.", "sbp_"),
    *("AGE-SECRET-KEY-", "eyJ"),
)
_SIGNS = (
    "key",
    "pass",
    "pw",
    "token",
    "secret",
    "auth",
    "cred",
    "bearer",
    "sig=",
    "header",
    "bundle_",
    "_code",
    "user =",
)
_SEPARATORS = str.maketrans(dict.fromkeys("_-./:@,;=+ \t\r\n\"'[]{}()<>|\\?&", " "))

Kind = Literal["password", "token", "hint"]


def words(name: str) -> list[str]:
    """`dbPassword`, `DB_PASSWORD` and `db.password` all give the same two."""
    if not name.isupper() and not name.islower():
        pairs = zip(" " + name, name, strict=False)
        name = "".join(f" {c}" if c.isupper() and before.islower() else c for before, c in pairs)
    return name.lower().translate(_SEPARATORS).split()


def name_kind(name: str) -> Kind | None:
    """Judged by whole words, so that KEYBOARD and TOKENIZERS_PARALLELISM say nothing."""
    found = [word.rstrip("0123456789") or word for word in words(name)]
    if name in ("PWD", "OLDPWD"):
        return None
    if name == "_auth" or name.lower().endswith("__auth"):  # npm's `user:password`
        return "password"
    for at in reversed(range(len(found))):
        word, last = found[at], at == len(found) - 1
        if word in _ABOUT:
            return "hint" if "webhook" in found else None
        short = word in _PASSWORD_WORDS or (word.endswith(("pass", "pwd")) and word not in _ORDINARY_WORDS)
        code = word in ("code", "codes") and found[at - 1] in _SECRET_CODES
        if word.endswith(_PASSWORDS) or short or code:
            return "password"
        api_key = word in ("key", "keys") and found[at - 1] in ("api", "secret", "private", "access")
        if word.endswith(_TOKENS) or api_key or (last and word in _TOKEN_WORDS):
            return None if "secret" not in word and not _OPEN.isdisjoint(found[:at]) else "token"
    return None if _HINTS.isdisjoint(found) else "hint"


def is_literal(value: str) -> bool:
    """Not a switch, and not a reference to a variable or a command."""
    if value.startswith(("${", "$(", "`", "{{", "%(")) or value.lower() in _SWITCHES:
        return False
    name = value.strip("$%")
    return not (value[0] in "$%" and name.isidentifier() and (name.isupper() or name.islower()))


def is_random(text: str, shortest: int) -> bool:
    """Whether it has a run of that many characters that no one would have chosen as words."""
    if len(text) < shortest:
        return False
    for chunk in text.translate({ord(c): " " for c in ":,;@\"'\\?&="}).split():
        odd = [piece for piece in chunk.translate(_SEPARATORS).split() if not _is_word(piece)]
        if sum(map(len, odd)) >= shortest:
            return True
    return False


def _is_word(piece: str) -> bool:
    """A word, a number, or a few of them run together, as in `x86`, `utf8mb4` and `MyAppName`."""
    if not piece.isascii():
        return True
    if len(piece) >= 16 and not piece.lower().strip("0123456789abcdef"):
        return piece.isdecimal()
    kinds = ["d" if c.isdigit() else "u" if c.isupper() else "l" if c.islower() else "s" for c in piece]
    changes = sum(a != b and a + b != "ul" for a, b in zip(kinds, kinds[1:], strict=False))  # noqa: RUF007
    return len(piece) < 32 and (changes <= 1 or len(piece) > 5 * changes or piece == "utf8mb4")


def is_token(word: str) -> bool:
    """Whether it is of a well-known kind."""
    if len(word) < 20 or not word.startswith(TOKEN_PREFIXES):
        return False
    return word.count(".") >= 2 if word.startswith("eyJ") else word[:2] == "gh" or is_random(word, 12)


def is_secret(name: str, value: str, *, wary: bool = False) -> bool:
    """Whether the whole value is one. `wary` is for files that exist to hold secrets, such as `.env`."""
    value = value.strip()
    if not is_literal(value):
        return False
    if "PRIVATE KEY-----" in value or is_token(value):
        return True
    kind = name_kind(name)
    if kind == "password":
        return True
    if "://" in value and " " not in value:
        return False  # an address stays, and `masking` looks inside it
    if value.startswith(("/", "~/", "./", "../")) and (not is_random(value, 24) or _is_path(value)):
        return False
    if kind == "token":
        return not (value.isdecimal() and len(value) < 6 and "secret" not in name.lower())
    if kind == "hint":
        return is_random(value, 8) or ("auth" in name.lower() and ":" in value)
    if not _IDENTIFIERS.isdisjoint(words(name)[-1:]) or "public" in name.lower():
        return False
    if wary:
        return is_random(value, 10)
    mixed = value != value.lower() and value != value.upper()
    return mixed and " " not in value and ":" not in value and is_random(value, 24)


def _is_path(value: str) -> bool:
    """A key in base64 may start with a slash too, but has no dot or hyphen, and no plain first folder."""
    first = value.split("/")[1]
    return "." in value or "-" in value or (len(first) > 2 and first.isalpha() and first[1:].islower())


def may_hold_secret(text: str) -> bool:
    """A quick test that spares most texts `masking`, whose patterns take milliseconds to load."""
    lower = text.lower()
    if any(map(lower.__contains__, _SIGNS)) or any(map(text.__contains__, TOKEN_PREFIXES)):
        return True
    addresses = (word for word in text.split() if "://" in word or ":" in word.rpartition("@")[0])
    return any("@" in address or is_random(address, 16) for address in addresses)
