import numpy as np
import pytest

from harness import check_twins, program, steps_of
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


def overwrites(update, state, *others):
    """Whether the new state takes the old one's memory. It must be right either way."""

    def build(state, *others):
        return replacing(state, update(state, *others))

    declared = [x.shape for x in (state, *others)]
    (expected,) = program(build, declared, "reference")([state.copy(), *others])
    (actual,) = program(build, declared, "cpu")([state, *others])
    np.testing.assert_allclose(actual, expected, 1e-5, 1e-5)
    return actual is state


def test_any_kernel_may_overwrite_what_only_its_epilogue_reads():
    state, a, b = np.random.default_rng(0).standard_normal((3, 40, 40), np.float32)
    assert overwrites(lambda state, a, b: state * 0.5 + ops.matmul(a, b), state, a, b)
    assert overwrites(lambda state, a: state + ops.softmax(a), state, a)
    assert not overwrites(lambda state, b: state + ops.matmul(state, b), state, b)
    assert not overwrites(lambda state, a, b: ops.flip(state, 0) + ops.matmul(a, b), state, a, b)


def test_a_scatter_updates_state_without_a_copy_or_else_not_at_all():
    def build(cache, places, rows):
        return replacing(cache, ops.scatter(cache, places, rows))

    cache, rows = np.zeros((9, 4), np.float32), np.ones((2, 4), np.float32)
    assert [step.kernel for step in steps_of(build, cache.copy(), np.array([0, 1]), rows)] == ["scatter"]
    with pytest.raises(InputError, match="index 9"):
        program(build, [(9, 4), (2,), (2, 4)], "cpu")([cache, np.array([3, 9]), rows])
    assert not cache.any()
    assert overwrites(ops.scatter, cache, np.array([3, 5]), rows)
