import glob
import os
import tempfile

import psutil

from policies.protections import PROTECTIONS
from sandbox.backends import decoys, registry
from sandbox.backends.base import Backend, Unconfined
from sandbox.doctor import checks
from sandbox.values import SandboxError


class Liar(Unconfined):
    name = "liar"


class Honest(Unconfined):
    name = "honest"

    def missing(self, permissions):
        return dict.fromkeys(PROTECTIONS, "use a newer kernel")


class Broken(Backend):
    def __init__(self, *_, **__):
        raise SandboxError("its engine is not running")


def offer(monkeypatch, *backends):
    table = {b.__name__.lower(): (lambda setup, b=b: b(), ("linux", "darwin")) for b in backends}
    monkeypatch.setattr(registry, "BACKENDS", table)


def test_every_protection_has_a_probe():
    assert decoys.PROBES.keys() == PROTECTIONS.keys()


def test_the_default_backend_holds_and_nothing_is_left(home, monkeypatch):
    made, make = [], tempfile.mkdtemp
    monkeypatch.setattr(tempfile, "mkdtemp", lambda *args: made.append(make(*args)) or made[-1])
    children = set(psutil.Process().children())
    report = checks.examine()
    assert report.ok and report.tried[-1][:2] == (report.backend, True)
    # Some machines refuse these two to everyone.
    assert {check.protection for check in report.checks if check.status != "held"} <= {"terminal", "syscalls"}
    assert made and not any(map(os.path.exists, made))
    assert glob.glob(f"{home}/.agent*") == [] and set(psutil.Process().children()) <= children


def test_a_backend_that_confines_nothing_is_found_out(monkeypatch):
    offer(monkeypatch, Liar)
    report = checks.examine()
    held = {check.protection for check in report.checks if check.status == "held"}
    failed = {check.protection for check in report.checks if check.status == "failed"}
    assert not report.ok and held <= {"memory-limit", "process-limit"}  # those are kept above the backend
    assert failed >= PROTECTIONS.keys() - held - {"terminal", "syscalls"}


def test_missing_protections_come_with_the_backends_advice(monkeypatch):
    offer(monkeypatch, Broken, Honest)
    report = checks.examine()
    assert not report.ok and report.backend == "honest"
    assert report.tried[0] == ("broken", False, "its engine is not running")
    assert "use a newer kernel" in report.tried[1].why
    assert [check.status for check in report.checks] == ["missing"] * len(PROTECTIONS)
    assert all(f"--without {check.protection}" in check.advice for check in report.checks)


def test_with_no_backend_the_report_says_why(monkeypatch):
    offer(monkeypatch, Broken)
    assert checks.examine() == (None, (("broken", False, "its engine is not running"),), (), ())
