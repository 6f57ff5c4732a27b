"""Attention, linear attention and rotary embeddings."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from opkiln.conformance.suite.forms import Form, label, sample


def forms() -> Iterator[Form]:
    yield from _attention()
    yield from _rotary()
    for rule, steps in product(["linear", "gated", "delta", "gated_delta"], [1, 4]):
        yield _linear(rule, steps)


def _attention() -> Iterator[Form]:
    q, added = sample([2, 4, 3, 8], low=-1, high=1), sample([2, 1, 3, 5])
    allowed = np.arange(15).reshape(3, 5) % 4 > 0
    options: dict[str, tuple[np.ndarray | None, Any, dict[str, Any]]] = {
        "plain": (None, 0, {}),
        "scaled": (None, 0, {"scale": 0.75}),
        "capped": (None, 0, {"softcap": 0.5}),
        "causal": (None, np.where(np.tri(3, 5), 0, -np.inf), {"is_causal": 1}),
        "boolean_mask": (allowed, np.where(allowed, 0, -np.inf), {}),
        "added_mask": (added, added, {}),
    }
    for heads, (option, (mask, bias, attributes)) in product([4, 2, 1], options.items()):
        k, v = sample([2, heads, 5, 8]), sample([2, heads, 5, 6])
        scores = q @ k.repeat(4 // heads, 1).swapaxes(2, 3) * attributes.get("scale", 8**-0.5)
        if cap := attributes.get("softcap"):
            scores = cap * np.tanh(scores / cap)
        weights = np.exp(scores + bias)
        y = (weights / weights.sum(-1, keepdims=True) @ v.repeat(4 // heads, 1)).astype(np.float32)
        name = label(option, "kv_heads", heads)
        yield Form("Attention", name, [q, k, v, mask], y, attributes, opset=23)
        if heads == 2:
            counts = {"q_num_heads": 4, "kv_num_heads": heads}
            yield Form(
                "Attention",
                label(name, "3d"),
                [*map(_packed, (q, k, v)), mask],
                _packed(y),
                attributes | counts,
                opset=23,
            )
        if option == "added_mask":
            inputs = [q, k[:, :, 2:], v[:, :, 2:], mask, k[:, :, :2], v[:, :, :2]]
            yield Form("Attention", label(name, "past"), inputs, (y, k, v), opset=23)
        if option == "plain":
            yield Form("Attention", label(name, "no_batch"), [q[:0], k[:0], v[:0]], y[:0], opset=23)


def _rotary() -> Iterator[Form]:
    x, positions = sample([2, 2, 3, 8]), sample([2, 3], np.int64, 0, 9)
    for interleaved, rotary_dim in product([0, 1], [8, 4]):
        angles, pairs = sample([10, rotary_dim // 2]), np.arange(rotary_dim // 2)
        real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + rotary_dim // 2)
        rotated = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * angles[positions][:, None])
        y = x.copy()
        y[..., real], y[..., imaginary] = rotated.real, rotated.imag
        name = label("interleaved", interleaved, "dim", rotary_dim)
        attributes = {"interleaved": interleaved, "rotary_embedding_dim": rotary_dim}
        tables = [np.cos(angles), np.sin(angles)]
        yield Form("RotaryEmbedding", name, [x, *tables, positions], y, attributes, opset=23)
        inputs = [_packed(x), *(table[positions] for table in tables)]
        yield Form(
            "RotaryEmbedding", label(name, "3d"), inputs, _packed(y), attributes | {"num_heads": 2}, opset=23
        )


def _linear(rule: str, steps: int) -> Form:
    q, k, v = (sample([2, 2, steps, 4], low=-1, high=1, seed=seed) for seed in range(3))
    decay, beta = sample([2, steps, 2], low=-1, high=0), sample([2, steps, 2], low=0, high=1, seed=1)
    past = sample([2, 2, 4, 4])
    state, y = past.copy(), np.zeros_like(v)
    for n, head, t in np.ndindex(2, 2, steps):
        if "gated" in rule:
            state[n, head] *= np.exp(decay[n, t, head])
        update = v[n, head, t]
        if "delta" in rule:
            update = beta[n, t, head] * (update - k[n, head, t] @ state[n, head])
        state[n, head] += np.outer(k[n, head, t], update)
        y[n, head, t] = q[n, head, t] @ state[n, head] / 2
    inputs = [
        *map(_packed, (q, k, v)),
        past,
        decay if "gated" in rule else None,
        beta if "delta" in rule else None,
    ]
    attributes = {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": rule}
    return Form(
        "LinearAttention", label(rule, "steps", steps), inputs, (_packed(y), state), attributes, opset=29
    )


def _packed(x: np.ndarray) -> np.ndarray:
    """Puts the heads side by side on the last axis."""
    return np.concatenate(list(x.swapaxes(0, 1)), -1)
