"""Slices, masks and index lists whose length differs between iterations."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import fused, leaf, left, raises_as_eager, same_as_eager

N = 24  # more sizes than could be grouped
LENGTHS = [1 + k * 7 % N for k in range(N)]
W = torch.randn(3, 3, dtype=torch.float64)


def over_prefixes(x, lengths, body):
    return torch.stack([body(x[i, :n]) for i, n in enumerate(lengths)])


def over_suffixes(x, lengths, body):
    return torch.stack([body(x[i, -n:]) for i, n in enumerate(lengths)])


def over_masks(x, lengths, body):
    order = torch.arange(N) * 5 % N
    return torch.stack([body(x[i][order < n]) for i, n in enumerate(lengths)])


def over_segments(x, lengths, body):
    rows = x.flatten(0, 1)
    return torch.stack([body(rows[i * N : i * N + n]) for i, n in enumerate(lengths)])


def over_groups(x, lengths, body):
    labels = torch.arange(N).repeat_interleave(torch.tensor(lengths))
    labels, rows = (
        labels[labels.sin().add(torch.arange(len(labels)).cos()).argsort()],
        x.flatten(0, 1),
    )
    rows = rows[: len(labels)]
    return torch.stack([body(rows[labels == k]) for k in range(N)])


def over_rows_of_a_mask(x, lengths, body):
    masks = torch.arange(N) * 5 % N < torch.tensor(lengths)[:, None]
    return torch.stack([body(x[i, masks[i]]) for i in range(N)])


def over_index_lists(x, lengths, body):
    lists = [list(range(n)) for n in lengths]
    out = []
    for i in range(N):
        out.append(body(x[i][lists[i]]))
    return torch.stack(out)


BODIES = {
    "sum": lambda r: r.sum(0),
    "mean": lambda r: r.mean(),
    "prod": lambda r: r.prod(0),
    "max": lambda r: r.max(),
    "min with indices": lambda r: r.min(0).values * r.min(0)[1],
    "argmax": lambda r: r[:, 0].argmax(),
    "logsumexp": lambda r: r.logsumexp(dim=0, keepdim=True),
    "norm": lambda r: r.norm(dim=1).sum(),
    "centred": lambda r: ((r - r.mean(0)) ** 2).sum(0) / r.size(0),
    "normalised": lambda r: (r.exp() / r.exp().sum()).square().sum(),
    "softmax": lambda r: r[:, 0].softmax(0) @ r,
    "attention": lambda r: (torch.softmax(r @ r.T, -1) @ r).mean(0),
    "gram": lambda r: r.t().mm(r),
    "linear": lambda r: F.linear(r, W).tanh().amax(0),
    "layer norm": lambda r: F.layer_norm(r, (3,)).sum(0),
    "ends": lambda r: r[0] * r[-1] + r[len(r) // 2],
    "differences": lambda r: (r[1:] - r[:-1]).abs().sum(),
    "mask": lambda r: r[r[:, 0] > 0].sum(0),
    "builtins": lambda r: max(r[:, 0]) - min(r[:, 1]) + sum(r[:, 2]),
    "weights": lambda r: (r * torch.arange(len(r))[:, None]).sum(0),
    "reshape": lambda r: r.view(1, -1, 3).unsqueeze(0).sum(2),
    "pad": lambda r: F.pad(r, (0, 0, 0, N - r.shape[0])),
    "cat with zeros": lambda r: torch.cat([r, r.new_zeros(N + 1 - len(r), 3)]),
    "cat across": lambda r: torch.cat([r, r * r], 1).sum(0),
    "cumsum": lambda r: r.cumsum(0).square().sum(0),
    "mse": lambda r: F.mse_loss(r[:, 0], r[:, 1]),
    "cross entropy": lambda r: F.cross_entropy(r, r.argmin(1)),
    "bce": lambda r: F.binary_cross_entropy(r[:, 0].sigmoid(), (r[:, 1] > 0).double()),
    "log softmax": lambda r: r.log_softmax(0).square().sum(0) + r.log_softmax(1).sum(0),
    "any and all": lambda r: (r > 1).any(0) * r[0] + (r > -1).all(),
    "norms": lambda r: r.norm() + r.norm(p=1, dim=0) + F.normalize(r, dim=0).sum(0),
    "sort": lambda r: (r.sort(0, True).values * r.argsort(0)).sum(0),
    "sort each row": lambda r: r.topk(2).values.sum(0) + r.sort()[0][:, 1:].mean(0),
    "flip": lambda r: (r.flip(0) * r).sum(0) + r.flip([0, 1])[0],
    "diff": lambda r: r.diff(dim=0).square().sum(0),
    "pairs": lambda r: (r[:, None] - r).square().sum(-1).neg().softmax(1).amax(0).sum(),
    "close pairs": lambda r: (d := (r[:, None] - r).square().sum(-1))[d < 2].sum(),
    "repeat": lambda r: (r.repeat(len(r), 1).view(len(r), -1, 3) * r[:, None]).max(1)[0].sum(0),
    "flatten": lambda r: r.flatten()[1:].softmax(0)[0] + r.T.reshape(-1)[len(r)],
    "columns": lambda r: torch.stack([a * b for a, b in zip(r.unbind(1), r.T, strict=True)], 1).sum(
        0
    ),
    "chunks": lambda r: r.chunk(2, dim=1)[0].sum(0) + r.split([1, 2], -1)[1].narrow(1, 0, 2)[0],
    "cat along": lambda r: torch.cat([r[:1], r * 2, r[r[:, 0] > 0]]).softmax(0)[-1],
    "index": lambda r: r[r[:, 0].argsort()][0] + r[[0, -1]].sum(0) + r[r[:, 1].argmax()],
    "nonzero": lambda r: r.index_select(0, (r[:, 0] > 0).nonzero().squeeze(1)).sum(0),
    "gather": lambda r: r.gather(1, r.argmax(1, keepdim=True)).sum(),
    "in place": lambda r: F.relu((r * 2).mul_(r), inplace=True).clone().add_(1).sum(0),
    "full like": lambda r: (torch.full_like(r, len(r)) * r + r[0].expand_as(r)).sum(0),
    "moved": lambda r: r.movedim([0, 1], [1, 0]).sum(1),
}


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize(
    "loop",
    [
        over_prefixes,
        over_suffixes,
        over_masks,
        over_rows_of_a_mask,
        over_segments,
        over_groups,
        over_index_lists,
    ],
)
def test_ragged_op_fuses(loop, body):
    report = same_as_eager(loop, leaf(N, N, 3), LENGTHS, BODIES[body])
    assert report.rows[0].reason is None, str(report)


def test_spread_of_at_least_two_elements():
    lengths = [max(n, 2) for n in LENGTHS]
    fused(over_prefixes, leaf(N, N, 3), lengths, lambda r: r.std(0) + r.var())


@pytest.mark.parametrize("body", ["mean", "softmax", "attention", "linear", "centred"])
def test_padding_that_is_not_finite_reaches_nothing(body):
    x = leaf(N, N, 3)
    for i, n in enumerate(LENGTHS):
        x.data[i, n:] = torch.nan
    fused(over_prefixes, x, LENGTHS, BODIES[body])


def test_shared_base_is_not_repeated_unless_it_is_not_finite():
    def look_back(x):
        return torch.stack([(x[:t] @ x[t]).softmax(0) @ x[:t] for t in range(1, len(x) - 1)])

    x = leaf(200, 8)
    assert "matmul" in fused(look_back, x)
    x.data[-1] = torch.inf
    fused(look_back, x)


def test_empty_slices_sum_to_zero_and_have_no_maximum():
    lengths = [n - 1 for n in LENGTHS]
    fused(over_prefixes, leaf(N, N, 3), lengths, lambda r: r.sum(0) + r.mean(0))
    assert raises_as_eager(over_prefixes, leaf(N, N, 3), lengths, lambda r: r.amax(0)) == {"raises"}


def test_ragged_stores():
    def pack(x, lengths):
        out, total = torch.zeros_like(x), torch.zeros_like(x[0])
        for i, n in enumerate(lengths):
            out[i, -n:] = x[i, :n] * 2
            total[:n] += x[i, :n]
            out[i, : N - n] = -1
        return out, total

    fused(pack, leaf(N, N, 3), LENGTHS)


def test_masked_update():
    def centre(x, labels):
        out = x.clone()
        for k in range(N):
            members = torch.where(labels == k)[0]
            out[members] -= x[members].mean(0)
        return out

    fused(centre, leaf(sum(LENGTHS), 3), torch.arange(N).repeat_interleave(torch.tensor(LENGTHS)))


def test_ragged_items_are_concatenated_or_padded():
    def stretch(x, counts):
        runs = [row.expand(n, -1) * 2 for row, n in zip(x, counts, strict=True)]
        return torch.cat(runs), len(runs), torch.nn.utils.rnn.pad_sequence(runs)

    fused(stretch, leaf(N, 3), [n - 1 for n in LENGTHS])


def test_ragged_items_cannot_be_stacked():
    fused(over_prefixes, leaf(N, N, 3), [5] * N, lambda r: r * 2)
    assert not raises_as_eager(over_prefixes, leaf(N, N, 3), LENGTHS, lambda r: r * 2)


def test_list_of_varying_length_is_stacked_in_each_lane():
    def pool(x, lengths):
        out = []
        for i, n in enumerate(lengths):
            out.append(torch.stack([x[i, j].tanh() for j in range(n)]).mean(0))
        return torch.stack(out)

    fused(pool, leaf(N, N, 3), LENGTHS)


def test_tensors_of_many_lengths_from_many_branches_are_joined_again():
    def f(x):
        total = 0
        for row in x:
            for last in range(len(row) - 1, -1, -1):
                if row[last] > 1.5:
                    row = row[: last + 1]
                    break
            total = total + row.softmax(0)[0] * len(row)
        return total

    x = leaf(60, 40)
    assert fused(f, x)


def test_a_mask_that_is_false_in_every_lane_stores_nothing():
    def f(x, lengths, limit):
        found = []
        for i, n in enumerate(lengths):
            pairs = x[i, :n, None] * x[i, :n]
            pairs[pairs > limit] = 0
            found.append(pairs.sum())
        return torch.stack(found)

    for limit in (0.5, 1e9):
        fused(f, leaf(30, 40), list(range(2, 32)), limit)


def test_an_offset_is_added_to_indices_of_many_lengths():
    def f(x, lengths):
        found, seen = [], 0
        for i, n in enumerate(lengths):
            found.append((x[i, :n] > 0).nonzero()[:, 0] + seen)
            seen += n
        return torch.cat(found)

    fused(f, leaf(30, 70), list(range(2, 62, 2)))


def test_parameters_of_many_lengths_are_packed():
    def f(codes, query):
        return torch.stack([(code @ query).logsumexp(0) for code in codes])

    fused(f, torch.nn.ParameterList(leaf(n, 3) for n in range(1, 30)), leaf(3))


@pytest.mark.parametrize(
    "shape", [lambda n: (3, n), lambda n: (2, n, 3), lambda n: (n, 2, n % 5 + 1)]
)
def test_tensors_may_differ_along_any_dimensions(shape):
    def f(tensors):
        return torch.stack([x.softmax(1).square().sum() for k, x in enumerate(tensors) if k % 4])

    fused(f, [leaf(*shape(n)) for n in range(1, 40)])


@pytest.mark.parametrize("shape", [(2, 3, -1), (2, -1), (2, 3, -1, 2), (2, -1, 3), (6, -1)])
def test_reshape_keeps_the_dimensions_in_front_of_a_ragged_one(shape):
    def loop(x, lengths):
        parts = [x[i, :, :, :n].reshape(shape) for i, n in enumerate(lengths)]
        return torch.cat([part.cumsum(shape.index(-1)).sin().flatten() for part in parts])

    assert fused(loop, leaf(N, 2, 3, N, 2), LENGTHS)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8])
@pytest.mark.parametrize(
    "body", [lambda x: x.logsumexp(0), lambda x: x.softmax(0, dtype=torch.float32)[0]]
)
def test_padding_of_integers_adds_no_exponential(body, dtype):
    fused(over_prefixes, (torch.rand(N, N, 3) < 0.5).to(dtype), LENGTHS, body)


def test_draw_from_a_slice_that_is_narrower_than_its_source():
    def scores(x):
        torch.manual_seed(0)
        return over_prefixes(x, LENGTHS, lambda part: (part.sigmoid().bernoulli() * part).sum())

    fused(scores, leaf(N, N + 2, 3))


def test_index_that_is_empty_in_every_iteration():
    def picked(x, index):
        return sum(x[i, :n][index[i][index[i] >= 0]].sum() for i, n in enumerate(LENGTHS))

    assert "internal" not in left(picked, leaf(N, N, 3), torch.full((N, 4), -1))


def test_padding_value_that_the_dtype_cannot_hold():
    def padded(x):
        return torch.stack([F.pad(x[i, :n], (0, N - n), value=-100) for i, n in enumerate(LENGTHS)])

    raises_as_eager(padded, torch.ones(N, N, dtype=torch.uint8))


@pytest.mark.parametrize("step", [0, 1])
def test_the_winner_of_a_python_max_cannot_change_under_autograd(step):
    def raised(x):
        found = []
        for i in range(len(x)):
            best = max(x[i, : 2 + step * i] * 2)
            best += 1
            found.append(best)
        return found

    raises_as_eager(raised, leaf(6, 8))
    same_as_eager(raised, torch.randn(6, 8))
