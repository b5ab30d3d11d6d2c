"""A resumed thread's settings lie beneath what is given now."""

import pytest

from agent import config
from agent.session import open_session
from policies import Grant
from tests.support.driver import write_config
from tests.support.responses import call


@pytest.fixture
def resume(driver, workspace):
    def resume(profile=None, **flags):
        driver.close()
        given = config.load(flags | {"base_url": driver.server.url}, cwd=str(workspace), profile=profile)
        with open_session(given, emit=lambda _: None, ask=None, resume="last") as session:
            return session.policy.permissions

    return resume


def test_a_profile_wins_over_the_threads_flags_and_grants(driver, resume, workspace, outside):
    write_config('[profiles.safe]\nsandbox_mode = "read-only"\nallow_network = false\nallow_ports = []')
    driver.open(sandbox_mode="workspace-write", allow_network=True, hide=[str(outside)], max_processes=999)
    driver.turn(call("shell", command="true", permissions={"ports": [9]}), answers=["thread"])
    same = resume()
    assert (same.mode, same.network.public, same.network.ports) == ("workspace-write", True, (9,))
    for now in resume("safe"), resume():
        assert (now.mode, now.network.public, now.network.ports) == ("read-only", False, ())
        assert now.blocks_read(str(outside)) == "hidden" and now.limits.processes == 999


@pytest.mark.parametrize("by", ["flag", "profile"])
def test_hide_closes_what_the_thread_had_opened(driver, resume, outside, by):
    folders = [outside / name for name in ("added", "read", "granted")]
    for folder in folders:
        folder.mkdir()
    write_config(f'[profiles.shy]\nhide = ["{outside}"]')
    driver.open(add_dirs=[str(folders[0])], allow_read=[str(folders[1])])
    driver.turn(call("shell", command="true", permissions={"write": [str(folders[2])]}), answers=["thread"])
    same = resume()
    assert not any(same.blocks_read(str(folder)) for folder in folders)
    for now in resume(hide=[str(outside)]) if by == "flag" else resume("shy"), resume():
        assert [now.blocks_read(str(folder)) for folder in folders] == ["hidden"] * 3


def test_hide_brings_back_the_sandbox_that_it_needs(driver, resume, outside):
    driver.open(sandbox_mode="danger-full-access")
    driver.turn()
    assert resume().mode == "danger-full-access"
    assert resume(hide=[str(outside)]).blocks_read(str(outside)) == "hidden"


def test_a_profile_takes_back_the_threads_signing(driver, resume):
    write_config("[profiles.safe]\nallow_signing = false")
    driver.open().policy.grants.give(Grant("sign", "a key"), "thread")
    driver.turn()
    assert (resume().network.git, resume("safe").network.git) == ((("sign", "a key"),), ())


def test_hide_closes_a_socket_of_the_threads(driver, resume, outside):
    driver.open(allow_sockets=[f"{outside}/db.sock"])
    driver.turn()
    assert resume().network.sockets and not resume(hide=[str(outside)]).network.sockets


def test_plan_mode_lasts_though_the_file_that_set_it_changes(driver, resume):
    write_config("plan = true")
    driver.turn(answers=[None])
    write_config("")
    assert resume().mode == "read-only"
