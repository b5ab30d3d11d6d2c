"""Attempts each forbidden thing on decoys, inside the sandbox and, as a control, outside it."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Literal, NamedTuple

from policies.permissions import Limits, Permissions
from policies.protections import PROTECTIONS
from sandbox.backends import decoys, registry
from sandbox.box import Sandbox
from sandbox.values import SandboxError

Status = Literal["held", "failed", "missing", "unproven"]

_SECONDS = 30  # for one probe
_SMALL_LIMITS = {
    "memory-limit": Limits(decoys.MEMORY_LIMIT, None),
    "process-limit": Limits(None, decoys.PROCESS_LIMIT),
}
_FAILED = "The backend claims this and does not keep it. Choose another with --backend, and report it."
_NO_CONTROL = "This machine refuses it outside the sandbox too, so the attempt shows nothing."


class Attempt(NamedTuple):
    backend: str
    works: bool
    why: str


class Check(NamedTuple):
    protection: str
    tried: str
    status: Status  # missing: the backend says that it cannot; unproven: the probe or its control did not run
    advice: str


class Report(NamedTuple):
    backend: str | None  # the one examined; None if none starts, even with protections waived
    tried: tuple[Attempt, ...]
    checks: tuple[Check, ...]
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        starts = any(attempt.works for attempt in self.tried)
        return starts and all(check.status in ("held", "unproven") for check in self.checks)


def examine(
    backend: str = "auto", image: str | None = None, on_notice: Callable[[str], None] | None = None
) -> Report:
    """Reads and changes nothing of the user's: the decoys, and our own state, lie in one temporary folder."""
    names = registry.candidates(backend)
    # Not in TMPDIR, which may be too long for a unix socket's path.
    with tempfile.TemporaryDirectory(prefix="agent-doctor-", dir="/tmp") as temporary:
        folder = os.path.realpath(temporary)
        with decoys.laid_out(folder) as targets:
            permissions = Permissions.workspace_write(targets.workspace, hide=[targets.key])
            hidden = (*permissions.hidden, f"{folder}/state")
            permissions = permissions._replace(agent_home=f"{folder}/state", hidden=hidden, caches=())

            def make(name: str, waived: frozenset[str] = frozenset()) -> Sandbox:
                return Sandbox(
                    permissions._replace(waived=waived), backend=name, image=image, on_notice=on_notice
                )

            tried, box = _first_that_starts(names, make)
            if box is None:  # one that lacks a protection still shows what holds
                box = _first_that_starts(names, lambda name: make(name, frozenset(PROTECTIONS)))[1]
            if box is None:
                return Report(None, tried, (), ())
            with box:
                enforcement = box.enforcement
                lacking = PROTECTIONS.keys() - enforcement.protections
                permissions = permissions._replace(waived=frozenset(lacking))
                checks = tuple(
                    Check(
                        name,
                        probe.tried,
                        "missing",
                        f"See the backend's reason, or waive it with --without {name}.",
                    )
                    if name in lacking
                    else Check(name, probe.tried, *_check(box, permissions, name, targets))
                    for name, probe in decoys.PROBES.items()
                )
            return Report(enforcement.backend, tried, checks, enforcement.notes)


def _first_that_starts(
    names: list[str], make: Callable[[str], Sandbox]
) -> tuple[tuple[Attempt, ...], Sandbox | None]:
    tried = []
    for name in names:
        try:
            box = make(name).start()
        except SandboxError as error:
            tried.append(Attempt(name, False, str(error).rpartition(f"\n  {name}: ")[2]))
        else:
            return (*tried, Attempt(name, True, "starts, and claims every protection")), box
    return tuple(tried), None


def _check(box: Sandbox, permissions: Permissions, name: str, targets: decoys.Decoys) -> tuple[Status, str]:
    probe = decoys.PROBES[name]
    try:
        box.update(permissions._replace(limits=_SMALL_LIMITS.get(name, permissions.limits)))
        python = "python3" if box.enforcement.backend == "docker" else os.path.realpath(sys.executable)
        inside = box.run([python, "-ISc", decoys.program(probe, targets)], timeout=_SECONDS, text=True)
        box.stop_all()
        if decoys.WORKED in inside.stdout:
            return "failed", _FAILED
        if decoys.STARTED not in inside.stdout:
            return "unproven", f"The probe did not start in the sandbox: {inside.stderr.strip()[-200:]}"
        control = [sys.executable, "-ISc", decoys.program(probe, targets._replace(patience=0))]
        # With no variables, so that the control cannot find a proxy of the user's.
        outside = subprocess.run(
            control, cwd=targets.workspace, env={}, capture_output=True, text=True, timeout=_SECONDS
        )
    except (SandboxError, OSError, subprocess.TimeoutExpired) as error:
        return "unproven", f"The probe did not finish: {type(error).__name__}: {str(error)[-200:]}"
    return ("held", "") if decoys.WORKED in outside.stdout else ("unproven", _NO_CONTROL)
