"""For a machine with a GPU: the conformance suite, then our speed beside eager PyTorch. Under 10 minutes.

python -m benchmarks.gpu [--only PART...] [--table fp8-problems.tsv]

It downloads nothing: the models have the published shapes and random weights. With TRITON_INTERPRET=1
it rehearses every part at a tiny size on the CPU, and its times mean nothing.
"""

import argparse
import contextlib
import itertools
import math
import random
import statistics
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import transformers

import opkiln
from benchmarks import exports
from benchmarks.convolution import PROBLEMS
from opkiln import conv, ops
from opkiln.backends.gpu.opening import open_device
from opkiln.conformance import Status, find_adapter, read_cases, run_cases
from opkiln.conv.driver.sources import read_file
from opkiln.graph import Value, dtypes
from opkiln.ops.state import replacing
from opkiln.optim import LAMB, Clock
from opkiln.session.devices import adopt
from opkiln.session.inference import make_backend
from opkiln.session.program import Program
from opkiln.system.cpus import usable_cpus

SECONDS = {"conformance": 200, "models": 170, "lamb": 30, "fp8": 90}
"""After this, a part starts nothing new."""
TABLE = Path(__file__).resolve().parents[2] / "shared/conv/fp8-problems.tsv"


class Bench:
    def __init__(self, table: Path) -> None:
        self.device, self.table = open_device(), table
        self.rehearses = self.device.chip.vendor == "interpreter"
        self.place = "cpu" if self.rehearses else "cuda"
        self.failed = False

    def ours(self, tensor: torch.Tensor) -> Any:
        """The tensor as opkiln takes it: by DLPack, or in a rehearsal as an array."""
        if not self.rehearses:
            return tensor
        dtype = str(tensor.dtype).removeprefix("torch.")
        return self.device.upload(tensor.contiguous().view(torch.uint8).numpy().view(dtype))

    def seconds(self, call: Callable[[], object]) -> float:
        """The median call, to the end of its work on the GPU. The first three compile and record."""
        times: list[float] = []
        while len(times) < 4 or (not self.rehearses and len(times) < 200 and sum(times[3:]) < 0.3):
            start = time.perf_counter()
            call()
            self.device.wait()
            times.append(time.perf_counter() - start)
        return statistics.median(times[3:])

    def conformance(self) -> Iterator[str]:
        cases, counts = read_cases(["builtin"], with_variants=False), Counter[Status]()
        random.Random(0).shuffle(cases)  # so that a run that is cut short is a fair sample
        chosen = cases[:40] if self.rehearses else cases
        results = run_cases(chosen, find_adapter("gpu"), jobs=min(usable_cpus(), 12), timeout=60)
        try:
            for result in results:
                counts[result.status] += 1
                yield f"{result.status} {result.name}: {result.reason}" if result.is_failure else ""
        finally:
            results.close()
            print(f"{counts.total():,} of {len(cases):,} cases run: {counts[Status.PASS]:,} pass")
            self.failed |= counts[Status.PASS] < counts.total()

    def models(self) -> Iterator[str]:
        yield _heading("Model", "Type", "Batch", "opkiln, ms", "PyTorch, ms", "Our speed", "Relative L2")
        for dtype, name in itertools.product((torch.float32, torch.float16), ("ResNet-50", "MiniLM")):
            model, make_input = self._resnet() if name == "ResNet-50" else self._minilm()
            model = model.to(dtype).eval()
            batch = torch.export.Dim("batch")
            exported = exports.export(model, (make_input(2, dtype),), ({0: batch},), ["x"], ["y"])
            model.to(self.place)
            for size in (2,) if self.rehearses else (1, 32):
                session = opkiln.InferenceSession(exported.model_proto, backend="gpu")
                x = make_input(size, dtype).to(self.place)
                with torch.inference_mode():
                    theirs, expected = self.seconds(partial(model, x)), model(x)
                call = partial(session.run, None, {"x": self.ours(x)})
                mine, error = self.seconds(call), _distance(torch.from_dlpack(call()[0]), expected)
                yield f"| {name} | {dtype} | {size} | {_compared(mine, theirs, error)} |"

    def lamb(self) -> Iterator[str]:
        """One LAMB update of MiniLM's weights, without the gradients' computation."""
        weights = [x.detach().to(self.place) for x in self._minilm()[0].parameters()]
        grads, optimizer = [torch.randn_like(x) for x in weights], LAMB(lr=1e-3)
        state = [weights, *([torch.zeros_like(x) for x in weights] for _ in optimizer.slots)]
        arguments = [adopt(self.ours(x.clone())) for group in zip(grads, *state, strict=True) for x in group]

        def lower(inputs: list[Value]) -> list[Value]:
            results, clock = [], Clock(ops.constant(1e-3), ops.constant(1.0))
            for grad, weight, *slots in (inputs[i : i + 4] for i in range(0, len(inputs), 4)):
                new, new_slots = optimizer.update(weight, grad, slots, clock)
                results += map(replacing, (weight, *slots), (new, *new_slots))
            return results

        program = Program(make_backend("gpu", opkiln.SessionOptions()), lower, [x.shape for x in arguments])

        def step() -> None:
            results = program(arguments)
            for slot in range(3):
                arguments[slot + 1 :: 4] = results[slot::3]

        peer_step = partial(_torch_lamb, optimizer, grads, *state)
        step()
        peer_step()
        error = max(_distance(torch.from_dlpack(x), y) for x, y in zip(arguments[1::4], weights, strict=True))
        mine, theirs = self.seconds(step), self.seconds(peer_step)
        yield _heading("Tensors", "opkiln, ms", "PyTorch, ms", "Our speed", "Relative L2")
        yield f"| {len(weights)} | {_compared(mine, theirs, error)} |"

    def fp8(self) -> Iterator[str]:
        """Channels last for all three, which is what tensor cores want."""
        found = (
            [case.problem for _, case in read_file(self.table, {}).cases] if self.table.exists() else PROBLEMS
        )
        problems = sorted(dict.fromkeys(found), key=lambda problem: problem.flops)
        if self.rehearses:
            problems = problems[:2]
        room = 1 << 30 if self.rehearses else 0.8 * torch.cuda.mem_get_info()[1]
        yield _heading("Image", "Filters", "TFLOP/s", "To cuDNN's float16", "To `_scaled_mm`", "Relative L2")
        for problem in problems:
            needed = 5 * (math.prod(problem.x_shape) + math.prod(problem.y_shape))
            figures = self._fp8_row(problem) if needed < room else f"needs {needed:,} bytes | | |"
            yield f"| {' x '.join(map(str, problem.x_shape))} | {problem.w_shape[0]} | {figures} |"
            torch.cuda.empty_cache()

    def _fp8_row(self, problem: conv.Problem) -> str:
        float8 = (
            torch.float8_e4m3fnuz
            if dtypes.float8_e4m3fnuz in self.device.chip.dot_types
            else torch.float8_e4m3fn
        )
        x, w = (
            torch.randn((first, *space, channels), dtype=torch.float16, device=self.place).to(float8)
            for first, channels, *space in (problem.x_shape, problem.w_shape)
        )
        scale, geometry = 1 / 16, {"stride": problem.stride, "dilation": problem.dilation}
        geometry["padding"] = tuple(before for before, _ in problem.padding)
        call = partial(
            conv.forward, self.ours(x), self.ours(w), layout="NHWC", scale=scale, backend="gpu", **geometry
        )
        y = call()
        mine = self.seconds(partial(call, out=y))

        image, filters = (a.half().permute(0, 3, 1, 2) for a in (x, w))
        cudnn = self.seconds(partial(torch.conv2d, image, filters, **geometry))
        expected = torch.conv2d(image[-1:].float(), filters.float(), **geometry).permute(0, 2, 3, 1) * scale
        last = y.device.read(y.memory, y.nbytes - expected.numel(), expected.numel())
        error = _distance(torch.from_numpy(last).view(float8), expected.cpu().flatten())
        del image
        product = "-"
        if math.prod(problem.w_shape[2:]) == math.prod(problem.stride) == 1 and not any(geometry["padding"]):
            one = torch.ones((), device=self.place)
            matrices = x.flatten(0, 2), w.flatten(1).T
            with contextlib.suppress(RuntimeError):  # this GPU has no float8, or the size is beyond it
                scaled = partial(torch._scaled_mm, *matrices, one, one * scale, out_dtype=float8)
                product = f"{self.seconds(scaled) / mine:.2f}x"
        return f"{problem.flops / mine / 1e12:.1f} | {cudnn / mine:.2f}x | {product} | {error:.1e}"

    def _resnet(self) -> tuple[torch.nn.Module, Callable[..., torch.Tensor]]:
        tiny = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]} if self.rehearses else {}
        config, side = transformers.ResNetConfig(num_labels=1000, **tiny), 16 if self.rehearses else 224
        model = exports.ImageClassifier(transformers.ResNetForImageClassification(config))
        for _ in range(20):  # running statistics that fit the weights keep float16 from overflowing
            with torch.no_grad():
                model.train()(torch.randn(4, 3, 32, 32))
        return model, lambda batch, dtype: torch.randn(batch, 3, side, side, dtype=dtype)

    def _minilm(self) -> tuple[torch.nn.Module, Callable[..., torch.Tensor]]:
        words, width, layers, tokens = (50, 24, 1, 8) if self.rehearses else (30522, 384, 6, 128)
        config = transformers.BertConfig(
            vocab_size=words,
            hidden_size=width,
            num_hidden_layers=layers,
            num_attention_heads=12,
            intermediate_size=4 * width,
        )
        model = Encoder(transformers.BertModel(config, add_pooling_layer=False))
        return model, lambda batch, dtype: torch.randint(words, (batch, tokens))


class Encoder(exports.Wrapper):
    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids).last_hidden_state


def _torch_lamb(optimizer: LAMB, grads: list, weights: list, means: list, squares: list) -> None:
    """PyTorch has no LAMB, so this is its first step, written in PyTorch's multi-tensor operations."""
    first, second = optimizer.betas
    torch._foreach_lerp_(means, grads, 1 - first)
    torch._foreach_mul_(squares, second)
    torch._foreach_addcmul_(squares, grads, grads, 1 - second)
    roots = torch._foreach_sqrt(torch._foreach_div(squares, 1 - second))
    torch._foreach_add_(roots, optimizer.eps)
    steps = torch._foreach_div(torch._foreach_div(means, 1 - first), roots)
    torch._foreach_add_(steps, weights, alpha=optimizer.weight_decay)
    size, stride = (torch.stack(torch._foreach_norm(tensors)) for tensors in (weights, steps))
    torch._foreach_mul_(steps, torch.where((size > 0) & (stride > 0), size / stride, 1).unbind())
    torch._foreach_add_(weights, steps, alpha=-optimizer.rate(0))


def _heading(*titles: str) -> str:
    return f"| {' | '.join(titles)} |\n|---{'|---:' * (len(titles) - 1)}|"


def _compared(mine: float, theirs: float, error: float) -> str:
    return f"{1e3 * mine:.3f} | {1e3 * theirs:.3f} | {theirs / mine:.2f}x | {error:.1e}"


def _distance(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=SECONDS, default=list(SECONDS))
    parser.add_argument("--table", type=Path, default=TABLE, help="without it, its last five rows are used")
    chosen = parser.parse_args()
    try:
        bench = Bench(chosen.table)
    except opkiln.UnsupportedError as error:
        sys.exit(str(error))
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    print(f"{bench.device.name}; PyTorch {torch.__version__}, Triton {version('triton')}")
    parts = {"conformance": bench.conformance, "models": bench.models, "lamb": bench.lamb, "fp8": bench.fp8}
    for part in chosen.only:
        print(f"\n## {part}\n", flush=True)
        deadline = time.monotonic() + SECONDS[part]
        try:
            with contextlib.closing(parts[part]()) as lines:
                for line in lines:
                    if line:  # a part yields an empty line only to have its deadline checked
                        print(line, flush=True)
                    if time.monotonic() > deadline:
                        print(f"Stopped after {SECONDS[part]} s")
                        break
        except Exception:  # the other parts are still worth having
            traceback.print_exc()
            bench.failed = True
    sys.exit(bench.failed)


if __name__ == "__main__":
    main()
