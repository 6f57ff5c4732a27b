"""Compiling a graph for the CPU, and the plan that comes of it."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from opkiln import passes
from opkiln.backends.common.constants import ConstantStore, FoldedConstant
from opkiln.backends.common.plan import Backend, BackendOptions, Plan, StepProfile
from opkiln.backends.common.scheduling.arena import add_stages, arena_bytes
from opkiln.backends.common.scheduling.schedule import schedule
from opkiln.backends.common.scheduling.steps import HostCall
from opkiln.backends.common.solvers import Convolution, Solver
from opkiln.backends.cpu.assembly.assemble import assemble
from opkiln.backends.cpu.assembly.interpreter import TIMES, Interpreter
from opkiln.backends.cpu.assembly.work_stealing import Worker
from opkiln.backends.cpu.codegen.jit import jit_for
from opkiln.backends.cpu.kernels.launch import Launch
from opkiln.backends.cpu.kernels.selection import CpuKernels
from opkiln.backends.cpu.lowering.legalize import legalize
from opkiln.backends.cpu.lowering.solvers import SOLVERS, guess
from opkiln.backends.cpu.runtime.frame import Arenas, Frame, Machine
from opkiln.backends.cpu.runtime.pool import pool_address
from opkiln.backends.cpu.target import host_target, processor_model
from opkiln.graph import Dim, Graph, Value, dims
from opkiln.graph.evaluate import evaluate
from opkiln.system.cpus import usable_cpus

_INTERPRETER = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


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
        return CpuPlan(self._legal(graph), self)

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


class CpuPlan(Plan):
    def __init__(self, graph: Graph, backend: CpuBackend) -> None:
        self.graph = graph
        self._folded: dict[Value, FoldedConstant] = {}
        self._schedule = schedule(graph, backend.kernels, lambda x: backend.constants.fold(x, self._folded))
        launches = [step for step in self._schedule.steps if isinstance(step, Launch)]
        jit = jit_for(backend.target)
        jit.load(
            [Interpreter(), Worker(), *(launch.entry for launch in launches)], backend.options.on_compile
        )
        self._bytecode = assemble(add_stages(self._schedule.steps), backend.threads, jit.address)
        interpret, pool = (
            _INTERPRETER(jit.address(Interpreter())),
            partial(pool_address, backend.threads, jit),
        )
        self._machine = Machine(interpret, pool, backend.idle_arenas)
        self._idle_frames: list[Frame] = []

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        try:
            frame = self._idle_frames.pop()
        except IndexError:
            frame = self._new_frame()
        try:
            return frame.run(arguments)
        finally:
            self._idle_frames.append(frame)

    def profile(self, arguments: Sequence[Any], runs: int) -> list[StepProfile]:
        frame, nanoseconds = self._new_frame(), np.zeros(len(self._bytecode.code), np.int64)
        frame.slots[TIMES], frame.host_seconds = nanoseconds.ctypes.data, {}
        for _ in range(runs):
            frame.run(arguments)
        dim_value = dims.Substitution(
            {symbol: frame.slots[slot] for symbol, slot in self._bytecode.symbols.items()}
        )

        def number(dim: Dim) -> int:
            return dims.example(dim_value(dim))

        profile = []
        for instruction, stop in self._bytecode.stops.items():
            if isinstance(step := stop.reason, Launch):
                profile.append(step.profile(float(nanoseconds[instruction]) / 1e9 / runs, number))
            elif isinstance(step, HostCall):
                profile.append(step.profile(frame.host_seconds.get(step, 0) / runs, number))
        return profile

    def _new_frame(self) -> Frame:
        return Frame(self.graph, self._schedule, self._bytecode, self._machine)
