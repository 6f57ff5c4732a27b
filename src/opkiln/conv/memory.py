"""How much memory a problem may take before the kernel would kill the process."""

from opkiln.errors import ResourceError
from opkiln.system.memory import available_memory

RESERVE = 256 << 20
"""For compiling and verifying."""
USABLE_SHARE = 0.95


def require(needed: int) -> None:
    allowed = max(0, int(available_memory() * USABLE_SHARE) - RESERVE)
    if needed > allowed:
        raise ResourceError(f"needs {needed:,} bytes of memory, and {allowed:,} are available")
