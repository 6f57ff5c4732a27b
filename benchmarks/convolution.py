"""FP8 forward convolution beside PyTorch, which has to widen, convolve and narrow.

python -m benchmarks.convolution [THREADS]
"""

import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np

from opkiln import conv
from opkiln.backends.cpu.ceilings import measure_ceilings
from opkiln.conv.samples import random_operand

TURNS, SECONDS, SCALE = 3, 0.5, 1 / 16
SIZES = [(16, 128, 16), (64, 128, 28), (64, 256, 14), (64, 512, 7), (64, 1024, 14)]
"""Batch, channels in and out, and the image's side: the 1 x 1 layers that end MIOpen's FP8 tests."""
PROBLEMS = [conv.Problem((n, c, side, side), (c, c, 1, 1), "float8_e4m3fn") for n, c, side in SIZES]

Convolve = Callable[[], np.ndarray]


def with_opkiln(x: np.ndarray, w: np.ndarray, threads: int) -> Convolve:
    return lambda: conv.forward(x, w, scale=SCALE, threads=threads)


def with_torch(x: np.ndarray, w: np.ndarray, threads: int) -> Convolve:
    import torch

    torch.set_num_threads(threads)
    image, filters = (torch.from_numpy(a.view(np.uint8)).view(torch.float8_e4m3fn) for a in (x, w))

    def call() -> np.ndarray:
        sums = torch.nn.functional.conv2d(image.float(), filters.float() * SCALE)
        return sums.to(image.dtype).view(torch.uint8).numpy().view(x.dtype)

    return call


class Measured(NamedTuple):
    times: list[float]
    first_image: np.ndarray


def measure(prepare: Callable[..., Convolve], threads: int) -> list[Measured]:
    found = []
    for problem in PROBLEMS:
        x_shape, w_shape = problem.operand_shapes
        x_type, w_type = problem.operand_types
        call = prepare(random_operand(x_shape, x_type, 0), random_operand(w_shape, w_type, 1), threads)
        first_image = call()[0].astype(np.float32)
        times: list[float] = []
        while sum(times) < SECONDS or len(times) < 3:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        found.append(Measured(times, first_image))
    return found


def main(threads: int) -> None:
    ours, theirs = [], []
    peak = 0.0
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for _ in range(TURNS):
            ours.append(pool.submit(measure, with_opkiln, threads).result())
            theirs.append(pool.submit(measure, with_torch, threads).result())
            # A busy neighbour can only lower a reading, so the peak is the best of many.
            for _ in range(3):
                peak = max(peak, measure_ceilings(1).flops * threads, measure_ceilings(threads).flops)
    print("| Image | GFLOP/s | Of FMA peak | Best call | PyTorch's GFLOP/s | Our speed | Equal results |")
    print("|---|---:|---:|---:|---:|---:|---:|")
    ratios = []
    for i, problem in enumerate(PROBLEMS):
        mine = [problem.flops / seconds for turn in ours for seconds in turn[i].times]
        peer = [problem.flops / seconds for turn in theirs for seconds in turn[i].times]
        speed, peer_speed = statistics.median(mine), statistics.median(peer)
        ratios.append(speed / peer_speed)
        print(
            f"| {' x '.join(map(str, problem.x_shape))} | {speed / 1e9:.0f} | {speed / peak:.0%} "
            f"| {max(mine) / peak:.0%} | {peer_speed / 1e9:.0f} | {ratios[-1]:.2f}x "
            f"| {np.mean(ours[0][i].first_image == theirs[0][i].first_image):.2%} |"
        )
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}x; FMA peak {peak / 1e9:.0f} GFLOP/s")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2)
