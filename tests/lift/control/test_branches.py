"""Branches that differ between iterations."""

import torch

from tests.helpers import (
    fused,
    leaf,
)

N = 20


def test_branch_not_taken_sends_no_nan():
    def f(x):
        total = 0
        for i in range(N):
            root = x[i].sqrt()
            best = root if x[i] > 0 else x[i] * 2
            total = total + best
        return total

    fused(f, leaf(N))


def test_builtin_max_with_a_number_keeps_types_and_gradients():
    def f(x):
        return sum(max(row[0] - row[1], 0) * max(min(row[2], row[0]), 0) for row in x)

    fused(f, leaf(N, 3))
    fused(f, -leaf(N, 3).detach().abs())


def test_backward_from_one_result_skips_lanes_that_feed_only_the_other():
    def f(x):
        left, right = [], []
        for i in range(N):
            root = x[i].sqrt()
            a, b = (root, x[i]) if i % 2 else (x[i], root)
            left.append(a * 2)
            right.append(b * 3)
        return torch.stack(left), torch.stack(right).detach()

    x = torch.rand(N, 3, dtype=torch.float64) + 1
    x[0] = 0
    fused(f, x.requires_grad_())


def test_a_value_that_a_single_iteration_of_two_loops_keeps():
    def special_case(x, y):
        out = []
        for i in range(3):
            for j in range(3):
                special, v = (x[i] * y[j]).exp(), x[i] + y[j]
                if i + j == 4:
                    v = special
                out.append(2 * v)
        return torch.stack(out)

    fused(special_case, leaf(3, 2), leaf(3, 2))
