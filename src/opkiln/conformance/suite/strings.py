"""Operators on text, and on encoded images."""

from collections.abc import Callable, Iterator
from itertools import product

import numpy as np

from opkiln.conformance.suite.forms import Form, label, sample


def forms() -> Iterator[Form]:
    words = np.array([["", "naïve"], ["日本", "a b"]], object)
    for name, other in {"scalar": np.array("é", object), "row": words[1], "column": words[:, :1]}.items():
        yield Form("StringConcat", name, [words, other], words + other)
    yield Form("StringConcat", "empty", [words[:0], words[0]], words[:0])
    patterns = {
        "anything": (".*", [[1, 1], [1, 1]]),
        "two_characters": ("..", [[0, 0], [1, 0]]),
        "whole_alternative": ("a|a b", [[0, 0], [0, 1]]),
        "ascii_words": (r"\w*", [[1, 0], [0, 0]]),
    }
    for name, (pattern, matches) in patterns.items():
        yield Form("RegexFullMatch", name, [words], np.array(matches, bool), {"pattern": pattern})
    yield from _splits()
    yield from _normalizer()
    yield from _ngrams()
    yield from _images()


def _splits() -> Iterator[Form]:
    lines = ["a,b,,c", " one  two three", ",", "é,,ü"]
    for (name, delimiter), most in product({"spaces": None, "comma": ",", "commas": ",,"}.items(), [None, 1]):
        pieces = [line.split(delimiter, most or -1) for line in lines]
        counts = np.array([len(row) for row in pieces])
        y = np.array([row + [""] * (counts.max() - len(row)) for row in pieces])
        yield Form(
            "StringSplit",
            label(name, "most", most),
            [np.array(lines)],
            (y, counts),
            {"delimiter": delimiter, "maxsplit": most},
        )


def _normalizer() -> Iterator[Form]:
    words = ["The", "quick", "the", "Fox"]
    changes: dict[str, Callable[[str], str]] = {"LOWER": str.lower, "UPPER": str.upper, "NONE": str}
    for (action, change), sensitive in product(changes.items(), [0, 1]):
        y = np.array([[change(word) for word in words if (word if sensitive else word.lower()) != "the"]])
        attributes = {"case_change_action": action, "is_case_sensitive": sensitive, "stopwords": ["the"]}
        yield Form(
            "StringNormalizer",
            label(action.lower(), "sensitive", sensitive),
            [np.array([words])],
            y,
            attributes,
        )
    yield Form(
        "StringNormalizer", "nothing_left", [np.array(["the"])], np.array([""]), {"stopwords": ["the"]}
    )


def _ngrams() -> Iterator[Form]:
    rows, weights = [[1, 2, 1, 3, 2, 2], [3, 3, 1, 1, 2, 4]], [0.5, 2.0, 3.0, 4.0]
    for mode, skip in product(["TF", "IDF", "TFIDF"], [0, 2]):
        counts = np.zeros([2, 4], np.float32)
        for n, row in enumerate(rows):
            pairs = [(row[i], row[i + gap]) for gap in range(1, skip + 2) for i in range(len(row) - gap)]
            counts[n] = row.count(1), row.count(4), pairs.count((1, 2)), pairs.count((3, 2))
        weighted = np.array(weights, np.float32)
        y = {"TF": counts, "IDF": (counts > 0) * weighted, "TFIDF": counts * weighted}[mode]
        attributes = {
            "mode": mode,
            "min_gram_length": 1,
            "max_gram_length": 2,
            "max_skip_count": skip,
            "pool_int64s": [1, 4, 1, 2, 3, 2],
            "ngram_counts": [0, 2],
            "ngram_indexes": [0, 1, 2, 3],
            "weights": None if mode == "TF" else weights,
        }
        yield Form("TfIdfVectorizer", label(mode.lower(), "skip", skip), [np.array(rows)], y, attributes)


def _images() -> Iterator[Form]:
    pixels = sample([2, 3, 3], np.uint8, 0, 255)
    pixmap = np.frombuffer(b"P6 3 2 255\n" + pixels.tobytes(), np.uint8)
    for order, y in {"RGB": pixels, "BGR": pixels[..., ::-1]}.items():
        yield Form("ImageDecoder", order.lower(), [pixmap], y, {"pixel_format": order})
