import pytest
from hypothesis import given
from hypothesis import strategies as st

from policies import Permissions
from sandbox import PIPE, Sandbox
from sandbox.redaction import Redactor, Stream

SECRETS = ["sk-ABCDEFGHIJ", "sk-ABCDEFGHIJ-LONGER", "xyxyxyZZZZ"]


def knowing(*secrets):
    redact = Redactor()
    redact.learn(secrets)
    return redact


@given(st.lists(st.sampled_from([*SECRETS, "sk-", "xy", " ", "é\n"]), max_size=8), st.integers(1, 30))
def test_a_stream_is_redacted_wherever_its_pieces_end(parts, size):
    redact, data = knowing(*SECRETS), "".join(parts).encode()
    stream = Stream(redact)
    pieces = [stream.feed(data[at : at + size]) for at in range(0, len(data), size)]
    shown = (b"".join(pieces) + stream.feed(b"", last=True)).decode()
    wanted, got = redact(data.decode()).split("[redacted]"), shown.split("[redacted]")
    assert len(got) == len(wanted) and got[-1] == wanted[-1]
    assert all(a.startswith(b) and len(a) - len(b) <= 3 for a, b in zip(got, wanted, strict=True))


def test_a_prompt_that_ends_like_the_start_of_a_secret_is_not_held_back():
    assert Stream(knowing(*SECRETS)).feed(b"$ ls") == b"$ ls"


@pytest.mark.parametrize(
    ("value", "printed", "shown"),
    [
        ("postgres://app:s3cr%40t-word@db/x", "s3cr%40t-word s3cr@t-word app", "[redacted] [redacted] app"),
        ("https://0123456789abcdef@host/r", "0123456789abcdef", "[redacted]"),
        ("Server=db;Password=Tr0ub4dor&3", "Tr0ub4dor", "[redacted]"),
        ("redis://admin:short@host/0", "admin:short@other, short", "[redacted]other, short"),
        ("postgres://postgres:postgres@db/x", "import postgres", "import postgres"),
    ],
)
def test_a_password_inside_a_value_is_redacted_by_itself(value, printed, shown):
    assert knowing(value)(printed) == shown


@pytest.mark.parametrize("given", [False, True])
def test_a_running_command_cannot_tell_a_right_guess_at_a_secret_that_it_lacks(workspace, given):
    secret = "Zq81mXw4TkRb27LcVn95HsYd"
    with Sandbox(Permissions.read_only(workspace), redact=knowing(secret)) as box:
        script = f"printf ready{secret[:9]}; read; printf {secret[9:]}"
        process = box.spawn(script, stdin=PIPE, env={"KEY": secret * given})
        seen = b""
        while not seen:
            seen = process.collect(0.05).stdout
        assert seen.decode() == "ready" + secret[:9] * (not given)
        process.write(b"\n")
        assert process.collect().stdout == b"[redacted]"
