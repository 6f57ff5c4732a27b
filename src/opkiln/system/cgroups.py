"""The limits that Linux's control groups put on this process, in version 1 or 2.

A limit may be set on the process's own group, as systemd does, or on any group above it. In a container, the
group's own folder is often hidden, and the root of the hierarchy stands for it.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")
"""Where /proc and /sys are found."""


def cpu_quotas() -> Iterator[float]:
    """Each in CPUs."""
    for version, folder in _folders("cpu"):
        names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with _if_set():
            quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
            if quota > 0:
                yield quota / period


def memory_limits() -> Iterator[int]:
    for version, folder in _folders("memory"):
        with _if_set():
            yield _memory_limit(version, folder)


def memory_left() -> Iterator[int]:
    """Under each limit. Files that are merely cached count as free."""
    for version, folder in _folders("memory"):
        with _if_set():
            used = int((folder / ("memory.current" if version == 2 else "memory.usage_in_bytes")).read_text())
            cached = entry(folder / "memory.stat", "inactive_file" if version == 2 else "total_inactive_file")
            yield _memory_limit(version, folder) - used + cached


def entry(path: Path, name: str) -> int:
    """The number after `name`, in one of the kernel's files of names and numbers."""
    found = re.search(rf"^{name}:?\s+(\d+)", path.read_text(), re.MULTILINE)
    if found is None:
        raise OSError(f"{path} has no {name}")
    return int(found[1])


def _memory_limit(version: int, folder: Path) -> int:
    return int((folder / ("memory.max" if version == 2 else "memory.limit_in_bytes")).read_text())


def _if_set() -> contextlib.suppress:
    """A group may be hidden, or lack the controller, or have the limit "max"."""
    return contextlib.suppress(OSError, ValueError)


def _folders(controller: str) -> Iterator[tuple[int, Path]]:
    """Of the process's group and of all above it, each with its version."""
    try:
        memberships = (ROOT / "proc/self/cgroup").read_text().splitlines()
    except OSError:  # not Linux
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if not controllers:
            version, mounts = 2, {""}
        elif controller in controllers.split(","):
            version, mounts = 1, {controllers, controller}
        else:
            continue
        own = Path(group.lstrip("/"))
        for mount in mounts:
            for level in (own, *own.parents):
                yield version, ROOT / "sys/fs/cgroup" / mount / level
