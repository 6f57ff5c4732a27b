"""Compiling a graph for the CPU."""

import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from opkiln import passes
from opkiln.backends.common.constants import ConstantStore, FoldedConstant
from opkiln.backends.common.plan import Backend, BackendOptions, Plan
from opkiln.backends.common.scheduling.arena import arena_bytes
from opkiln.backends.common.scheduling.schedule import schedule
from opkiln.backends.common.solvers import Convolution, Solver
from opkiln.backends.cpu.assembly.assemble import assemble
from opkiln.backends.cpu.dump import dump
from opkiln.backends.cpu.kernels.launch import Launch
from opkiln.backends.cpu.kernels.selection import CpuKernels
from opkiln.backends.cpu.lowering.legalize import legalize
from opkiln.backends.cpu.lowering.solvers import SOLVERS, guess
from opkiln.backends.cpu.runtime.binding import BoundPlan
from opkiln.backends.cpu.runtime.frame import Arenas
from opkiln.backends.cpu.target import host_target, processor_model
from opkiln.graph import Graph, Value
from opkiln.graph.evaluate import evaluate
from opkiln.system.cpus import usable_cpus


class CpuBackend(Backend):
    solvers = SOLVERS

    def __init__(self, options: BackendOptions) -> None:
        super().__init__(options)
        self.target = host_target()
        self.threads = options.threads or usable_cpus()
        self.kernels = CpuKernels(self.target, self.threads)
        self.constants = ConstantStore()
        self.idle_arenas: list[Arenas] = []

    def compile(self, graph: Graph) -> Plan:
        return CompiledPlan(self._legal(graph), self)

    def workspace(self, graph: Graph) -> int:
        return arena_bytes(schedule(self._legal(graph), self.kernels, evaluate).steps)

    @cached_property
    def processor(self) -> str:
        return f"{processor_model()} {self.target.name} x{self.threads}"

    def guess_solver(self, conv: Convolution) -> Solver:
        return guess(conv if self.options.optimize else replace(conv, needs_exact=True))

    def _legal(self, graph: Graph) -> Graph:
        optimized = passes.optimize(graph, self.options.optimize)
        return legalize(optimized, self.target, lambda conv: SOLVERS[self.choose_solver(conv).name])


class CompiledPlan(BoundPlan, Plan):
    """A plan in the process that made it, which also knows its graph and shares its constants."""

    def __init__(self, graph: Graph, backend: CpuBackend) -> None:
        self.graph = graph
        self._folded: dict[Value, FoldedConstant] = {}
        scheduled = schedule(graph, backend.kernels, lambda x: backend.constants.fold(x, self._folded))
        on_compile = backend.options.on_compile
        plan, bodies = assemble(scheduled, graph.signature, backend.target, backend.threads, on_compile)
        super().__init__(plan, bodies, backend.idle_arenas)
        if folder := os.environ.get("OPKILN_DUMP_DIR"):
            kernels = [step.routine for step in scheduled.steps if isinstance(step, Launch)]
            dump(Path(folder), graph, plan, kernels, backend.target)
