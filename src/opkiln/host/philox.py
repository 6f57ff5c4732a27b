"""Philox 4x32-10, the counter-based random number generator of TensorFlow and NNAPI."""

import numpy as np

MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
ROUNDS = 10
LOW = 0xFFFFFFFF


def words(key: int, stream: int, blocks: int) -> np.ndarray:
    """A row of four 32-bit numbers for each block. `key` and `stream` count modulo 2^64."""
    counter: np.ndarray = np.arange(blocks, dtype=np.uint64)

    a, b = counter & LOW, counter >> 32
    c, d = (np.full_like(counter, half & LOW) for half in (stream, stream >> 32))
    for number in range(ROUNDS):
        first, second = (
            (half + number * step) & LOW for half, step in zip((key, key >> 32), KEY_STEPS, strict=True)
        )
        left, right = a * MULTIPLIERS[0], c * MULTIPLIERS[1]
        a, b, c, d = (right >> 32) ^ b ^ first, right & LOW, (left >> 32) ^ d ^ second, left & LOW
    return np.stack([a, b, c, d], -1)


def uniform(key: int, stream: int, count: int) -> np.ndarray:
    """Numbers in [0, 1), each from the low 52 bits of two words."""
    high, low = words(key, stream, (count + 1) // 2).reshape(-1, 2)[:count].T
    return ((high & 0xFFFFF) << 32 | low) * 2.0**-52
