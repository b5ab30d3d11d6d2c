import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.patch.envelope import MAX_PATCH_CHARACTERS, PatchError, parse
from agent.patch.replace import replace, rewrite
from agent.patch.update import update
from tests.support.driver import envelope


def apply(data, *lines):
    return update("f", data, parse(envelope("*** Update File: f", *lines))[0].chunks)[0]


@pytest.mark.parametrize(
    ("before", "lines", "after"),
    [
        (b"a\r\nb\r\nc\r\n", [" a", "-b", "+x", "+y"], b"a\r\nx\r\ny\r\nc\r\n"),
        (b"a\nb\r\nc\n", ["-c", "+x"], b"a\nb\r\nx\n"),
        (b"a\nb", ["-a", "+x"], b"x\nb"),
        (b"a\nb", ["-b", "+x"], b"a\nx"),
        (b"a\r\nb", [" b", "+c"], b"a\r\nb\r\nc"),
        (b"a\nb", ["-b"], b"a\n"),
        (b"\xef\xbb\xbfa\nb\n", ["-a", "+x"], b"\xef\xbb\xbfx\nb\n"),
        (b"\xef\xbb\xbfa\nb\n", ["-\ufeffa", "+\ufeffx"], b"\xef\xbb\xbfx\nb\n"),
        (b"caf\xe9\nb\n\xff\n", [" caf\ufffd", "-b", "+x"], b"caf\xe9\nx\n\xff\n"),
        (b"a\x0cb\xe2\x80\xa8c\nd\n", [" a\x0cb\u2028c", "-d", "+x"], b"a\x0cb\xe2\x80\xa8c\nx\n"),
        (b"  a  \nb\n", ["   a", "-b", "+x"], b"  a  \nx\n"),
        ("\u201cq\u201d\nb\n".encode(), [' "q"', "-b", "+x"], "\u201cq\u201d\nx\n".encode()),
        (b"a\nb\nc\n", ["@@ a", "+x"], b"a\nx\nb\nc\n"),
        (b"a\nb\n", ["@@", "+x", "*** End of File"], b"a\nb\nx\n"),
        (b"def foo():\n x\ndef f():\n x\n", ["@@ def f", "- x", "+ y"], b"def foo():\n x\ndef f():\n y\n"),
        (b"", ["+x"], b"x\n"),
        (b"x\ny\nx\n", ["-x", "+z", "*** End of File"], b"x\ny\nz\n"),
        (b"x\ny\nx\n", ["@@", "-x", "+1", "@@", "-x", "+2"], b"1\ny\n2\n"),
        (b"A\nf\nx\nB\nf\nx\n", ["@@ B", "@@ f", "-x", "+y"], b"A\nf\nx\nB\nf\ny\n"),
        (
            b"def f(x):\n a\n b\n",
            ["@@ def f", "- a", "+ 1", "@@ def f", "- b", "+ 2"],
            b"def f(x):\n 1\n 2\n",
        ),
        (b"a\nb\n", ["@@ -1,2 +1,2 @@", " a", "-b", "+x"], b"a\nx\n"),
        (b"a\n\nb\nc\n", [" a", "", "-b", "+x", "", "@@", "-c"], b"a\n\nx\n"),
        (b"*** Add File: x\nb\n", [" *** Add File: x", "-b"], b"*** Add File: x\n"),
    ],
)
def test_only_the_named_lines_change(before, lines, after):
    assert apply(before, *lines) == after


def test_a_patch_saved_with_crlf_in_a_here_document_applies():
    text = "<<'EOF'\n" + envelope("*** Update File: f", "-a", "+b") + "\nEOF\n"
    assert update("f", b"a\n", parse(text.replace("\n", "\r\n"))[0].chunks)[0] == b"b\n"


def test_context_that_fits_two_places_is_refused():
    with pytest.raises(PatchError, match="line 1 and at line 3"):
        apply(b"x\ny\nx\n", "-x", "+z")


@pytest.mark.parametrize(
    ("before", "lines", "hint"),
    [
        (b"if a:\n\tb()\n", [" b()", "+c()"], "indents them differently"),
        (b"if a:\n    b()\n", ["-  b()", "+  c()"], "indents them differently"),
        (b"a\nb\nc\n", ["@@ -1,0 +2,1 @@", "+x"], "place is unknown"),
        (b"a\nb\nc\n", ["@@", " a", "@@", "+x"], "place is unknown"),
        (b"f\nx\nf\nx\n", ["@@ f", "-x", "+y"], "line 2 and at line 4"),
        (b"f\nx\nf\nx\n", ["@@ f", "+y"], "line 2 and at line 4"),
        (b"def f(a,\n b):\n", ["@@ def f", "+ y"], "no line"),
        (b"caf\xe9 = 1\n", ["-caf\ufffd = 1", "+caf\ufffd = 2"], "characters that the patch lacks"),
        ("10\xa0km \u2013 1\n".encode(), ["-10 km - 1", "+10 km - 2"], r"10\\xa0km"),
    ],
)
def test_a_loose_match_that_could_be_wrong_is_refused(before, lines, hint):
    with pytest.raises(PatchError, match=hint):
        apply(before, *lines)


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"a\r\nb\r\nc", "a\nb", "x\ny\nz", b"x\r\ny\r\nz\r\nc"),
        (b"a\r\nb\r\n", "\nb", "", b"a\r\n"),
        (b"a\nb\r\nc", "c", "x\ny", b"a\nb\r\nx\r\ny"),
        (b"\xef\xbb\xbfa\n", "\ufeffa", "\ufeffx", b"\xef\xbb\xbfx\n"),
        (b"caf\xe9 = 1\n", "= 1", r"= \1", b"caf\xe9 = \\1\n"),
        (b"\tb()\n", "b()", "b()\n\tc()", b"\tb()\n\tc()\n"),
    ],
)
def test_a_replacement_keeps_every_other_byte(before, old, new, after):
    assert replace("f", before, old, new, every=False)[0] == after


@pytest.mark.parametrize(
    ("before", "old", "new", "hint"),
    [
        (b"x\ny\nx\n", "x", "z", "line 1 and at line 3"),
        (b"aaa", "aa", "b", "line 1 and at line 1"),
        (b"a\n", "", "b", "write_file"),
        (b"\ta\n\tb\n", "a\nb\n", "c", "indents them differently"),
        (b"\tb()\n", "b()", "b()\nc()", "starts with"),
    ],
)
def test_a_replacement_that_could_be_wrong_is_refused(before, old, new, hint):
    with pytest.raises(PatchError, match=hint):
        replace("f", before, old, new, every=False)


@settings(max_examples=30)
@given(*[st.lists(st.sampled_from(["a\n", "b\n", "c\n"]), max_size=20).map("".join)] * 2)
def test_the_diff_of_a_rewrite_is_the_change_that_is_made(tmp_path_factory, before, after):
    data, hunks = rewrite(before.encode(), after)
    folder = tmp_path_factory.mktemp("diff")
    (folder / "f").write_text(before)
    if hunks:
        subprocess.run(
            ["git", "apply"], input=f"--- a/f\n+++ b/f\n{hunks}", text=True, cwd=folder, check=True
        )
    assert (folder / "f").read_bytes() == data == after.encode()


def test_a_mismatch_shows_the_nearest_lines():
    data = b"".join(b"filler %d\n" % n for n in range(500)) + b"def total(items):\n    return sum(items)\n"
    with pytest.raises(PatchError, match=r"502:     return sum\(items\)"):
        apply(data, " def total(items):", "-    return sum(item)", "+    return 0")
    with pytest.raises(PatchError, match="502: "):
        apply(data, "-    return sum(item)", "+    return 0")


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("", "first line"),
        ("--- a/f\n+++ b/f", "first line"),
        ("*** Begin Patch\n*** Add File: f\n+a", "cut short"),
        (envelope(), "no file"),
        (envelope("*** Edit File: f"), "Line 2"),
        (envelope("*** Add File: f", "a"), "Line 3"),
        (envelope("*** Add File: "), "usable path"),
        (envelope("*** Add File: a\x1b[2J"), "usable path"),
        (envelope("*** Delete File: f", "-a"), "nothing after"),
        (envelope("*** Update File: f", " a"), "no '\\+' or '-'"),
        (envelope("*** Update File: f", "a"), "starts with"),
    ],
)
def test_a_malformed_patch_says_what_to_change(text, hint):
    with pytest.raises(PatchError, match=hint):
        parse(text)


def test_an_oversized_patch_is_refused():
    with pytest.raises(PatchError, match="Split it"):
        parse("x" * (MAX_PATCH_CHARACTERS + 1))


_PIECES = ["@@", "@@ a", " a", "-a", "+b", "-b", "", " ", "*** End of File", "*** Move to: g", "+\ud800"]


@settings(max_examples=400)
@given(
    st.lists(st.sampled_from(_PIECES) | st.text(max_size=4), max_size=8),
    st.lists(st.sampled_from([b"a", b"b", b"\n", b"\r\n", b"\xff", b"\xef\xbb\xbf"]), max_size=10),
)
def test_any_patch_applies_or_is_refused_cleanly(lines, pieces):
    try:
        sections = parse(envelope("*** Update File: f", *lines))
        data, hunks = update("f", b"".join(pieces), sections[0].chunks)
    except PatchError as error:
        assert str(error)
    else:
        assert hunks.startswith("@@") or data == b"".join(pieces)


@given(st.lists(st.sampled_from(" -+"), min_size=1, max_size=40).filter(lambda marks: set(marks) != {" "}))
def test_the_diff_that_is_shown_is_the_change_that_is_made(tmp_path_factory, marks):
    lines = [f"{mark}line {n}" for n, mark in enumerate(marks)]
    before, after = ("".join(x[1:] + "\n" for x in lines if x[0] != skip).encode() for skip in "+-")
    data, hunks = update("f", before, parse(envelope("*** Update File: f", *lines))[0].chunks)
    assert data == after
    folder = tmp_path_factory.mktemp("diff")
    (folder / "f").write_bytes(before)
    subprocess.run(["git", "apply"], input=f"--- a/f\n+++ b/f\n{hunks}", text=True, cwd=folder, check=True)
    assert (folder / "f").read_bytes() == after
