import numpy as np
import pytest

import opkiln
from harness import BACKENDS, assert_same
from tflite_files import Graph, fed, serialize

X = np.arange(3, dtype=np.float32)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_body_fails_only_if_it_runs(backend):
    main, test, body = Graph(), Graph(), Graph()
    options = {"condSubgraphIndex": 1, "bodySubgraphIndex": 2}
    main.outputs = main.add("WHILE", [fed(np.int32(0)), fed(X)], [np.int32, np.float32], While=options)[1:]
    test.outputs = test.add("GREATER", [fed(np.int32(0)), np.int32(0)], [bool])
    test.input(X)
    count = body.add("SUB", [fed(np.int32(0)), np.int32(1)], [np.int32])
    body.outputs = count + body.add("ADD", [fed(X), *body.add("GATHER", [X, np.int32(7)], Gather={})])
    session = opkiln.InferenceSession(serialize(main, test, body), backend=backend)
    for _ in range(2):
        assert_same(session.run(None, {"t0": np.int32(0), "t1": X})[0], X)
        with pytest.raises(opkiln.InputError, match="index 7 is out of range"):
            session.run(None, {"t0": np.int32(1), "t1": X})
