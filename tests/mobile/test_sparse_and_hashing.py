from dataclasses import replace

import numpy as np
import pytest

from harness import check_twins
from opkiln import ModelError
from opkiln.frontends.mobile.sparse import CompressedLevel, DenseLevel, Sparsity
from opkiln.host import philox
from opkiln.host.farmhash import fingerprint64

# From the pyfarmhash package, at both ends of each of the algorithm's ranges of lengths.
FINGERPRINTS = {
    0: 0x9AE16A3B2F90404F,
    1: 0x9F7A288C6979DABE,
    3: 0x8E062B7A05F4BA3F,
    4: 0x1F50F90CFA73D7A2,
    7: 0xC051CBDF308EE0A4,
    8: 0xF0B6B19188793F97,
    16: 0x6328DA6AC5BD7FBE,
    17: 0x5DB3670FDA6F3340,
    32: 0x88A3C507627DC3A9,
    33: 0xCA50BEC2065DCB13,
    64: 0xFC56AC292131B999,
    65: 0x05B355FD40485EC1,
    128: 0x717E76E5DE6C8475,
    129: 0x3EC1BFD34139F7BB,
    200: 0xFC16B4EB77D10AE8,
}


@pytest.mark.parametrize(("length", "expected"), FINGERPRINTS.items())
def test_fingerprints(length, expected):
    key = ((np.arange(length) * 37 + 200) % 256).astype(np.uint8)
    assert fingerprint64(np.stack([~key, key]))[1] == expected


def test_philox_gives_the_published_answer_for_zeros():
    assert philox.words(0, 0, 1).tolist() == [[0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]]


def rows_of_blocks(segments=(0, 1, 2), indices=(1, 0)):
    return Sparsity(
        (2, 4), [0, 1, 2], [1], [DenseLevel(2), CompressedLevel(segments, indices), DenseLevel(2)]
    )


def test_blocks_go_to_their_places():
    (dense,) = check_twins(lambda x: rows_of_blocks().densify(x, fill=9), np.int8([1, 2, 3, 4]))
    assert dense.tolist() == [[9, 9, 1, 2], [3, 4, 9, 9]]


def test_columns_may_come_first():
    columns = Sparsity((2, 3), [1, 0], [], [CompressedLevel([0, 2], [0, 2]), DenseLevel(2)])
    (dense,) = check_twins(columns.densify, np.float32([1, 2, 3, 4]))
    assert dense.tolist() == [[1, 0, 3], [2, 0, 4]]


@pytest.mark.parametrize(
    ("sparsity", "message"),
    [
        (rows_of_blocks(segments=(0, 2)), "2 segment bounds; expected 3"),
        (rows_of_blocks(segments=(0, 3, 2)), "must rise from 0"),
        (rows_of_blocks(indices=(2, 0)), "index 2 is out of range"),
        (rows_of_blocks(indices=(-1, 0)), "index -1 is out of range"),
        (rows_of_blocks((0, 2, 2), (1, 1)), "repeats an index"),
        (rows_of_blocks((0, 1, 1), (1,)), "number of values"),
        (Sparsity((1 << 40,), [0], [], [DenseLevel(1 << 40)]), "number of values"),
        (replace(rows_of_blocks(), shape=(2, 5)), "blocks of 2 do not divide"),
        (replace(rows_of_blocks(), shape=(3, 4)), "dense level of size 2"),
        (replace(rows_of_blocks(), traversal_order=[0, 1, 1]), "not an order of 3 axes"),
        (replace(rows_of_blocks(), block_map=[2]), "block map"),
        (replace(rows_of_blocks(), levels=[DenseLevel(2)]), "has 1 levels"),
        (replace(rows_of_blocks(), levels=[DenseLevel(2), DenseLevel(2), DenseLevel(0)]), "must be positive"),
    ],
)
def test_damaged_metadata_is_refused(sparsity, message):
    with pytest.raises(ModelError, match=message):
        check_twins(sparsity.densify, np.zeros(4, np.float32), dynamic=False)
