"""Dicts, sets and attributes that a loop changes. Each program returns what it changed."""

import collections
import types

import pytest
import torch
from torch import nn

from tests.helpers import fused, leaf, left, raises_as_eager, same_as_eager

LABELS = [2, 0, 2, 1, 1, 2, 5, 0] * 3


def last_by_key(x, labels):
    last = {1: None}
    for row, label in zip(x, labels, strict=True):
        last[label] = row.sum().item()
    return list(last.items())


def read_after_store(x, labels):
    last, out = {k: torch.zeros(3, dtype=x.dtype) for k in range(6)}, []
    for i in range(len(x)):
        last[labels[i]] = x[i].sin()
        out.append(last[i % 3] * 2)
    return torch.stack(out)


def sums_by_key(x, labels):
    sums, counts = {}, collections.Counter()
    for row, label in zip(x, labels, strict=True):
        sums[label] = sums.get(label, 0) + row.sin()
        counts[label] += 1
    return list(sums.items()), list(counts.items())


def floats_by_key(x, labels):
    sums = collections.defaultdict(float)
    for i, label in enumerate(labels):
        sums[label] += x[i, 0].item()
        sums[label + 1] -= 0.1
    return list(sums.items())


def counts_in_a_nest(x, labels):
    counts = [0] * 6
    for i in range(4):
        for label in labels[i:]:
            counts[label] += i
    return counts


def checked_then_added(x, labels):
    sums = {}
    for row, label in zip(x, labels, strict=True):
        if label not in sums:
            sums[label] = torch.zeros(3, dtype=x.dtype)
        sums[label] += row.exp()
    return list(sums.items())


def grouped_by_default(x, labels):
    groups = collections.defaultdict(list)
    for i, label in enumerate(labels):
        groups[label].append(x[i] * 2)
        groups[label + 1].append(x[i] * 3)
    return list(groups.items())


def grouped_by_setdefault(x, labels):
    groups = {0: [-1]}
    for i, label in enumerate(labels):
        groups.setdefault(label, []).append(i)
    return list(groups.items())


def grouped_by_a_test(x, labels):
    groups = {}
    for i, label in enumerate(labels):
        if label in groups:
            groups[label].append(i)
        else:
            groups[label] = [i]
    return list(groups.items())


def first_of_each(x, labels):
    seen, total = set(), 0
    for i, label in enumerate(labels):
        if label in seen:
            continue
        seen.add(label)
        total = total + x[i].exp()
    return total, list(seen)


def memo(x, labels):
    cache, total = {}, 0
    for i, label in enumerate(labels):
        if label not in cache:
            cache[label] = x[label].exp()
        total = total + cache[label] * i
    return total, list(cache.items())


def dict_in_each_iteration(x, labels):
    out = []
    for i in range(len(x)):
        parts = {"a": x[i].sin(), "b": x[i].cos(), **{f"n{k}": x[i] * k for k in range(2)}}
        parts["a"] = parts.pop("b") + parts.get("c", 1)
        out.append(sum(parts.values()) * len(parts))
    return torch.stack(out)


def groups_in_each_iteration(x, labels):
    out = []
    for i in range(len(x)):
        groups = collections.defaultdict(list)
        for j in range(20):
            groups[(labels[j] + i) % 3].append(x[j] * x[i])
        out.append(sum(torch.stack(rows).sum() * k for k, rows in groups.items()))
    return torch.stack(out)


def records(x, labels):
    return [
        {"label": k, "mean": row.mean(), "tags": [k, 1]} for row, k in zip(x, labels, strict=True)
    ]


def running_attributes(x, labels):
    meter = types.SimpleNamespace(total=0, count=0, last=None)

    def update(value):
        meter.last = value
        meter.total += value
        if value.sum() > 0:
            meter.count += 1

    for row in x:
        update(row.tanh())
    return meter.total, meter.count, meter.last


def state_in_a_dict(x, labels):
    state = {"h": x[0] * 0, "step": 0}
    for row in x:
        state["step"] += 1
        state["h"] = (state["h"] + row / state["step"]).tanh()
    return list(state.items())


def list_mapped_in_place(x, labels):
    parts = list(x.unbind())
    for i, part in enumerate(parts):
        parts[i] = part.sin() + parts[i]
    return parts


def item_from_the_one_before(x, labels):
    states = [x[0] * 0] * len(x)
    for t in range(1, len(x)):
        states[t] = (states[t - 1] + x[t]).tanh()
    return torch.stack(states)


def values_replaced_while_iterating(x, labels):
    table = dict(enumerate(x))
    for k, value in table.items():
        table[k] = value * k
    return list(table.items())


def buckets(x, labels):
    found = ([], [], [])
    for i, label in enumerate(labels):
        found[label % 3].append(x[i].sum())
    return found


@pytest.mark.parametrize(
    "program",
    [
        last_by_key,
        read_after_store,
        sums_by_key,
        floats_by_key,
        counts_in_a_nest,
        checked_then_added,
        grouped_by_default,
        grouped_by_setdefault,
        grouped_by_a_test,
        first_of_each,
        memo,
        dict_in_each_iteration,
        groups_in_each_iteration,
        records,
        running_attributes,
        state_in_a_dict,
        list_mapped_in_place,
        item_from_the_one_before,
        values_replaced_while_iterating,
        buckets,
    ],
)
def test_changes_are_those_of_the_loop_in_its_order(program):
    assert fused(program, leaf(len(LABELS), 3), LABELS)


def test_a_module_keeps_its_last_attributes_and_buffers():
    class Watcher(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(3, dtype=torch.float64))

        def forward(self, row):
            self.seen = row * 2
            self.mean = 0.9 * self.mean + 0.1 * row.detach()
            return self.seen + 1

    def loop(x, watcher):
        return torch.stack([watcher(row) for row in x]), watcher.seen, watcher.state_dict()["mean"]

    assert fused(loop, leaf(20, 3), Watcher())


def test_a_dict_that_is_read_whole_while_it_grows_is_left():
    def loop(x):
        seen, sizes = {}, []
        for i in range(len(x)):
            sizes.append(x[i] * len(seen))
            seen[i % 5] = i
        return torch.stack(sizes)

    assert left(loop, leaf(20, 3)) == {"recurrence"}


def test_a_dict_that_grows_while_it_is_iterated_over_raises():
    def loop(table):
        for k in table:
            table[k + 100] = 0

    assert raises_as_eager(loop, dict.fromkeys(range(20), 1))


def test_the_iterations_before_an_error_have_had_their_effects_once():
    def loop(x, counts, places):
        for place in places:
            counts[place % 3] += 1
            x[place].sum()

    assert raises_as_eager(loop, leaf(20, 3), {0: 0, 1: 0, 2: 0}, [*range(15), 99, 2]) == {"raises"}


def test_a_refusal_names_a_carried_attribute_as_the_user_does():
    def loop(x, box):
        rows = []
        for i in range(len(x)):
            rows.append(x[i] * len(box.text))
            box.text = box.text + str(int(rows[-1].sum()))
        return torch.stack(rows)

    report = same_as_eager(loop, leaf(20, 3), types.SimpleNamespace(text=""))
    assert report.rows[0].cause == "needs a value from the previous iteration (text)"


def test_a_dict_may_be_made_from_an_iterator():
    def f(x, names):
        found = []
        for row in x:
            by_name = dict(zip(names, row, strict=True))
            by_place = dict(enumerate(row))
            counts = collections.Counter(name[0] for name in names)
            found.append(by_name["ab"] * by_place[2] * counts["a"])
        return torch.stack(found)

    fused(f, leaf(20, 3), ["ab", "ac", "b"])


@pytest.mark.parametrize("shape", [(), (2,)])
def test_tensors_with_equal_values_are_different_keys(shape):
    def f(x, a, b):
        out = []
        for row in x:
            found = {a: row * 2, b: row.sin()}
            out.append(found[a] - found[b] * 3)
        return torch.stack(out)

    fused(f, leaf(5, 3), torch.ones(shape), torch.ones(shape))
