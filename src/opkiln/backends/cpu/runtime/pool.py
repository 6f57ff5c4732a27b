"""Thread pools: one for each size, shared by all sessions, started on first use and again after `fork`."""

import ctypes
import os

from opkiln.backends.cpu.assembly.work_stealing import LINE, Field, Worker
from opkiln.backends.cpu.codegen.jit import Jit
from opkiln.backends.cpu.runtime.llvm_lock import using_llvm

_libc = ctypes.CDLL(None)
_libc.aligned_alloc.restype = ctypes.c_void_p
_pools: dict[int, int] = {}
os.register_at_fork(after_in_child=_pools.clear)


def pool_address(threads: int, jit: Jit) -> int:
    """The pool with this many threads, the caller's included."""
    if threads not in _pools:
        with using_llvm():  # its lock also keeps two callers from each starting a pool
            if threads not in _pools:
                _pools[threads] = _start(threads, jit)
    return _pools[threads]


def _start(threads: int, jit: Jit) -> int:
    size = 8 * (Field.RANGES + threads * LINE)
    # Not a Python object: workers outlive the interpreter's clean-up.
    address = _libc.aligned_alloc(ctypes.c_size_t(8 * LINE), ctypes.c_size_t(size))
    ctypes.memset(address, 0, size)
    ctypes.c_int64.from_address(address + 8 * Field.THREADS).value = threads
    _libc.pthread_mutex_init(ctypes.c_void_p(address + 8 * Field.MUTEX), None)
    _libc.pthread_cond_init(ctypes.c_void_p(address + 8 * Field.CONDITION), None)
    for _ in range(threads - 1):
        # A worker that cannot be started is no error: the others take its tasks.
        handle = ctypes.c_void_p()
        _libc.pthread_create(
            ctypes.byref(handle), None, ctypes.c_void_p(jit.address(Worker())), ctypes.c_void_p(address)
        )
    return address
