"""`+=` on a total that starts as a number, and has a second name once it is a tensor."""

from types import SimpleNamespace

import pytest

from tests.helpers import fused, leaf, same_as_eager


def through_an_alias(x, y):
    total = 0
    for i in range(len(x)):
        total = total + x[i]
        alias = total
        alias += y[i]
    return total


def seen_by_an_alias(x, y):
    total = 0
    for i in range(len(x)):
        alias = total
        total += x[i]
        total = alias + y[i]
    return total


def in_an_inner_loop(x, y):
    total = 0
    for i in range(len(x)):
        total = alias = total + x[i]
        for j in range(3):
            alias += y[i, j]
    return total


def from_an_attribute(x, y):
    meter = SimpleNamespace(total=0)
    for i in range(len(x)):
        meter.total = meter.total + x[i]
        alias, weight = meter.total, 2
        alias += weight * y[i]
    return meter.total


@pytest.mark.parametrize(
    "program", [through_an_alias, seen_by_an_alias, in_an_inner_loop, from_an_attribute]
)
def test_every_name_of_a_total_sees_its_update(program):
    same_as_eager(program, leaf(6, 3), leaf(6, 3))


def test_a_total_that_only_moves_to_another_name_is_fused():
    def program(x):
        total = 0
        for i in range(len(x)):
            running = total
            for j in range(3):
                running += x[i, j]
            total = running
        return total

    fused(program, leaf(6, 3))


@pytest.mark.parametrize("starts_as_a_tensor", [False, True])
def test_an_item_that_is_updated_under_another_name_is_fused(starts_as_a_tensor):
    def program(x):
        totals = {"loss": x[0] * 2 if starts_as_a_tensor else 0}
        for i in range(len(x)):
            running = totals["loss"]
            running += x[i]
            totals["loss"] = running
        return totals

    fused(program, leaf(6, 3))
