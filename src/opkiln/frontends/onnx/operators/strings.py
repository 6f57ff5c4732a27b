"""Operators on text. All run on the host."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opkiln import ops
from opkiln.errors import ModelError
from opkiln.frontends.onnx.registry import operator
from opkiln.graph import TensorType, Value, dims, dtypes
from opkiln.graph.evaluate import require_memory
from opkiln.host import strings, tokens


@operator("StringConcat")
def string_concat(x: Value, y: Value) -> Value:
    _require_strings(x, y)
    result = TensorType(dtypes.string, ops.broadcast_shapes(x.shape, y.shape))
    return ops.host(strings.concat, x, y, types=[result], label="string_concat")[0]


@operator("RegexFullMatch")
def regex_full_match(x: Value, *, pattern: str = "") -> Value:
    _require_strings(x)
    types = [TensorType(dtypes.bool_, x.shape)]
    return ops.host(strings.regex_full_match, x, types=types, pattern=pattern)[0]


@operator("StringNormalizer")
def string_normalizer(
    x: Value,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Value:
    """Case follows Unicode's rules, whatever the locale."""
    _require_strings(x)
    if case_change_action not in strings.CASE_CHANGES:
        raise ModelError(f"unknown case_change_action {case_change_action!r}")
    return ops.host(
        strings.normalize,
        x,
        label="string_normalizer",
        case_change=case_change_action,
        stopwords=stopwords,
        is_case_sensitive=bool(is_case_sensitive),
    )[0]


@operator("StringSplit")
def string_split(x: Value, *, delimiter: str = "", maxsplit: int = -1) -> list[Value]:
    _require_strings(x)
    pieces, counts = ops.host(tokens.split, x, label="string_split", delimiter=delimiter, maxsplit=maxsplit)
    return [ops.relabel(pieces, (*x.shape, pieces.shape[-1])), ops.relabel(counts, x.shape)]


@operator("Tokenizer", domain="com.microsoft")
def tokenizer(
    x: Value,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Value:
    """Tokens are what `tokenexp` matches, or what lies between `separators`."""
    if bool(separators) == bool(tokenexp):
        raise ModelError("exactly one of separators and tokenexp must be set")
    _require_strings(x)
    if list(separators) == [""] or tokenexp == ".":  # both ask for single characters, newlines included
        tokenexp, separators = "(?s).", ()
    table, _ = ops.host(
        tokens.tokenize,
        x,
        label="tokenizer",
        token_pattern=tokenexp,
        separators=separators,
        min_length=max(mincharnum, 1),
        mark=bool(mark),
        padding=pad_value,
    )
    return ops.relabel(table, (*x.shape, table.shape[-1]))


@operator("TfIdfVectorizer")
def tf_idf_vectorizer(
    x: Value,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Value:
    if mode not in ("TF", "IDF", "TFIDF"):
        raise ModelError(f"unknown mode {mode!r}")
    if x.rank > 2 or not (x.dtype == dtypes.string if pool_strings else dtypes.is_integer(x.dtype)):
        raise ModelError(f"cannot look for the n-grams of this pool in a {x.type}")
    grams = _pooled_grams(pool_strings or pool_int64s, ngram_counts)
    if len(grams) != len(ngram_indexes) or min(ngram_indexes) < 0:
        raise ModelError(f"ngram_indexes must give a column to each of the pool's {len(grams)} n-grams")
    columns, width = dict(zip(grams, ngram_indexes, strict=True)), max(ngram_indexes) + 1
    require_memory(TensorType(dtypes.float32, (width,)), dims.example)
    (counts,) = ops.host(
        tokens.count_ngrams,
        x,
        types=[TensorType(dtypes.float32, (*x.shape[:-1], width))],
        columns=columns,
        width=width,
        lengths=list(range(max(min_gram_length, 1), min(max_gram_length, len(ngram_counts)) + 1)),
        max_skip=max_skip_count,
    )
    if mode == "IDF":
        counts = ops.minimum(counts, 1)
    if mode == "TF" or not weights:
        return counts
    scale = np.zeros(width, np.float32)
    scale[list(ngram_indexes)] = weights
    return counts * ops.constant(scale)


def _pooled_grams(pool: Sequence[Any], starts: Sequence[int]) -> list[tuple[Any, ...]]:
    """The pool holds all 1-grams, then all 2-grams, and so on."""
    ends = [*starts[1:], len(pool)]
    return [
        tuple(pool[at : at + length])
        for length, (start, end) in enumerate(zip(starts, ends, strict=True), 1)
        for at in range(start, min(end, len(pool)), length)
    ]


def _require_strings(*values: Value) -> None:
    for x in values:
        if x.dtype != dtypes.string:
            raise ModelError(f"expected strings, not {dtypes.name(x.dtype)}")
