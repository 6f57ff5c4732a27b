"""One call of a plan: its slots and memory, and what Python does when the native loop stops."""

import array
import copy
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opkiln import ops
from opkiln.backends.common.arithmetic import convert
from opkiln.backends.common.plan import bind_inputs
from opkiln.backends.common.scheduling.buffers import Buffer, Storage, Strided
from opkiln.backends.common.scheduling.schedule import Schedule
from opkiln.backends.common.scheduling.steps import HostCall, LoopEnd
from opkiln.backends.cpu.assembly.assemble import Allocation, Bytecode, Stop
from opkiln.backends.cpu.assembly.interpreter import INSTRUCTION, POOL
from opkiln.backends.cpu.codegen.kernel import FAULT, FAULT_VALUE
from opkiln.backends.cpu.kernels.launch import Launch
from opkiln.backends.cpu.runtime.huge_dims import ExactSlots
from opkiln.errors import InputError, OpkilnError, ResourceError
from opkiln.graph import Dim, DType, Graph, GuardFailed, dtypes
from opkiln.graph.evaluate import run_node
from opkiln.system import interrupts
from opkiln.system.memory import aligned_empty, memory_limit

Arenas = dict[int, tuple[np.ndarray, int]]
"""By stage: the memory and its address. They pass from call to call, and from plan to plan."""

Result = tuple[Buffer, int, tuple[int, ...], DType]
"""An array to allocate: its buffer, the slot for its `id`, its shape and its type."""

_RESULT = Storage.RESULT  # looking a member up in its enum is slow
new_result = np.empty


class Machine(NamedTuple):
    """What the frames of a session share."""

    interpret: Callable[[int, int, int], int]
    pool_address: Callable[[], int]
    idle_arenas: list[Arenas]


class Frame:
    def __init__(self, graph: Graph, schedule: Schedule, bytecode: Bytecode, machine: Machine) -> None:
        self.slots = array.array("q", bytecode.slots)
        self._exact = ExactSlots(self.slots, bytecode.huge)
        self.host_seconds: dict[HostCall, float] | None = None
        """Filled in while profiling."""
        self._graph, self._bytecode = graph, bytecode
        self._pool_address, self._idle_arenas = machine.pool_address, machine.idle_arenas
        self._interpret = partial(
            machine.interpret, bytecode.code.buffer_info()[0], self.slots.buffer_info()[0]
        )
        self._inputs = [(buffer, bytecode.objects.get(buffer, 0)) for buffer in schedule.inputs]
        self._outputs = schedule.outputs
        self._shapes: list[Any] | None = None
        self._entered: Stop
        """Where the dims for `_shapes` are all computed, and a call with those shapes can start."""
        self._first_results: list[Result]

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        slots = self.slots
        objects: dict[Buffer, Any] = {}
        shapes = [getattr(x, "shape", None) for x in arguments]
        if shapes != self._shapes:
            self._enter(arguments, shapes)
        for (buffer, slot), argument in zip(self._inputs, arguments):  # noqa: B905 (strict costs 0.2 us)
            if type(argument) is np.ndarray and not argument.flags.c_contiguous:
                argument = np.ascontiguousarray(argument)
            if slot:
                slots[slot] = id(argument)
            objects[buffer] = argument
        slots[POOL] = self._pool_address()
        slots[FAULT] = 0  # the call before may have been interrupted before it could report one
        try:
            arenas = self._idle_arenas.pop()
        except IndexError:
            arenas = {}
        try:
            stop = self._entered
            while (reason := stop.reason) is not None:
                if type(reason) is Allocation:
                    self._allocate(
                        reason,
                        self._results(reason) if reason.stage else self._first_results,
                        objects,
                        arenas,
                    )
                elif isinstance(reason, HostCall):
                    self._call_host(reason, stop.slots, objects, arenas)
                elif isinstance(reason, LoopEnd):
                    interrupts.poll()
                else:
                    raise self._fault(reason) if isinstance(reason, Launch) else GuardFailed
                stop = self._run_from(stop.resume)
        finally:
            self._idle_arenas.append(arenas)
        return [objects[x] if x.storage is _RESULT else _other_output(x, objects) for x in self._outputs]

    def _run_from(self, instruction: int) -> Stop:
        stops, code = self._bytecode.stops, self._bytecode.code
        while (instruction := self._interpret(instruction)) not in stops:
            self._exact.execute(code[instruction * INSTRUCTION : (instruction + 1) * INSTRUCTION])
            instruction += 1
            interrupts.poll()
        return stops[instruction]

    def _enter(self, arguments: Sequence[Any], shapes: list[Any]) -> None:
        self._shapes = None
        for symbol, value in bind_inputs(self._graph, arguments).items():
            if slot := self._bytecode.symbols.get(symbol):
                self.slots[slot] = value
        self._entered = self._run_from(0)
        if isinstance(self._entered.reason, Allocation):
            self._first_results = self._results(self._entered.reason)
        self._shapes = shapes

    def _results(self, allocation: Allocation) -> list[Result]:
        slots = self.slots
        results = [
            (buffer, self._bytecode.objects[buffer], tuple([slots[dim] for dim in shape]), buffer.type.dtype)
            for buffer, shape in allocation.results
        ]
        sizes = (math.prod(shape) * dtype.itemsize for _, _, shape, dtype in results)
        if slots[allocation.size] + sum(sizes) > memory_limit():
            raise self._out_of_memory(allocation)
        return results

    def _allocate(
        self, allocation: Allocation, results: list[Result], objects: dict[Buffer, Any], arenas: Arenas
    ) -> None:
        slots, stage = self.slots, allocation.stage
        try:
            if stage not in arenas or len(arenas[stage][0]) < slots[allocation.size]:
                arenas.pop(stage, None)
                memory = aligned_empty((slots[allocation.size],), dtypes.uint8)
                arenas[stage] = memory, memory.ctypes.data
            slots[allocation.address] = arenas[stage][1]
            for buffer, slot, shape, dtype in results:
                objects[buffer] = result = new_result(shape, dtype)
                slots[slot] = id(result)
        except (MemoryError, ValueError):  # NumPy's ValueError is for a size beyond 64 bits
            raise self._out_of_memory(allocation) from None

    def _out_of_memory(self, allocation: Allocation) -> OpkilnError:
        buffer, slot = max(allocation.buffer_sizes, key=lambda entry: self._exact[entry[1]])
        message = f"the result needs {self._exact[slot]:,} bytes, and this machine has {memory_limit():,}"
        return ResourceError(message).at(buffer.source)

    def _call_host(
        self, call: HostCall, where: dict[Dim, int], objects: dict[Buffer, Any], arenas: Arenas
    ) -> None:
        slots, node, start = self.slots, call.node, time.perf_counter()

        def dim_value(dim: Dim) -> int:
            return dim if isinstance(dim, int) else self._exact[where[dim]]

        inputs = [self._as_array(x, dim_value, objects, arenas) for x in call.inputs]
        if isinstance(node.op, ops.Host):  # it may keep them, in a sequence say
            inputs = [
                x.copy() if at.buffer.storage in (Storage.ARENA, Storage.RESULT) else x
                for x, at in zip(inputs, call.inputs, strict=True)
            ]
        results = run_node(node, inputs, dim_value)
        for buffer, result in zip(call.outputs, results, strict=True):
            if buffer.type.dtype != dtypes.opaque:
                result = np.array(result, order="C", copy=None if result.flags.owndata else True)
            objects[buffer] = result
            if slot := self._bytecode.objects.get(buffer):
                slots[slot] = id(result)
        for symbol, value in zip(node.op.binds, node.op.bound_values(inputs, results), strict=True):
            slots[self._bytecode.symbols[symbol]] = value
        if self.host_seconds is not None:
            self.host_seconds[call] = self.host_seconds.get(call, 0) + time.perf_counter() - start

    def _as_array(
        self, x: Strided, dim_value: Callable[[Dim], int], objects: dict[Buffer, Any], arenas: Arenas
    ) -> Any:
        buffer, itemsize = x.buffer, x.dtype.itemsize
        if buffer.storage is Storage.ARENA:
            stage, slot = self._bytecode.offsets[buffer]
            memory, start = arenas[stage][0], self.slots[slot]
        else:
            whole = objects.get(buffer, buffer.array)
            if not convert.moves(x.dtype):
                return whole
            memory, start = whole.reshape(-1).view(np.uint8), 0
        shape = [dim_value(dim) for dim in x.shape]
        if 0 in shape:
            return np.empty(shape, x.dtype)
        strides = [dim_value(stride) * itemsize for stride in x.strides]
        return np.ndarray(shape, x.dtype, memory, start + dim_value(x.offset) * itemsize, strides)

    def _fault(self, launch: Launch) -> OpkilnError:
        message, source = launch.faults[self.slots[FAULT] - 1]
        return InputError(message.replace("{}", str(self.slots[FAULT_VALUE]))).at(source)


def _other_output(buffer: Buffer, objects: dict[Buffer, Any]) -> Any:
    return objects[buffer.predecessor] if buffer.predecessor else copy.copy(objects.get(buffer, buffer.array))
