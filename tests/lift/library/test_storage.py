import pytest
import torch

import fxfuse
from tests.helpers import (
    NEVER,
    captures_on_new_data,
    fused,
    leaf,
    left,
    raises_as_eager,
    same_as_eager,
)


@pytest.mark.parametrize("offset", [None, 0, 7])
def test_as_strided_reads_the_memory_that_eager_reads(offset):
    def of_a_row(x):
        return torch.stack([x[i].as_strided((3, 2), (2, 1), offset) for i in range(8)])

    def of_a_result(x):
        return torch.stack(
            [(x[i : i + 2] * 2)[1].as_strided((2, 2), (1, 1), offset) for i in range(7)]
        )

    fused(of_a_row, leaf(8, 6))
    fused(of_a_result, leaf(8, 6))


def test_as_strided_is_left_if_its_tensor_is_part_of_another():
    def f(x):
        part = x[2:]
        return torch.stack([part[i].as_strided((2,), (1,), 0) for i in range(8)])

    assert left(f, leaf(10, 6)) == {"alias"}


def test_as_strided_is_replayed_only_for_a_tensor_that_fills_its_memory(captures):
    def f(x):
        return torch.stack([x[i].as_strided((2,), (1,), 1) * x[i, :2] for i in range(8)])

    assert captures_on_new_data(captures, f, (leaf(8, 6),), (leaf(8, 6),)) == [1, 0]
    compiled = fxfuse.compile(f, options=NEVER)
    for x in (torch.randn(8, 6), torch.randn(10, 6)[2:]):
        torch.testing.assert_close(compiled(x), f(x))


def test_as_strided_beyond_the_memory_raises():
    def f(x):
        return torch.stack([x[i].as_strided((9,), (1,)) for i in range(8)])

    raises_as_eager(f, torch.randn(8, 6))


def test_resize_is_fused_only_if_it_changes_nothing():
    def f(x, size):
        return torch.stack([(x[i] * 2).resize_(size)[:2] for i in range(8)])

    fused(f, torch.randn(8, 3), (3,))
    assert left(f, torch.randn(8, 3), (2,)) == {"alias"}
    raises_as_eager(f, leaf(8, 3), (3,))


def test_op_in_place_that_broadcasts_its_own_operand():
    def f(x, a, b):
        return torch.stack([x[i].clone().addbmm_(a[i], b[i]) for i in range(8)])

    def g(x, a):
        return torch.stack([x[i].clone().add_(a[i]) for i in range(8)])

    fused(f, torch.randn(8), torch.randn(8, 2, 3, 4), torch.randn(8, 2, 4, 5))
    raises_as_eager(g, torch.randn(8), torch.randn(8, 2))


def test_empty_results_and_masked_ops():
    def f(x, sizes):
        rows = [x[i, : sizes[i]].repeat(0, 2).sum() + x[i].narrow(0, 1, 0).sum() for i in range(8)]
        return torch.stack(rows) + torch.stack([torch.masked.mean(r, mask=r > -1) for r in x])

    fused(f, leaf(8, 6), [1, 2, 3, 4, 5, 6, 1, 2])


@pytest.mark.parametrize("by_column", [True, False])
def test_ravel_copies_a_vector_whose_elements_have_gaps(by_column):
    def centred(x, weight):
        total, lines = 0, x.T if by_column else x
        for i in range(len(lines)):
            line = lines[i].ravel()
            line -= line.mean()
            total = total + (line + weight).square().sum()
        return total

    def scaled(x):
        lines = x.T if by_column else x
        return [lines[i].ravel() * i for i in range(len(lines))]

    same_as_eager(centred, torch.randn(5, 5), leaf(5))
    fused(scaled, leaf(5, 5))
