import math

import pytest
import torch
from expecttest import assert_expected_inline
from torch.nn import functional as F

from fxfuse.passes import repeats
from tests.helpers import ALWAYS, fused, leaf
from tests.passes.stages import rewritten

pytestmark = pytest.mark.usefixtures("small_gains_count")

PICKS = [k % 3 for k in range(60)]


def projected(x, w):
    return torch.stack([x[k] @ w for k in PICKS])


def rooted(x, w):
    return torch.stack([(x[k] * w).log() for k in PICKS])


def positive(*shape):
    return leaf(*shape).detach().abs().requires_grad_()


def test_repeated_rows_are_multiplied_once():
    graphs = rewritten(repeats.product_before_gather, projected, leaf(4, 8), leaf(8, 2))
    assert_expected_inline(
        graphs,
        """\
take[i:60, j:8] = take(x0[x1[i], j])
contract[i:60, j:2] = contract(take[i, k], x2[k, j])
-->
take_1[i:4, j:8] = take(x0[i, j])
view[] = view(x1[0])
take_2[i:8] = take(x0[view[], i])
map_2[i:8] = map(detach, take_2)
view_1[i:4, j:8] = view(map_2[j])
map_3[] = map(full)
view_2[i:60] = view(map_3[])
map_4[] = map(full)
view_3[i:4] = view(map_4[])
put[i:4] = put(view_3[x1[j]] = view_2[j])
view_4[i:4, j:8] = view(put[i])
map_5[i:4, j:8] = map(where, view_4, take_1, view_1)
contract_1[i:4, j:2] = contract(map_5[i, k], x2[k, j])
take_3[i:60, j:2] = take(contract_1[x1[i], j])""",
    )


def test_repeated_rows_are_mapped_once():
    graphs = rewritten(repeats.map_before_gather, rooted, positive(4, 8), positive(8))
    assert_expected_inline(
        graphs,
        """\
take[i:60, j:8] = take(x0[x1[i], j])
map_1[i:60, j:8] = map(mul, take, x2)
map_2[i:60, j:8] = map(log, map_1)
-->
take_1[i:4, j:8] = take(x0[i, j])
view[] = view(x1[0])
take_2[i:8] = take(x0[view[], i])
map_3[i:8] = map(detach, take_2)
view_1[i:4, j:8] = view(map_3[j])
map_4[] = map(full)
view_2[i:60] = view(map_4[])
map_5[] = map(full)
view_3[i:4] = view(map_5[])
put[i:4] = put(view_3[x1[j]] = view_2[j])
view_4[i:4, j:8] = view(put[i])
map_6[i:4, j:8] = map(where, view_4, take_1, view_1)
map_7[i:4, j:8] = map(mul, map_6, x2)
take_3[i:60, j:8] = take(map_7[x1[i], j])
map_2[i:60, j:8] = map(log, take_3)""",
    )


@pytest.mark.parametrize("held", [0, math.inf, math.nan])
@pytest.mark.parametrize(("loop", "shape"), [(projected, (8, 2)), (rooted, (8,))])
def test_row_that_is_not_read_may_hold_anything(loop, shape, held):
    x = positive(4, 8)
    x.data[3] = held
    assert "where" in fused(loop, x, positive(*shape))


def test_row_that_is_not_read_raises_nothing():
    def loop(x):
        return torch.stack([torch.linalg.cholesky(x[k]) for k in PICKS])

    x = torch.eye(3).double() * torch.tensor([1, 2, 3, -1])[:, None, None]
    assert "where" in fused(loop, x.requires_grad_())


@pytest.mark.parametrize("rule", repeats.RULES)
@pytest.mark.parametrize(("loop", "shape"), [(projected, (8, 2)), (rooted, (8,))])
def test_rows_that_are_read_once_are_gathered_first(rule, loop, shape):
    assert rewritten(rule, loop, positive(200, 8), positive(*shape)) is None


def network(x, first, second):
    layer = [F.linear(x[k], first, first[:, 0]) for k in PICKS]
    return torch.stack([F.gelu(F.layer_norm(h, [16])) @ second for h in layer])


def test_whole_network_runs_before_the_gather_with_one_set_of_stand_ins():
    became = fused(network, leaf(4, 16), leaf(16, 16), leaf(16, 16))
    assert "2 gather, scatter, where" in became and "layer_norm, gelu" in became


@pytest.mark.inductor
def test_stand_ins_are_compiled():
    # The strided bias also makes Inductor tile the rows of layer_norm's gradient.
    assert "where" in fused(network, leaf(4, 16), leaf(16, 16), leaf(16, 16), options=ALWAYS)


def test_dot_products_of_pairs_come_from_one_matmul():
    def loop(x):
        return torch.stack([(x[i] * x[j]).sum() for i in range(60) for j in range(i)])

    assert "matmul" in fused(loop, leaf(60, 64))


def test_each_row_meets_all_of_a_few_matrices():
    def loop(x, w):
        return torch.stack([w[k] @ x[i] for i, k in enumerate(PICKS)])

    became = fused(loop, leaf(60, 16), leaf(3, 16, 16))
    assert "matmul" in became and "bmm" not in became


def test_stand_in_comes_from_the_same_sample():
    def loop(x, floor):
        return torch.stack([(x[b, k] - floor[b]).sqrt() for b in range(2) for k in PICKS])

    x, floor = positive(2, 4, 8), torch.tensor([-1.0, 100.0]).double()
    x.data[1] += 101
    assert "where" in fused(loop, x, floor.requires_grad_())


def test_half_precision_gradients_are_not_summed_early():
    def loop(x):
        return torch.stack([x[k].bfloat16() for k in PICKS])

    assert rewritten(repeats.map_before_gather, loop, leaf(4, 8)) is None
