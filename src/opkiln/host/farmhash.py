"""FarmHash's Fingerprint64, for many keys of one length at once.

Its arithmetic is modulo 2^64, as that of uint64 arrays is. Keys are the rows of a uint8 matrix.
"""

import numpy as np

Words = np.ndarray
"""A uint64 for each key."""

K0, K1, K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
BLOCK = 64


def fingerprint64(keys: np.ndarray) -> Words:
    length = keys.shape[1]
    factor = K2 + 2 * length
    if length > BLOCK:
        return _long(keys)
    if length > 16:
        return _medium(keys, factor)
    if length >= 8:
        head, tail = _word(keys, 0) + K2, _word(keys, -8)
        return _mix(_rotate(tail, 37) * factor + head, (_rotate(head, 25) + tail) * factor, factor)
    if length >= 4:
        return _mix(length + (_word(keys, 0, 4) << 3), _word(keys, -4, 4), factor)
    if length > 0:
        first, middle, last = (_word(keys, place, 1) for place in (0, length // 2, -1))
        return _fold((first + (middle << 8)) * K2 ^ (length + (last << 2)) * K0) * K2
    return np.full(len(keys), K2, np.uint64)


def _word(keys: np.ndarray, place: int, size: int = 8) -> Words:
    """The little-endian number at a place, which counts from the end if it is negative."""
    return keys[:, place:][:, :size].copy().view(f"<u{size}")[:, 0].astype(np.uint64)


def _rotate(x: Words, bits: int) -> Words:
    return (x >> bits) | (x << (64 - bits))


def _fold(x: Words) -> Words:
    return x ^ (x >> 47)


def _mix(u: Words, v: Words, factor: Words | int) -> Words:
    return _fold((v ^ _fold((u ^ v) * factor)) * factor) * factor


def _medium(keys: np.ndarray, factor: int) -> Words:
    """17 to 64 bytes: a round on the outer 32, and for longer keys another on those next to them."""
    is_short = keys.shape[1] <= 32

    def round_of(a: Words, b: Words, c: Words, d: Words, salt: Words | int) -> tuple[Words, Words]:
        partial = _rotate(a + b, 43) + _rotate(c, 30) + d
        return partial, _mix(partial, a + _rotate(b + salt, 18) + c, factor)

    head = _word(keys, 0) * (K1 if is_short else K2)
    partial, digest = round_of(head, _word(keys, 8), _word(keys, -8) * factor, _word(keys, -16) * K2, K2)
    if is_short:
        return digest
    tails = (partial + _word(keys, -32)) * factor, (digest + _word(keys, -24)) * factor
    return round_of(_word(keys, 16) * factor, _word(keys, 24), *tails, head)[1]


def _long(keys: np.ndarray) -> Words:
    """Seven words of state absorb block after block. The last block may overlap the one before it."""
    length = keys.shape[1]
    zero = np.zeros(len(keys), np.uint64)
    seed = zero + 81
    y = seed * K1 + 113
    state = [seed * K2 + _word(keys, 0), y, _fold(y * K2 + 113) * K2, zero, zero, zero, zero]
    for start in range(0, length - BLOCK, BLOCK):
        state = _absorb(state, keys[:, start : start + BLOCK], K1, 1)
    x, y, z, v0, v1, w0, w1 = state
    factor = K1 + ((z & 0xFF) << 1)
    w0 = w0 + (length - 1) % BLOCK
    x, y, z, v0, v1, w0, w1 = _absorb([x, y, z, v0 + w0, v1, v0 + 2 * w0, w1], keys[:, -BLOCK:], factor, 9)
    return _mix(_mix(v0, w0, factor) + _fold(y) * K0 + z, _mix(v1, w1, factor) + x, factor)


def _absorb(state: list[Words], block: np.ndarray, factor: Words | int, weight: int) -> list[Words]:
    x, y, z, v0, v1, w0, w1 = state
    words = [_word(block, place) for place in range(0, BLOCK, 8)]
    x = _rotate(x + y + v0 + words[1], 37) * factor ^ w1 * weight
    y = _rotate(y + v1 + words[6], 42) * factor + v0 * weight + words[5]
    z = _rotate(z + w0, 33) * factor
    return [z, y, x, *_stir(words[:4], v1 * factor, x + w0), *_stir(words[4:], z + w1, y + words[2])]


def _stir(words: list[Words], a: Words, b: Words) -> tuple[Words, Words]:
    first = a + words[0]
    three = first + words[1] + words[2]
    return three + words[3], _rotate(b + first + words[3], 21) + _rotate(three, 44) + first
