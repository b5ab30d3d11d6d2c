import os
from pathlib import Path

from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document

from agent.attachments import attached
from agent.frontends.terminal.completion import Completions
from tests.conformance.steps import write
from tests.support.responses import call, say


def test_only_a_word_that_starts_with_the_mark_is_attached():
    text = 'see @a/b.py, @"~/my notes" and @../.. but not me@example.com or "@/lib"'
    assert attached(text) == ["a/b.py", "~/my notes", "../.."]


def test_an_attached_path_is_readable_for_the_thread_and_a_secret_is_not(driver, workspace, home):
    write(home, {"notes/a": "attached", "notes/b": "beside", ".ssh/key": "secret", "linked": "linked"})
    (workspace / "link").symlink_to(home / "linked")
    read = call("shell", command="cat ~/notes/a ~/notes/b ~/.ssh/key link 2> /dev/null")
    assert "attached" not in driver.turn(read)[0]
    driver.session.policy.attach(attached("look at @../home/notes/a, @~/.ssh/key, @link and @~"))
    assert driver.turn(read)[0].endswith("\nattached")
    assert driver.notices().count("which you attached") == 1


def test_a_temp_file_that_the_answer_names_is_copied_out(driver, home):
    driver.open(sandbox_mode="read-only")
    write(home, {"closed": "secret"})
    script = f"cd $TMPDIR; echo report > r.md; chmod +x r.md; ln -s {home}/closed link; mkfifo pipe"
    temp = driver.session.policy.enforcement.temp
    driver.turn(
        call("shell", command=script), say(f"See `{temp}/r.md`, $TMPDIR/link, {temp}/pipe and {temp}/no.")
    )
    driver.close()
    copy = Path(driver.notices().rpartition("Your copy is ")[2])
    assert list(home.glob(".agent/files/*/*/*")) == [copy]
    assert copy.read_text() == "report\n" and not os.access(copy, os.X_OK)


def test_a_completed_name_attaches_that_file_and_no_other(driver, workspace, outside):
    for name in ("~/notes", f'a" @{outside}/b', "plain name"):
        (workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace / name).touch()
    driver.open()
    offered = Completions(driver).get_completions(Document("@"), CompleteEvent())
    assert [attached(completion.text) for completion in offered] == [["plain name"]]
