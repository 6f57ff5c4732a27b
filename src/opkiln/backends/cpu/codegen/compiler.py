"""From a routine's description to its machine code, by way of LLVM or the cache."""

from collections.abc import Callable, Iterable
from functools import cache

import llvmlite.binding as llvm
from llvmlite import ir

from opkiln.backends.cpu.codegen import cache as disk
from opkiln.backends.cpu.codegen.emitter import Emitter, Routine
from opkiln.backends.cpu.runtime import linker
from opkiln.backends.cpu.runtime.llvm_lock import using_llvm
from opkiln.backends.cpu.runtime.plan import MachineCode
from opkiln.backends.cpu.target import Target

_in_memory: dict[Target, dict[Routine, MachineCode]] = {}


def compile_routines(
    routines: Iterable[Routine], target: Target, on_compile: Callable[[int, int], None] | None = None
) -> dict[Routine, MachineCode]:
    """Their code and that of their callees, callees first. `on_compile` is told (done, total)."""
    known = _in_memory.setdefault(target, {})
    ordered = _with_callees(routines)
    keys = {routine: _key(routine, target) for routine in ordered if routine not in known}
    cached = {routine: disk.read(key) for routine, key in keys.items()}
    done, total = 0, list(cached.values()).count(None)
    for routine, key in keys.items():
        object_file = cached[routine]
        if object_file is None:
            with using_llvm():
                object_file = _machine(target).emit_object(_module(routine, target))
                disk.write(key, object_file)
        known[routine] = MachineCode(key, object_file, tuple(known[x].key for x in routine.callees()))
        if cached[routine] is None and on_compile:
            done += 1
            on_compile(done, total)
    return {routine: known[routine] for routine in ordered}


def address_of(routine: Routine, target: Target) -> int:
    """Compiles and links one routine, for calling outside any plan."""
    code = compile_routines([routine], target)
    linker.link(code.values())
    return linker.address(code[routine].key)


def llvm_ir(routine: Routine, target: Target) -> str:
    with using_llvm():
        return str(_module(routine, target))


def assembly(routine: Routine, target: Target) -> str:
    """The routine's instructions, for any target and on any machine."""
    with using_llvm():
        return _machine(target).emit_assembly(_module(routine, target))


def _with_callees(routines: Iterable[Routine]) -> list[Routine]:
    ordered: dict[Routine, None] = {}
    for routine in dict.fromkeys(routines):
        ordered |= dict.fromkeys([*_with_callees(routine.callees()), routine])
    return list(ordered)


def _key(routine: Routine, target: Target) -> str:
    return disk.key(f"{target.triple} {target.cpu} {sorted(target.features)} {routine!r}")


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
    emitter = Emitter(source, linker.ENTRY_SYMBOL, routine, target)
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
