"""Counts what a sandbox's processes use, and says which command to stop when they pass a limit.

Memory is what is resident, so the address space that a JVM, Node or Go reserves costs nothing.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, TypeVar

from policies.permissions import Limits
from sandbox.values import Denial, ProcessInfo

if TYPE_CHECKING:
    from psutil import Process

T = TypeVar("T")


def excess(members: Mapping[int, int], limits: Limits) -> tuple[int, Denial] | None:
    """`members` maps each pid to its command's tag. Returns the tag that uses most of what has run out."""
    usage = dict(_measure(members, lambda process: (process.num_threads(), process.memory_info().rss)))
    threads = _by_command(members, {pid: threads for pid, (threads, _) in usage.items()})
    if limits.processes and threads.total() > limits.processes:
        rule = f"at most {limits.processes} processes and threads; --max-processes raises it"
        return threads.most_common(1)[0][0], Denial("limit", "process", rule)
    resident = {pid: size for pid, (_, size) in usage.items()}
    if limits.memory and sum(resident.values()) > limits.memory:
        # Forked workers share most of their pages. Counting each page once is slow, so it comes second.
        resident |= _measure(members, lambda process: getattr(process.memory_full_info(), "pss", None))
        memory = _by_command(members, resident)
        if memory.total() > limits.memory:
            rule = f"at most {limits.memory >> 20} MiB for all commands together; --max-memory raises it"
            return memory.most_common(1)[0][0], Denial("limit", "memory", rule)
    return None


def describe(members: Mapping[int, int]) -> list[ProcessInfo]:
    def info(process: "Process") -> ProcessInfo | None:
        parent = process.parent()
        if parent and parent.pid not in members and parent.cmdline() == process.cmdline():
            return None  # the launcher's fork that leads a terminal's session
        command = " ".join(process.cmdline()) or process.name()
        seconds = sum(process.cpu_times()[:2])
        return ProcessInfo(process.pid, command, process.memory_info().rss, seconds, process.create_time())

    return sorted(
        (found for _, found in _measure(members, info)), key=lambda found: (found.started, found.pid)
    )


def descendants(pid: int) -> list[int]:
    return [
        child.pid for _, found in _measure({pid: 0}, lambda p: p.children(recursive=True)) for child in found
    ]


def _measure(members: Mapping[int, int], read: Callable[["Process"], T | None]) -> Iterator[tuple[int, T]]:
    if not members:
        return
    import psutil

    for pid in members:
        try:
            if (value := read(psutil.Process(pid))) is not None:
                yield pid, value
        except (psutil.Error, OSError):
            pass  # it has ended


def _by_command(members: Mapping[int, int], amounts: Mapping[int, int]) -> Counter[int]:
    total: Counter[int] = Counter()
    for pid, amount in amounts.items():
        total[members[pid]] += amount
    return total
