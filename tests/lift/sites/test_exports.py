"""What Python is handed after a nest."""

import numpy as np
import pytest
import torch

import fxfuse
from fxfuse._deferred import rows
from tests.helpers import NEVER, assert_same, fused, fusing, leaf, left, same_as_eager

N = 20


def test_results_keep_their_order_in_memory():
    def f(x):
        kept = []
        for row in x:
            last = row.t() * 2
            kept.append(last + 1)
        return [*kept, last]

    x = leaf(N, 3, 4)
    with fusing():
        got = fxfuse.compile(f, options=NEVER)(x)
    assert_same(got, f(x), check_stride=True)


def test_only_the_members_that_were_written_count_as_changed():
    def f(tensors):
        for i, x in enumerate(tensors):
            if i % 2:
                x.add_(1)

    got, want = ([torch.full((3,), float(i)) for i in range(N)] for _ in range(2))
    with fusing():
        fxfuse.compile(f, options=NEVER)(got)
    f(want)
    assert_same(got, want)
    assert [x._version for x in got] == [x._version for x in want]


def last_state(x):
    h = c = x[0] * 0
    shown, states = [], [c]
    for row in x:
        c = (c + h * row).sin() + row
        shown.append(h := c.tanh())
        states.append(c)
    return torch.stack(shown), states[-1]


def last_under_a_branch(x):
    roots = []
    for row in x:
        if row[0] > 0:
            roots.append((row.abs().sqrt(), 1))
    return roots[-1]


def last_is_a_variable_too(x):
    items = []
    for row in x:
        items.append(item := row.exp())
    items[-1].mul_(2)
    return items[-1] is item, item.detach()


def last_of_each_round(x):
    items, total = [], 0
    for _ in iter([1, 2]):
        for row in x:
            items.append(row * total + 1)
        total = items[-1].sum()
    return total


@pytest.mark.parametrize("loop", [last_state, last_under_a_branch, last_is_a_variable_too])
def test_list_of_which_only_the_end_is_read_gets_no_other_items(loop, monkeypatch):
    monkeypatch.setattr(rows, "split", None)
    x = leaf(N, 3)
    x.data[:2], x.data[:3, 0] = 0, 1
    assert fused(loop, x)


def test_end_of_a_list_follows_each_visit():
    assert any(row.became for row in same_as_eager(last_of_each_round, leaf(N, 3)).rows)


def test_list_that_is_also_measured_keeps_all_items():
    def loop(x):
        items = []
        for row in x:
            items.append(row.exp())
        return items[-1], len(items)

    assert fused(loop, leaf(N, 3))


def rescales_a_second_list(x):
    gates = [row.tanh() for row in x]
    values = [row.sin() for row in x]
    for i, gate in enumerate(gates):
        values[i] = values[i] * gate
    return values


def fills_slots(x):
    hidden = [row.tanh() for row in x]
    slots = [None for _ in range(N)]
    for i, h in enumerate(hidden):
        slots[i] = h * 2
    return slots


def counts_classes(x):
    labels = [row.argmax().item() for row in x]
    counts = [0 for _ in range(3)]
    for label in labels:
        counts[label] += 1
    return counts


def keeps_a_list_in_a_dict(x):
    hidden = [row.tanh() for row in x]
    doubled = []
    log = {"doubled": doubled}
    for h in hidden:
        doubled.append(h * 2)
    doubled.append(x[0])
    return log, log["doubled"] is doubled


def reads_variables_finally(x):
    log, count = [], 0
    try:
        hidden = [row.tanh() for row in x]
        count = len(hidden)
        return sum(h * 2 for h in hidden), log
    finally:
        log += [count, len(hidden)]


def differentiates_by_the_last_item(x):
    hidden = [row.tanh() for row in x]
    states = []
    for h in hidden:
        last = h * 2
        states.append(last)
    stacked = torch.stack(states)
    return torch.autograd.grad(stacked.sum(), last)


@pytest.mark.parametrize(
    "region",
    [
        differentiates_by_the_last_item,
        rescales_a_second_list,
        fills_slots,
        counts_classes,
        keeps_a_list_in_a_dict,
        reads_variables_finally,
    ],
)
def test_what_a_region_leaves_is_up_to_date(region):
    fused(region, leaf(N, 3))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_list_that_is_read_without_gradients_keeps_its_own(mode):
    def by_a_call(x):
        outs = [row.tanh() for row in x]
        with mode():
            mean = torch.vstack(outs).mean().item()
        return torch.stack(outs), mean

    def by_a_loop(x):
        outs, mean = [row.tanh() for row in x], 0
        with mode():
            for row in x:
                mean = mean + row / len(outs)
        return torch.stack(outs), mean.sum().item()

    fused(by_a_call, leaf(N, 3))
    fused(by_a_loop, leaf(N, 3))


def padded_and_then_changed(y):
    rows = [y[: i + 1] for i in range(N)]
    padded = torch.nn.utils.rnn.pad_sequence(rows)
    y.mul_(2)
    return padded, torch.cat(rows)


def reversed_and_then_changed(y):
    rows = [y[i % 3 : i + 1 : 2] for i in range(N)]
    rows.reverse()
    y.mul_(2)
    return torch.cat(rows)


def measured_while_changed(y):
    rows = [y[i * i % N] for i in range(N)]
    for i in range(N):
        y[i] = y[i] / len(rows)
    return torch.stack(rows)


@pytest.mark.parametrize(
    "loop", [padded_and_then_changed, reversed_and_then_changed, measured_while_changed]
)
def test_listed_views_follow_their_tensor(loop):
    fused(lambda x: loop(x * 1), leaf(N, 3))


def test_function_with_a_consumer_s_name_gets_what_eager_gives_it():
    def stack(items):
        items[1].mul_(2)
        return items

    def f(x):
        y = x * 1
        views = [y[i] for i in range(N)]
        parts = [x[: i + 1] * 2 for i in range(N)]
        return stack(tuple(views)), stack(parts), y

    fused(f, leaf(N, 3))


def test_float_in_a_list_keeps_its_sum_from_wrapping():
    def f(x):
        parts = [0.5]
        for row in x:
            parts.append((row.abs().sum() > 0).to(torch.uint8) * 100)
        return sum(parts)

    fused(f, leaf(N, 3))


def _center_and_spread(x):
    rows = [row.tanh() for row in x]
    center = torch.stack(rows).mean(0)
    return center, sum((row - 2 * center).pow(2).sum() for row in rows)


def _losses_and_mean(x):
    rows = [row.tanh() for row in x]
    losses = torch.stack([row.pow(2).sum() for row in rows])
    mean = losses.mean()
    return losses, mean


def _view_and_total(x):
    rows = []
    tail = x[1:]
    for row in tail:
        rows.append(row.tanh())
    total = sum(row.pow(2).sum() for row in rows)
    return tail, total


def _attribute_and_total(x):
    holder = torch.nn.Module()
    rows = []
    holder.features = x * 2
    for row in holder.features:
        rows.append(row.tanh())
    total = sum(row.pow(2).sum() for row in rows)
    return holder.features, total


@pytest.mark.parametrize(
    "region", [_center_and_spread, _losses_and_mean, _view_and_total, _attribute_and_total]
)
def test_gradient_passes_through_a_tensor_between_loops(region):
    def f(x):
        between, loss = region(x)
        return torch.autograd.grad(loss + between.sum(), between)

    fused(f, leaf(N, 3))


def _watched_features(x):
    kept, losses = [], []
    for row in x:
        h = row * 2
        kept.append(h)
        losses.append(h.tanh().sum())
    return torch.autograd.grad(sum(losses), kept, allow_unused=True)


def _watched_views(x):
    kept, total = [], 0
    for i in range(len(x)):
        h = x[i]
        kept.append(h)
        total = total + h.tanh().sum()
    return torch.autograd.grad(total, kept, allow_unused=True)


def _watched_entries(x):
    kept, total = {}, 0
    for i, row in enumerate(x):
        kept[i] = row * 2
        total = total + kept[i].tanh().sum()
    kept[3].retain_grad()
    total.backward(retain_graph=True)
    return kept[3].grad


@pytest.mark.parametrize("f", [_watched_features, _watched_views, _watched_entries])
def test_loop_is_left_if_the_gradient_of_items_that_it_uses_is_watched(f):
    assert left(f, leaf(N, 3)) == {"escape"}


def test_watched_items_that_feed_nothing_are_fused():
    def f(x):
        kept, total = [], 0
        for row in x:
            kept.append(row * 2)
            total = total + row.tanh().sum()
        return torch.autograd.grad(total + kept[0].sum(), kept, allow_unused=True)

    fused(f, leaf(N, 3))


def test_items_are_summed_with_a_numpy_number():
    def f(x):
        losses = [row.square().sum() for row in x]
        losses.append(np.log(2))
        return sum(losses)

    fused(f, leaf(N, 2))


def test_locals_lists_only_the_users_variables():
    def f(x):
        doubled = [row * 2 for row in x]
        return torch.stack([row + 1 for row in doubled]), sorted(locals())

    same_as_eager(f, leaf(N, 2))


def test_a_list_that_the_loop_stores_elsewhere_has_all_its_items():
    def stacks(x):
        outputs, history = [], {}
        for row in x:
            outputs.append(row * 2)
            history["outputs"] = outputs
        return torch.stack(outputs), history

    def reads_the_last(x):
        losses, history = [], {}
        for row in x:
            losses.append(row.square().sum())
            history["losses"] = losses
        return losses[-1], history

    def inserts(x):
        outputs = []
        for i in range(len(x)):
            outputs.insert(0, x[i] * 2)
            kept = i, outputs
        return torch.stack(outputs), kept

    def returns_it(x):
        outputs, history = [], {}
        for row in x:
            outputs.append(row * 2)
            history["outputs"] = outputs
        return outputs, history

    for f in (stacks, reads_the_last, inserts):
        assert left(f, leaf(N, 2))
    fused(returns_it, leaf(N, 2))


def test_an_else_clause_runs_before_the_items_are_stacked():
    def changes_the_source(x):
        y, kept = x * 1, []
        for i in range(len(y)):
            kept.append(y[i].clone())
        else:
            y *= 2
        return torch.stack(kept)

    def changes_an_item(x):
        kept = []
        for row in x:
            last = row * 2
            kept.append(last)
        else:
            last *= 2
        return torch.stack(kept)

    fused(changes_the_source, leaf(N, 2))
    fused(changes_an_item, leaf(N, 2))


def test_views_that_outlive_the_loop_that_gave_their_base_a_gradient_can_be_changed():
    def last_row(x):
        y = torch.ones(4, 3, dtype=x.dtype)
        for i in range(4):
            row = y[i]
            y[i] += x[i]
        row *= 2
        return y

    def kept_rows(x):
        y, rows = torch.ones(4, 3, dtype=x.dtype), []
        for i in range(4):
            y[i] += x[i]
            rows.append(y[i])
        rows[1] *= 2
        return y

    fused(last_row, leaf(4, 3))
    fused(kept_rows, leaf(4, 3))
