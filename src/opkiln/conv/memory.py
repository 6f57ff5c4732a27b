"""How much memory a problem may take before the kernel would kill the process."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from opkiln.errors import ResourceError
from opkiln.graph.evaluate import memory_limit

RESERVE = 256 << 20
"""For compiling and verifying."""
USABLE_SHARE = 0.95

_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
"""By controller, for versions 2 and 1: the limit, the use, and the name of the part that can be reclaimed."""


def require(needed: int) -> None:
    allowed = max(0, int(available() * USABLE_SHARE) - RESERVE)
    if needed > allowed:
        raise ResourceError(f"needs {needed:,} bytes of memory, and {allowed:,} are available")


def available(root: Path = Path("/")) -> int:
    amounts = [memory_limit()]
    with contextlib.suppress(OSError):  # not Linux
        amounts.append(1024 * _entry(root / "proc/meminfo", "MemAvailable:"))
        amounts.extend(_room_in_cgroups(root))
    return min(amounts)


def _room_in_cgroups(root: Path) -> Iterator[int]:
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit, use, reclaimable = _CGROUP_FILES[controller]
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controller / level
            with contextlib.suppress(OSError, ValueError):  # hidden from a container, or a limit of "max"
                room = int((folder / limit).read_text()) - int((folder / use).read_text())
                yield room + _entry(folder / "memory.stat", reclaimable)


def _entry(path: Path, name: str) -> int:
    found = re.search(rf"^{name}\s+(\d+)", path.read_text(), re.MULTILINE)
    if found is None:
        raise OSError(f"{path} has no {name}")
    return int(found[1])
