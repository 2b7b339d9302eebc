import torch
from expecttest import assert_expected_inline

from fxfuse.passes import scatters
from tests.helpers import fused, leaf
from tests.passes.stages import rewritten


def test_lanes_that_add_to_one_place_are_summed_first():
    def loop(x):
        out = x[:, 0] * 0
        for i in range(8):
            for k in range(3):
                out[i] += x[i, k]
        return out

    graphs = rewritten(scatters.sum_before_adding, loop, leaf(8, 3))
    assert_expected_inline(
        graphs,
        """\
take[i:8, j:3] = take(x1[i, j])
put[i:8] = put(x0[j] += take[j, k])
-->
take[i:8, j:3] = take(x1[i, j])
sum_1[i:8] = sum(take, (1,))
put_1[i:8] = put(x0[j] += sum_1[j])""",
    )


def test_strided_store_goes_through_a_view():
    def loop(x):
        out = torch.zeros_like(x)
        for i in range(0, 8, 2):
            out[i] = x[i + 1]
        return out

    graphs = rewritten(scatters.affine_put_to_assign, loop, leaf(8, 3))
    assert_expected_inline(
        graphs,
        """\
take[i:4, j:3] = take(x1[2*i + 1, j])
put[i:8, j:3] = put(x0[2*k, l] = take[k, l])
-->
take[i:4, j:3] = take(x1[2*i + 1, j])
assign[i:8, j:3] = assign(x0[2*k, l] = take[k, l])""",
    )


def test_overlapping_additions_stay_a_scatter():
    def loop(x):
        out = x.new_zeros(10)
        for i in range(8):
            out[i : i + 3] += x[i]
        return out

    assert rewritten(scatters.affine_put_to_assign, loop, leaf(8, 3)) is None


def test_stores_that_tile_a_tensor_are_a_reshape():
    def loop(x):
        out = x.new_zeros(24)
        for i in range(8):
            out[3 * i : 3 * i + 3] = x[i]
        return out

    graphs = rewritten(scatters.covering_assign_to_reshape, loop, leaf(8, 3))
    assert_expected_inline(
        graphs,
        """\
take[i:8, j:3] = take(x1[i, j])
assign[i:24] = assign(x0[3*j + k] = take[j, k])
-->
take[i:8, j:3] = take(x1[i, j])
view[i:8, j:3] = view(take[i, j])
reshape[i:24] = reshape(view)
assign_1[i:24] = assign(x0[i] = reshape[i])""",
    )


def test_blocks_with_gaps_stay_a_scatter_if_the_last_gap_is_cut_off():
    def loop(x, rows):
        out = x.new_ones(rows)
        for i in range(8):
            out[3 * i : 3 * i + 2] = x[i]
        return out

    assert rewritten(scatters.affine_put_to_assign, loop, leaf(8, 2), 24)
    assert rewritten(scatters.affine_put_to_assign, loop, leaf(8, 2), 23) is None


def test_a_sum_of_rows_that_are_mostly_zeros_never_makes_them():
    def loop(x, starts):
        total = 0
        for i in range(8):
            row = x.new_zeros(12)
            row[starts[i] : starts[i] + 3] = x[i]
            total = total + row
        return total

    graphs = rewritten(scatters.sum_of_scattered, loop, leaf(8, 3), [4, 0, 9, 2, 7, 1, 5, 3])
    assert_expected_inline(
        graphs,
        """\
map_1[] = map(full)
take[i:8, j:12] = take(map_1[])
take_1[i:8, j:3] = take(x0[i, j])
put[i:8, j:12] = put(take[i, x1[i, k]] = take_1[i, k])
sum_1[i:12] = sum(put, (0,))
-->
take_1[i:8, j:3] = take(x0[i, j])
zeros[i:12] = zeros()
put_1[i:12] = put(zeros[x1[j, k]] += take_1[j, k])""",
    )


def test_sum_of_stores_into_a_tensor_filled_by_keywords():
    def f(x):
        total = 0
        for i in range(6):
            row = torch.full(size=(6,), fill_value=2.0, dtype=x.dtype)
            row[i] = x[i]
            total = total + row
        return total

    fused(f, leaf(6))
