"""From object code to an address in this process. Code stays loaded: other threads may be running it."""

import itertools
from collections.abc import Iterable
from functools import cache

import llvmlite.binding as llvm

from opkiln.backends.cpu.runtime.llvm_lock import using_llvm
from opkiln.backends.cpu.runtime.plan import MachineCode

ENTRY_SYMBOL = "routine"

_addresses: dict[str, int] = {}
_library_numbers = itertools.count()


def callee_symbol(position: int) -> str:
    return f"callee{position}"


def link(routines: Iterable[MachineCode]) -> None:
    """Loads those that are not loaded yet. Each must come after its callees."""
    if missing := [routine for routine in routines if routine.key not in _addresses]:
        with using_llvm():
            for routine in missing:
                if routine.key not in _addresses:  # another thread may have come first
                    _addresses[routine.key] = _link(routine)


def address(key: str) -> int:
    return _addresses[key]


@cache
def host_features() -> frozenset[str]:
    with using_llvm():
        triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    present = {name for name, enabled in features.items() if enabled}
    if not triple.startswith("x86_64"):
        present.add("neon")  # part of every AArch64, and not always listed
    return frozenset(present)


def _link(routine: MachineCode) -> int:
    library = llvm.JITLibraryBuilder().add_object_img(routine.object_file).add_current_process()
    for position, callee in enumerate(routine.callees):
        library.import_symbol(callee_symbol(position), _addresses[callee])
    tracker = library.export_symbol(ENTRY_SYMBOL).link(_engine(), f"library{next(_library_numbers)}")
    tracker.detach()  # closing it would unload the code
    return tracker[ENTRY_SYMBOL]


@cache
def _engine() -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The default linker maps code and constants apart, and aborts if 2 GB come to lie between them.
    engine = llvm.create_lljit_compiler(use_jit_link=True)
    engine.close = lambda: None  # workers may still spin in its code while Python exits
    return engine
