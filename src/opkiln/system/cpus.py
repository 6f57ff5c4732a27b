"""How many CPUs this process can use."""

import math
import os

from opkiln.system import cgroups


def usable_cpus() -> int:
    """As many as affinity and cgroup quotas allow."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *map(math.ceil, cgroups.cpu_quotas())])
