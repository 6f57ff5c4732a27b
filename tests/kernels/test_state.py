import numpy as np
import pytest

from harness import check_twins, program
from opkiln import InputError, ops
from opkiln.ops.state import replacing


def test_state_is_updated_in_its_own_memory():
    state = np.ones((40, 40), np.float32)
    (new,) = program(lambda x: replacing(x, x * 2 + 1), [state.shape], "cpu")([state])
    assert new is state
    assert (new == 3).all()


@pytest.mark.parametrize(
    "build",
    [
        lambda x: [replacing(x, x + ops.transpose(x, (1, 0)))],
        lambda x: [replacing(x, ops.matmul(x, x))],
        lambda x: [replacing(x, x + 1), ops.reduce("add", x, [0])],
        lambda x: [replacing(x, x + 1), x],
    ],
)
def test_state_that_is_still_needed_is_left_alone(build):
    check_twins(build, np.arange(1600, dtype=np.float32).reshape(40, 40), dynamic=False)


def test_a_failed_call_leaves_the_state_as_it_was():
    state = np.ones(100, np.float32)
    run = program(lambda x, i: replacing(x, x + ops.take(x, i)), [state.shape, ()])
    with pytest.raises(InputError):
        run([state, np.array(100)])
    assert (state == 1).all()
