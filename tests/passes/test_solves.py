import pytest
import torch
from expecttest import assert_expected_inline

from fxfuse.passes import solves
from tests.helpers import fused, leaf
from tests.passes.stages import rewritten

SOLVES = {
    "vector": lambda a, b: torch.linalg.solve(a, b[:, 0]),
    "matrix": lambda a, b: torch.linalg.solve(a, b),
    "triangular": lambda a, b: torch.linalg.solve_triangular(a, b, upper=False),
    "cholesky": lambda a, b: torch.cholesky_solve(b, a, upper=True),
}


def matrices(count):
    return (leaf(count, 3, 3) + 9 * torch.eye(3)).detach().requires_grad_()


def test_right_sides_become_columns():
    def loop(a, b):
        return torch.stack([torch.linalg.solve(a[0], row) for row in b])

    graphs = rewritten(solves.lanes_to_columns, loop, matrices(1), leaf(12, 3))
    assert_expected_inline(
        graphs,
        """\
take[i:3, j:3] = take(x0[0, i, j])
take_1[i:12, j:3] = take(x1[i, j])
map_1[i:12, j:3] = map(solve, take, take_1)
-->
take[i:3, j:3] = take(x0[0, i, j])
take_1[i:12, j:3] = take(x1[i, j])
view[i:3, j:12] = view(take_1[j, i])
reshape[i:3, j:12] = reshape(view)
map_2[i:3, j:12] = map(solve, take, reshape)
reshape_1[i:3, j:12] = reshape(map_2)
view_1[i:12, j:3] = view(reshape_1[j, i])""",
    )


@pytest.mark.parametrize("solve", SOLVES.values(), ids=SOLVES)
def test_each_matrix_is_factored_once(solve):
    def loop(a, b):
        return torch.stack([solve(matrix, side) for side in b for matrix in a])

    assert rewritten(solves.lanes_to_columns, loop, matrices(4), leaf(3, 3, 2))


def test_solve_from_the_right_stays():
    def loop(a, b):
        return torch.stack([torch.linalg.solve(a[0], side, left=False) for side in b])

    assert rewritten(solves.lanes_to_columns, loop, matrices(1), leaf(12, 3, 3)) is None


def test_batch_of_matrices_shares_each_right_side():
    def loop(a, b):
        return torch.stack([torch.linalg.solve(a, side) for side in b])

    fused(loop, matrices(2), leaf(2, 3, 2))
    fused(loop, matrices(3), leaf(3, 3, 2))


def test_right_side_with_a_batch_keeps_its_shape():
    def loop(a, b):
        return torch.stack([torch.linalg.solve(matrix, side) for matrix in a for side in b])

    fused(loop, matrices(3), leaf(3, 1, 3, 3))


def test_each_factorisation_keeps_its_own_pivots():
    def loop(a, b):
        found = []
        for matrix in a:
            factors, pivots = torch.linalg.lu_factor(matrix)
            for side in b:
                found.append(torch.linalg.lu_solve(factors, pivots, side))
        return torch.stack(found)

    swapped = torch.stack([x.roll(k, 0) for k, x in enumerate(matrices(3).detach())])
    fused(loop, swapped.requires_grad_(), leaf(4, 3, 2))
