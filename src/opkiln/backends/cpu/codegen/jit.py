"""From a routine's description to its address in this process."""

import itertools
from collections.abc import Callable, Iterable
from functools import cache

import llvmlite.binding as llvm
from llvmlite import ir

from opkiln.backends.cpu.codegen import cache as disk
from opkiln.backends.cpu.codegen.emitter import Emitter, Routine, callee_symbol
from opkiln.backends.cpu.runtime.llvm_lock import using_llvm
from opkiln.backends.cpu.target import Target

_SYMBOL = "routine"


@cache
def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = [f"+{feature}" for feature in sorted(target.features)]
    if target.vector_bytes == 64:
        features.append("-prefer-256-bit")
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=",".join(features), opt=2, reloc="pic", codemodel="small"
    )


def _module(routine: Routine, target: Target) -> llvm.ModuleRef:
    source = ir.Module()
    source.triple, source.data_layout = target.triple, str(_machine(target).target_data)
    emitter = Emitter(source, _SYMBOL, routine, target)
    routine.define(emitter)
    emitter.finish()
    module = llvm.parse_assembly(str(source))
    module.verify()
    # Kernels arrive vectorised and unrolled, so they only need their variables put in registers.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_new_gvn_pass()
    passes.add_aggressive_dce_pass()
    passes.run(module, llvm.create_pass_builder(_machine(target), llvm.create_pipeline_tuning_options(0)))
    return module


def assembly(routine: Routine, target: Target) -> str:
    """The routine's instructions, for any target and on any machine."""
    with using_llvm():
        return _machine(target).emit_assembly(_module(routine, target))


class Jit:
    """The routines loaded for one target. They stay loaded: other threads may be running them."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.compiled = 0
        """How many routines were not in the disk cache."""
        _machine(target)
        # The default linker maps code and constants apart, and aborts if 2 GB come to lie between them.
        self._engine = llvm.create_lljit_compiler(use_jit_link=True)
        self._engine.close = lambda: None  # workers may still spin in its code while the interpreter exits
        self._addresses: dict[Routine, int] = {}
        self._library_numbers = itertools.count()

    def address(self, routine: Routine) -> int:
        if routine not in self._addresses:
            self.load([routine])
        return self._addresses[routine]

    def load(self, routines: Iterable[Routine], on_compile: Callable[[int, int], None] | None = None) -> None:
        keys: dict[Routine, str] = {}
        for routine in routines:
            self._collect(routine, keys)
        cached = {routine: disk.read(key) for routine, key in keys.items()}
        done, total = 0, list(cached.values()).count(None)
        for routine, code in cached.items():
            with using_llvm():
                if routine not in self._addresses:  # another thread may have come first
                    self._link(routine, code or self._compile(routine, keys[routine]))
            if code is None and on_compile:
                done += 1
                on_compile(done, total)

    def _compile(self, routine: Routine, key: str) -> bytes:
        code = _machine(self.target).emit_object(_module(routine, self.target))
        disk.write(key, code)
        self.compiled += 1
        return code

    def _link(self, routine: Routine, code: bytes) -> None:
        library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for position, callee in enumerate(routine.callees()):
            library.import_symbol(callee_symbol(position), self._addresses[callee])
        tracker = library.export_symbol(_SYMBOL).link(self._engine, f"library{next(self._library_numbers)}")
        tracker.detach()  # closing it would unload the code
        self._addresses[routine] = tracker[_SYMBOL]

    def _collect(self, routine: Routine, keys: dict[Routine, str]) -> None:
        """Add the cache keys of what is not loaded yet, callees first."""
        if routine not in self._addresses and routine not in keys:
            for callee in routine.callees():
                self._collect(callee, keys)
            target = self.target
            keys[routine] = disk.key(f"{target.triple} {target.cpu} {sorted(target.features)} {routine!r}")


_jits: dict[Target, Jit] = {}


def jit_for(target: Target) -> Jit:
    if target not in _jits:
        with using_llvm():
            _jits[target] = _jits.get(target) or Jit(target)
    return _jits[target]
