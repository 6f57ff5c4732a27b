"""Steps as bytecode for the native loop. Every dim and address becomes a slot, computed once."""

import array
from collections.abc import Callable
from dataclasses import dataclass, field

from opkiln.backends.common.scheduling.buffers import Buffer, Storage, Strided
from opkiln.backends.common.scheduling.steps import (
    Check,
    HostCall,
    LoopEnd,
    LoopStart,
    ReadDims,
    Stage,
    Step,
    WriteDims,
)
from opkiln.backends.cpu.assembly.interpreter import INSTRUCTION, RESERVED_SLOTS, Opcode
from opkiln.backends.cpu.codegen.emitter import Routine
from opkiln.backends.cpu.kernels.launch import Launch
from opkiln.backends.cpu.runtime.huge_dims import saturated
from opkiln.graph import Dim, Expr, Guard, dims
from opkiln.graph.dims import Atom, Opaque
from opkiln.system.memory import CACHE_LINE

_DATA_POINTER = object.__basicsize__
"""Where an ndarray keeps the address of its elements. Reading it natively saves a microsecond a tensor."""

_CYCLES_PER_TASK = 6000
"""Handing work to another core costs about a microsecond, so a task should last a few."""
_TASKS_PER_THREAD = 8
_MIN_THREADED_CYCLES = 300_000
"""A shorter plan runs on one thread: its data would spend longer moving between cores than being used."""

_FUNCTIONS = {"floordiv": Opcode.FLOORDIV, "min": Opcode.MIN, "max": Opcode.MAX, "add": Opcode.ADD}


@dataclass
class Allocation:
    """Asks Python for a stage's arena and results."""

    stage: int
    size: int
    address: int
    results: list[tuple[Buffer, list[int]]]
    buffer_sizes: list[tuple[Buffer, int]]


@dataclass
class Stop:
    """Why the native loop may return at an instruction."""

    reason: Launch | HostCall | Allocation | Guard | LoopEnd | None
    """None at the end of the plan."""
    resume: int
    slots: dict[Dim, int] = field(default_factory=dict)
    """For a host call, where the dims that it needs are."""


@dataclass
class Bytecode:
    code: array.array
    slots: array.array
    stops: dict[int, Stop]
    symbols: dict[Atom, int]
    objects: dict[Buffer, int]
    """The slots that take the `id` of each argument and result."""
    offsets: dict[Buffer, tuple[int, int]]
    """For an arena buffer, its stage and the slot with its offset."""
    huge: dict[int, int] = field(default_factory=dict)
    """By slot, the constants that are beyond 64 bits."""


def assemble(steps: list[Step], threads: int, address_of: Callable[[Routine], int]) -> Bytecode:
    assembler = _Assembler(threads, address_of, _total_cycles(steps))
    for step in steps:
        assembler.add(step)
    return assembler.finish()


def _total_cycles(steps: list[Step]) -> Dim:
    """Of the whole plan, if the inputs' shapes decide that."""
    total = dims.total(step.cycles for step in steps if isinstance(step, Launch))
    late = (symbol for step in steps for symbol in step.binds)
    return total if dims.symbols(total).isdisjoint(late) else _MIN_THREADED_CYCLES


class _Assembler:
    def __init__(self, threads: int, address_of: Callable[[Routine], int], total_cycles: Dim) -> None:
        self.threads, self.address_of = threads, address_of
        self._is_threaded = dims.minimum(total_cycles // _MIN_THREADED_CYCLES, 1)
        self.out = Bytecode(array.array("q"), array.array("q", [0] * RESERVED_SLOTS), {}, {}, {}, {})
        self._numbers: dict[int, int] = {}
        self._computed: dict[object, int] = {}
        self._arenas: list[int] = []
        self._argument_lists: list[tuple[int, list[int]]] = []
        self._loops: list[tuple[int, int, list[int], int]] = []

    @property
    def here(self) -> int:
        return len(self.out.code) // INSTRUCTION

    def finish(self) -> Bytecode:
        self._stop(None, Opcode.YIELD)
        code = self.out.code
        for call, slots in self._argument_lists:
            code[call * INSTRUCTION + 3] = len(code)
            code.extend(slots)
        return self.out

    def add(self, step: Step) -> None:
        match step:
            case Launch():
                self._launch(step)
            case HostCall(node, inputs):
                shapes = [] if node.op.binds else [x.shape for x in node.outputs]
                shapes += [(x.offset, *x.shape, *x.strides) for x in inputs]
                needed = [*node.op.symbolic_dims(), *(dim for shape in shapes for dim in shape)]
                slots = {dim: self._dim(dim) for dim in needed}
                self._stop(step, Opcode.YIELD).slots = slots
                for symbol in node.op.binds:
                    self._atom(symbol)
            case WriteDims(elements, target):
                for index, element in enumerate(elements):
                    self._emit(Opcode.STORE, self._dim(element), self._address(target), 8 * index)
            case ReadDims(symbols, source):
                for index, symbol in enumerate(symbols):
                    self._emit(Opcode.LOAD, self._atom(symbol), self._address(source), 8 * index)
            case Check(guards):
                for guard in guards:
                    self._guard(guard)
            case Stage():
                self._stage(step)
            case LoopStart():
                self._start_loop(step)
            case LoopEnd():
                counter, top, exits, known_before = self._loops.pop()
                while len(self._computed) > known_before:  # the body may never run
                    self._computed.popitem()
                self._emit(Opcode.ADD, counter, counter, self._dim(1))
                self._stop(step, Opcode.REPEAT, 0, 0, top).resume = top
                for jump in exits:
                    self.out.code[jump * INSTRUCTION + 3] = self.here

    def _launch(self, launch: Launch) -> None:
        slots = [
            self._address(x) if isinstance(x, Strided) else self._dim(x) for x in launch.flat_arguments()
        ]
        tasks = self._compute(Opcode.MIN, self._wanted_tasks(launch.cycles), self._dim(launch.units))
        self._argument_lists.append((self.here, slots))
        self._stop(launch, Opcode.CALL, self._dim(self.address_of(launch.entry)), tasks)

    def _wanted_tasks(self, cycles: Dim) -> int:
        """Beyond one for each thread, a multiple of the threads, so that their own ranges are even."""
        one, threads = self._dim(1), self._dim(self.threads)
        if self.threads == 1 or self._is_threaded == 0:
            return one
        worth = self._compute(Opcode.FLOORDIV, self._dim(cycles), self._dim(_CYCLES_PER_TASK))
        worth = self._compute(Opcode.MUL, worth, self._dim(self._is_threaded))
        rounds = self._compute(
            Opcode.MIN, self._compute(Opcode.FLOORDIV, worth, threads), self._dim(_TASKS_PER_THREAD)
        )
        few = self._compute(Opcode.MIN, self._compute(Opcode.MAX, worth, one), threads)
        return self._compute(Opcode.MAX, few, self._compute(Opcode.MUL, rounds, threads))

    def _guard(self, guard: Guard) -> None:
        value, zero, minus_one = self._dim(guard.dim), self._dim(0), self._dim(-1)
        if guard.relation == "==":
            self._emit(Opcode.JUMP_IF_EQUAL, value, zero, self.here + 2)
        elif guard.relation == ">=":
            self._emit(Opcode.JUMP_IF_LESS, minus_one, value, self.here + 2)
        else:
            self._emit(Opcode.JUMP_IF_LESS, zero, value, self.here + 3)
            self._emit(Opcode.JUMP_IF_LESS, value, zero, self.here + 2)
        self._stop(guard, Opcode.YIELD)

    def _stage(self, stage: Stage) -> None:
        number, end, line = len(self._arenas), self._dim(0), self._dim(CACHE_LINE)
        sizes = []
        for region in stage.regions:
            largest = self._dim(0)
            for buffer in region:
                self.out.offsets[buffer] = number, end
                sizes.append((buffer, self._dim(buffer.bytes)))
            for size in dict.fromkeys(size for _, size in sizes[-len(region) :]):
                largest = self._compute(Opcode.MAX, largest, size)
            # A whole spare line also keeps buffers of equal size from sharing their cache sets.
            lines = self._compute(Opcode.ADD, self._compute(Opcode.FLOORDIV, largest, line), self._dim(2))
            end = self._compute(Opcode.ADD, end, self._compute(Opcode.MUL, lines, line))
        results = [(buffer, [self._dim(dim) for dim in buffer.type.shape]) for buffer in stage.results]
        sizes += [(buffer, self._dim(buffer.bytes)) for buffer in stage.results]
        for buffer in stage.results:
            self._object(buffer)
        self._arenas.append(self._new_slot())
        self._stop(Allocation(number, end, self._arenas[-1], results, sizes), Opcode.YIELD)

    def _start_loop(self, step: LoopStart) -> None:
        counter, zero, go_on = self._atom(step.counter), self._dim(0), self._new_slot()
        trips, flag = self._dim(step.trips), self._address(step.condition)
        self._emit(Opcode.ADD, counter, zero, zero)
        top = self.here
        self._emit(Opcode.JUMP_IF_EQUAL, counter, trips)
        self._emit(Opcode.LOAD_BYTE, go_on, flag)
        self._emit(Opcode.JUMP_IF_EQUAL, go_on, zero)
        self._loops.append((counter, top, [top, top + 2], len(self._computed)))

    def _address(self, x: Strided) -> int:
        buffer = x.buffer
        if buffer.storage == Storage.CONSTANT:
            start = self._dim(buffer.array.ctypes.data)
        elif buffer.storage == Storage.ARENA:
            stage, offset = self.out.offsets[buffer]
            start = self._compute(Opcode.ADD, self._arenas[stage], offset)
        else:
            start = self._compute(Opcode.LOAD, self._object(buffer.predecessor or buffer), _DATA_POINTER)
        return (
            start
            if x.offset == 0
            else self._compute(Opcode.ADD, start, self._dim(x.offset * x.dtype.itemsize))
        )

    def _object(self, buffer: Buffer) -> int:
        return self.out.objects.get(buffer) or self.out.objects.setdefault(buffer, self._new_slot())

    def _dim(self, dim: Dim) -> int:
        if not isinstance(dim, Expr):
            return self._number(int(dim))
        if dim not in self._computed:
            for atom in dims.innermost_first(dim, self._computed.__contains__):  # keeps the recursion shallow
                self._atom(atom)
            total = None
            for monomial, coefficient in dims.terms(dim).items():
                factors = [self._atom(atom) for atom in monomial]
                if coefficient != 1 or not factors:
                    factors.append(self._number(coefficient))
                term = factors.pop(0)
                for factor in factors:
                    term = self._compute(Opcode.MUL, term, factor)
                total = term if total is None else self._compute(Opcode.ADD, total, term)
            assert total is not None
            self._computed[dim] = total
        return self._computed[dim]

    def _number(self, number: int) -> int:
        if number not in self._numbers:
            self._numbers[number] = slot = self._new_slot(saturated(number))
            if saturated(number) != number:
                self.out.huge[slot] = number
        return self._numbers[number]

    def _atom(self, atom: Atom) -> int:
        if not isinstance(atom, Opaque):
            return self.out.symbols.get(atom) or self.out.symbols.setdefault(atom, self._new_slot())
        if atom not in self._computed:
            operands = self._dim(atom.left), self._dim(atom.right)
            self._computed[atom] = self._compute(_FUNCTIONS[atom.function], *operands)
        return self._computed[atom]

    def _compute(self, opcode: Opcode, b: int, c: int) -> int:
        if (opcode, b, c) not in self._computed:
            self._computed[opcode, b, c] = slot = self._new_slot()
            self._emit(opcode, slot, b, c)
        return self._computed[opcode, b, c]

    def _new_slot(self, value: int = 0) -> int:
        self.out.slots.append(value)
        return len(self.out.slots) - 1

    def _emit(self, opcode: Opcode, a: int = 0, b: int = 0, c: int = 0) -> None:
        self.out.code.extend((opcode, a, b, c))

    def _stop(
        self, reason: Launch | HostCall | Allocation | Guard | LoopEnd | None, opcode: Opcode, *operands: int
    ) -> Stop:
        self.out.stops[self.here] = stop = Stop(reason, self.here + 1)
        self._emit(opcode, *operands)
        return stop
