"""What the kernels that multiply through microkernels share."""

from dataclasses import dataclass
from functools import partial

from opkiln.backends.cpu.codegen.emitter import Emitter, Routine
from opkiln.backends.cpu.codegen.kernel import Arguments, Kernel
from opkiln.backends.cpu.kernels.epilogue import Epilogue, EpilogueEmitter
from opkiln.backends.cpu.microkernels.base import Microkernel


@dataclass(frozen=True)
class ProductKernel(Kernel):
    epilogue: Epilogue
    stores_each_element_once = True

    def microkernels(self) -> tuple[Microkernel, ...]:
        raise NotImplementedError

    def emit_task(self, k: Emitter, args: Arguments, epilogue: EpilogueEmitter) -> None:
        """The loop nest. The microkernels are set up around it."""
        raise NotImplementedError

    def callees(self) -> tuple[Routine, ...]:
        return tuple(routine for micro in self.microkernels() for routine in micro.routines())

    def emit(self, k: Emitter, args: Arguments) -> None:
        for micro in self.microkernels():
            micro.set_up(k)
            k.on_return.append(partial(micro.tear_down, k))
        self.emit_task(k, args, EpilogueEmitter(self.epilogue, k, args))
