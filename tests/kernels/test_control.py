import numpy as np
import pytest

from harness import BACKENDS, check_twins, program, steps_of
from opkiln import ops


def fibonacci(trips, a, b):
    carried, stacked = ops.loop(
        lambda i, state, _: (None, [state[1], state[0] + state[1]], [state[0]]), [a, b], trips=trips
    )
    return [*carried, *stacked]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_loop_may_swap_what_it_carries(backend):
    run = program(fibonacci, [(), None, None], backend)
    for trips, last, seen in [(6, 8, [0, 1, 1, 2, 3, 5]), (0, 0, []), (1, 1, [0])]:
        a, _, rows = run([np.array(trips), np.zeros(3), np.ones(3)])
        assert a.tolist() == [last] * 3
        assert rows[:, 0].tolist() == seen


def test_a_loop_of_fixed_shapes_is_native():
    assert not any(step.host for step in steps_of(fibonacci, np.array(6), np.zeros(3), np.ones(3)))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("trips", [None, 100])
def test_a_loop_ends_on_its_condition(backend, trips):
    def double_until(x, limit):
        def body(i, state, captured):
            return state[0] * 2 < captured[0], [state[0] * 2], [i]

        carried, stacked = ops.loop(body, [x], [limit], trips, x < limit)
        return [*carried, *stacked]

    run = program(double_until, [(), ()], backend)
    for limit, last, passes in [(20, 32, 5), (3, 4, 2)]:
        x, numbers = run([np.array(1), np.array(limit)])
        assert (x, numbers.tolist()) == (last, list(range(passes)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_shapes_may_grow_in_a_loop(backend):
    def grow(x):
        return ops.loop(
            lambda i, state, _: (None, [ops.concat([state[0], state[0] + 1], 0)], []), [x], trips=3
        )[0]

    assert program(grow, [None], backend)([np.zeros(1)])[0].tolist() == [0, 1, 1, 2, 1, 2, 2, 3]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("size", [3, 1000])
def test_a_branch_follows_the_data(backend, size):
    def build(x):
        (y,) = ops.branch(
            ops.reduce("add", x) > 0, lambda v: [v[0] * 2], lambda v: [ops.narrow(v[0], 0, 0, 2)], [x]
        )
        return y + 1

    run = program(build, [None], backend)
    for _ in range(2):
        assert run([np.ones(size)])[0].tolist() == [3] * size
        assert run([-np.ones(size)])[0].tolist() == [0, 0]


def collatz(x, table):
    """A branch on data in a loop, with another inside it whose untaken side would read out of range."""

    def halve(values):
        return [values[0] / 2]

    def triple(values):
        number, table = values
        is_small = number < table.shape[0]
        return ops.branch(is_small, lambda y: [ops.take(y[1], y[0])], lambda y: [3 * y[0] + 1], values)

    def body(_, carried, captured):
        (number,) = ops.branch(ops.equal(ops.rem(carried[0], 2), 0), halve, triple, carried + captured)
        return None, [number], [number]

    return ops.loop(body, [x], [table], trips=9)[1]


def test_a_branch_in_a_loop_runs_natively():
    arguments = np.array(7), np.array([1, 4, 7, 10])
    assert check_twins(collatz, *arguments)[0].tolist() == [22, 11, 34, 17, 52, 26, 13, 40, 20]
    assert check_twins(collatz, np.array(3), arguments[1])[0].tolist() == [10, 5, 16, 8, 4, 2, 1, 4, 2]
    assert not any(step.host for step in steps_of(collatz, *arguments))
