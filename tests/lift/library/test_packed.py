"""Packed rows and groups: ties, NaN, empty segments, branches, stores, and the cost of skew."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import fxfuse
from fxfuse._lower import plan
from tests.helpers import NEVER, fused, fusing, leaf, raises_as_eager

GROUPS, ROWS = 24, 400
W = torch.randn(3, 3, dtype=torch.float64)


def labelled(empty=()):
    """Labels in no order, of which the later ones are more common."""
    labels = torch.cat([torch.arange(GROUPS), (torch.rand(ROWS - GROUPS).sqrt() * GROUPS).long()])
    return labels.masked_fill(torch.isin(labels, torch.tensor(empty)), GROUPS - 1)[
        torch.randperm(ROWS)
    ]


def per_group(x, labels, body):
    return torch.stack([body(x[labels == k]) for k in range(GROUPS)])


def per_prefix(x, lengths, body):
    return torch.stack([body(x[i, :n]) for i, n in enumerate(lengths)])


EXTREMES = {
    "amax": lambda r: r.amax(0),
    "min": lambda r: r.min(),
    "max with places": lambda r: r.max(0).values + r.max(0).indices,
    "argmin": lambda r: r.argmin(0) + r.argmin(),
    "sort": lambda r: r.sort(0).values[0] + r.argsort(0, descending=True)[-1],
}


@pytest.mark.parametrize("body", EXTREMES)
@pytest.mark.parametrize("tie", [0.0, -math.inf, math.inf])
def test_ties_go_where_eager_sends_them(body, tie):
    x = leaf(ROWS, 3)
    x.data = x.data.round().masked_fill(torch.rand(ROWS, 3) < 0.8, tie)
    fused(per_group, x, labelled(), EXTREMES[body])
    rows = x.detach().view(20, 20, 3).requires_grad_()
    fused(per_prefix, rows, [20 - k // 2 for k in range(20)], EXTREMES[body])


@pytest.mark.parametrize(
    "body",
    [
        lambda r: r.amax(0),
        lambda r: r.max(0).values + r.argmin(0),
        lambda r: r.softmax(0)[0],
        lambda r: r.logsumexp(0),
        lambda r: r.sort(0).values[-1],
    ],
)
def test_nan_stays_in_its_own_group(body):
    x = leaf(ROWS, 3)
    x.data[::70, 1] = torch.nan
    fused(per_group, x, labelled(), body)


def test_empty_groups():
    x, labels = leaf(ROWS, 3), labelled(empty=(0, 7))
    fused(per_group, x, labels, lambda r: r.sum(0) + r.norm() + (r > 0).all() + r.softmax(0).sum())
    fused(per_group, x, labels, lambda r: torch.stack([r.mean(0), r.logsumexp(0)]))
    assert raises_as_eager(per_group, x, labels, lambda r: r.amax(0)) == {"raises"}


def test_group_that_a_branch_drops_sends_no_nan():
    def f(x, labels):
        total = 0
        for k in range(GROUPS):
            roots = x[labels == k].sqrt() + 1
            best, shares, copy = roots.max(0).values, roots.softmax(0), roots + 1
            copy[0] = 1
            if k % 3:
                total = total + best + (shares * copy).sum(0)
        return total

    labels = labelled()
    x = torch.rand(ROWS, 3).double().add(1).masked_fill(labels[:, None] % 3 == 0, 0)
    fused(f, x.requires_grad_(), labels)


def test_groups_are_written():
    def f(x, labels):
        out, counts = torch.zeros_like(x), torch.zeros(ROWS)
        for k in labels.unique():
            members = labels == k
            if members.sum() > 3:
                out[members] = x[members] - x[members].mean(0)
                out[members, 0] *= 2
            counts[members.nonzero().view(-1)] += k
        return out, counts

    fused(f, leaf(ROWS, 3), labelled())


def test_groups_within_each_sample_and_under_a_condition():
    def f(x, labels, limits):
        out = []
        for b in range(len(x)):
            for k in range(GROUPS):
                out.append(x[b][(labels[b] == k) & (x[b, :, 0] > limits[k])].sum(0))
        return torch.stack(out)

    labels = torch.stack([labelled().float() for _ in range(3)])
    labels[:, 0] = torch.nan
    fused(f, leaf(3, ROWS, 3), labels, torch.randn(GROUPS))


def test_groups_of_a_matrix_and_its_blocks():
    def f(x, choice):
        out = []
        for k in range(GROUPS):
            rows, ranks = torch.where(choice == k)
            out.append(x[rows, ranks].sum() + x[rows[:, None], rows % 3].square().sum())
        return torch.stack(out)

    fused(f, leaf(ROWS // 2, 3), labelled().view(-1, 2))


def test_boxes_whose_bounds_are_tensors():
    def f(images, boxes):
        canvas, means = images * 1, []
        for i, (top, left_, bottom, right) in enumerate(boxes):
            means.append(images[i, :, top:bottom, left_:right].mean((1, 2)))
            canvas[i, :, top:bottom, left_:right] = images[i, :, :1, :1]
            canvas[i, :, top:bottom, left_] *= images[i, 0, 0, 0]
        return canvas, torch.stack(means)

    for side in (8, 40):
        corner = torch.randint(side - 6, (GROUPS, 2))
        boxes = torch.cat([corner, corner + torch.randint(1, 7, (GROUPS, 2))], 1)
        fused(f, leaf(GROUPS, 2, side, side), boxes)


def test_store_under_a_mask_of_each_row():
    def f(x):
        out = []
        for row in x:
            y = row * 2
            y[y < 0] = 0
            y[row > 1] *= row[0]
            large = row > 0.5
            y[large] = row[large].log()
            out.append(y)
        return torch.stack(out)

    fused(f, leaf(GROUPS, 30))


def test_anomaly_mode_finds_nothing_in_the_padding():
    x = (torch.rand(20, 20, 3) * 0.9).requires_grad_()
    with torch.autograd.set_detect_anomaly(True):
        fused(per_prefix, x, [20 - k // 2 for k in range(20)], lambda r: r.acos().softmax(1).sum(0))


class Elements(TorchDispatchMode):
    """Counts the elements that ops make."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if torch.is_tensor(result) and not func.is_view:
            self.count += result.numel()
        return result


def elements_made(monkeypatch, function, *args):
    """By the fused graphs of one call."""
    counter, run = Elements(), plan.Plan.run

    def counted(*given, **named):
        with counter:
            return run(*given, **named)

    with monkeypatch.context() as patch, fusing():
        patch.setattr(plan.Plan, "run", counted)
        fxfuse.compile(function, options=NEVER)(*args)
    return counter.count


def statistics(x, labels, count):
    out = []
    for k in range(count):
        if (labels == k).any():
            r = F.linear(x[labels == k], W).relu()
            out.append((r.softmax(0) * r.sort(0).values).amax(0) / (labels == k).sum())
    return torch.stack(out)


def test_work_for_groups_grows_with_the_rows(monkeypatch):
    small, large = (
        elements_made(monkeypatch, statistics, leaf(10 * n, 3), torch.randint(n, (10 * n,)), n)
        for n in (50, 500)
    )
    assert large < 11 * small


@pytest.mark.parametrize(
    "body",
    [lambda r: r[:, 0].softmax(0) @ r, lambda r: r.flip(0).var(0), lambda r: r.cumprod(0).sum(0)],
)
def test_a_few_long_segments_cost_what_their_elements_cost(body, monkeypatch):
    def f(x, bounds):
        return torch.stack([body(x[a:b]) for a, b in itertools.pairwise(bounds)])

    def made(lengths):
        bounds = [0, *torch.tensor(lengths).cumsum(0).tolist()]
        return elements_made(monkeypatch, f, leaf(bounds[-1], 3), bounds)

    assert made([2, 3] * 500 + [2500]) < 4 * made([4, 6] * 500)


@pytest.mark.parametrize("lengths", [[5] * 12, [1, 2, 3] * 3 + [900, 4, 5]])
def test_tensor_that_is_overwritten_whole_hands_zeros_to_its_source(lengths):
    def overwritten(x, w):
        rows = []
        for i, length in enumerate(lengths):
            row = x[i, :length] * 2
            row[:] = w[i]
            rows.append(row)
        return rows

    fused(overwritten, leaf(12, 900, 3), leaf(12, 3))
