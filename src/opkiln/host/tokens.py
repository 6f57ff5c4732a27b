"""Splitting strings into tokens, and counting runs of tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opkiln.host.patterns import Pattern, compile_pattern
from opkiln.host.registry import ArrayFunction, host_operator, prepared_operator

START_OF_TEXT, END_OF_TEXT = "\x02", "\x03"


@host_operator
def split(texts: np.ndarray, *, delimiter: str, maxsplit: int) -> list[np.ndarray]:
    """An empty delimiter stands for any run of white space."""
    rows: list[list[str]]
    if delimiter:
        rows = [text.split(delimiter, maxsplit) if text else [] for text in texts.flat]
    else:
        rows = [text.strip().split(None, maxsplit) for text in texts.flat]
    return _table_and_counts(rows, texts.shape, padding="")


@prepared_operator
def tokenize(
    *, token_pattern: str, separators: Sequence[str], min_length: int, mark: bool, padding: str
) -> ArrayFunction:
    """Tokens are what `token_pattern` matches or, if that is empty, what lies between the separators."""
    token = compile_pattern(token_pattern, longest_match=True)
    gaps = [compile_pattern(separator, longest_match=True) for separator in separators]

    def tokens_of(text: str) -> list[str]:
        if token_pattern:
            found = _matches(token, text.encode(), min_length)
        else:
            found = [piece for piece in _between(gaps, text) if len(piece) >= min_length]
        return [START_OF_TEXT, *found, END_OF_TEXT] if mark else found

    def run(texts: np.ndarray) -> list[np.ndarray]:
        return _table_and_counts([tokens_of(text) for text in texts.flat], texts.shape, padding)

    return run


def _matches(pattern: Pattern, text: bytes, min_length: int) -> list[str]:
    """A match that is too short does not use up its text: a longer one may start inside it."""
    found = []
    start = 0
    while start < len(text):
        match = pattern.search(text, start)
        if match is None:
            break
        token = match[0].decode()
        if len(token) >= min_length:
            found.append(token)
            start = match.end()
        else:
            start = match.start() + 1
    return found


def _between(separators: list[Pattern], text: str) -> list[str]:
    """Each separator in turn splits the pieces that the one before it left."""
    pieces = [text]
    for separator in separators:
        pieces = [part for piece in pieces for part in _split_at(separator, piece.encode())]
    return pieces


def _split_at(separator: Pattern, text: bytes) -> list[str]:
    pieces = []
    start = 0
    for match in separator.finditer(text):
        if not _is_inside_character(text, match.start()):  # where a separator of no length can match
            pieces.append(text[start : match.start()].decode())
            start = match.end()
    pieces.append(text[start:].decode())
    return pieces


def _is_inside_character(text: bytes, position: int) -> bool:
    """In UTF-8, each byte of a character but the first starts with the bits 10."""
    return position < len(text) and text[position] >> 6 == 0b10


def _table_and_counts(rows: list[list[str]], shape: tuple[int, ...], padding: str) -> list[np.ndarray]:
    """The tokens of every string along a new last axis, and how many each string has."""
    counts = np.array([len(row) for row in rows], np.int64)
    width = int(counts.max(initial=0))
    table = np.array([row + [padding] * (width - len(row)) for row in rows], object)
    return [table.reshape(*shape, width), counts.reshape(shape)]


@host_operator
def count_ngrams(
    tokens: np.ndarray,
    *,
    columns: Mapping[tuple[Any, ...], int],
    width: int,
    lengths: Sequence[int],
    max_skip: int,
) -> list[np.ndarray]:
    """How often each row of tokens holds each n-gram. `columns` gives an n-gram's place in the result."""
    rows = np.atleast_2d(tokens).tolist()
    table = np.zeros((len(rows), width), np.float32)
    for counts, row in zip(table, rows, strict=True):
        found = map(columns.get, _ngrams_in(row, lengths, max_skip))
        np.add.at(counts, [column for column in found if column is not None], 1)
    return [table.reshape(*tokens.shape[:-1], width)]


def _ngrams_in(row: list[Any], lengths: Sequence[int], max_skip: int) -> list[tuple[Any, ...]]:
    ngrams: list[tuple[Any, ...]] = []
    for length in lengths:
        most_skipped = 0 if length == 1 else min(max_skip, len(row))
        for step in range(1, most_skipped + 2):
            shifted_rows = [row[place * step :] for place in range(length)]
            ngrams += zip(*shifted_rows, strict=False)
    return ngrams
