"""Loops that do no tensor work run as written, and every loop is timed."""

import dataclasses
import sys
import time
from unittest import mock

import pytest
import torch
from torch import nn

import fxfuse
from benchmarks.programs.batch_12.repeated_phrases import RepeatedPhrases, mark_repeats
from tests.helpers import WEIGHED, leaf, left, same_as_eager


def clean(word):
    return word.strip(".").lower()


@dataclasses.dataclass
class Tree:
    children: list


def size(tree):
    return 1 + (size(tree.children[0]) + size(tree.children[1]) if tree.children else 0)


def tree(depth):
    return Tree([tree(depth - 1), tree(depth - 1)] if depth else [])


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.stop_words = nn.Parameter(torch.ones(())), {"the"}

    def is_kept(self, word):
        return word not in self.stop_words

    def forward(self, sentences, root):
        counts, k = {}, 0
        for sentence in sentences:
            for word in [clean(w) for w in sentence if self.is_kept(w)]:
                counts[word] = counts.get(word, 0) + 1
        while k < len(sentences):
            k += len(clean("A."))
        total = sum(len(clean(s[0])) for s in sentences) + len({clean(s[0]) for s in sentences})
        return self.gain * (total + k + size(root) + counts["a"])


def python_calls(function, *args):
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return events.count("call")


def test_work_without_tensors_pays_nothing_for_each_call():
    model, extra = Counter(), []
    for count, depth in ((100, 6), (1000, 9)):
        args = [["the", "A.", "b"]] * count, tree(depth)
        assert left(model, *args, options=WEIGHED) == {"plain"}
        run = fxfuse.compile(model, options=WEIGHED)
        extra.append(python_calls(run, *args) / python_calls(model, *args) - 1)
    assert extra[1] < min(0.3, extra[0])


def test_a_long_loop_that_gains_nothing_soon_runs_untouched():
    program, run = RepeatedPhrases(200), fxfuse.compile(mark_repeats, options=WEIGHED)
    for _ in range(8):
        texts = program.inputs()[1]
        assert torch.equal(run(texts, 4), mark_repeats(texts, 4))
    assert [row.reason for row in fxfuse.explain(run, texts, 4).rows] == ["small"]
    assert python_calls(run, texts, 4) < len(texts) * 10


def test_a_short_loop_comes_to_run_untouched_and_is_still_fused_when_it_grows():
    def f(x):
        total = 0
        for row in x:
            total = total + row.abs().sum()
        return total

    run, short, long = fxfuse.compile(f, options=WEIGHED), torch.ones(3, 2), torch.ones(999, 2)
    counts = [python_calls(run, short) for _ in range(14)]
    assert min(counts[-3:]) < counts[4] - 3 * len(short)
    assert [run(long) for _ in range(7)] == [f(long)] * 7
    with mock.patch.object(torch.Tensor, "unbind", side_effect=AssertionError):
        assert run(long) == 2 * len(long)


@dataclasses.dataclass
class Holder:
    x: torch.Tensor


def doubled(x):
    return torch.stack([x[i] * 2 for i in range(len(x))])


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x: [[], {"a": 1, "b": (x,)}], lambda held: held[1]["b"][0]),
        (Holder, lambda held: held.x),
        (lambda x: lambda: x, lambda held: held()),
        (lambda x: x.tolist(), lambda held: torch.tensor(held)),
    ],
)
def test_tensor_is_found_wherever_it_is_kept(pack, unpack):
    def f(held):
        while True:
            return (lambda x: torch.stack([x[i] * 2 for i in range(len(x))]))(unpack(held))

    report = same_as_eager(f, pack(torch.randn(500, 3)), options=WEIGHED)
    assert any(row.became for row in report.rows)


def test_helper_that_was_plain_at_first_is_fused_once_it_gets_tensors():
    def total(items):
        return sum(item * 2 for item in items)

    assert left(total, [1, 2, 3], options=WEIGHED) == {"plain"}
    assert left(total, leaf(500, 3), options=WEIGHED) == set()


def test_report_orders_loops_by_their_own_time_and_folds_the_plain_ones(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def wait(seconds):
        yield now.__setitem__(0, now[0] + seconds)

    def f(x):
        for _ in iter(x[:2]):
            next(wait(1))
            for _ in iter(x[:3]):
                next(wait(10))
        for _k in range(2):
            next(wait(2))
        return doubled(x)

    report = fxfuse.explain(fxfuse.compile(f, options=WEIGHED), leaf(500, 3))
    assert [row.seconds for row in report.rows] == [60, 4, 2, 0]
    assert report.rows[1].reason == "plain" and report.rows[3].became
    assert "[plain]" not in str(report) and "1 more with no tensor work: 4.0000 s" in str(report)
