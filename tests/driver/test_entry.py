"""The ways in, the options, and the ways out."""

import copy
import os
import pickle
import subprocess
import sys
import traceback

import pytest
import torch
from torch import nn

import fxfuse
from fxfuse._base import artifacts, compilers, cost, faults, reports
from fxfuse._lift.sites import commit
from fxfuse._lower import inductor, plan
from tests.helpers import (
    ALWAYS,
    NEVER,
    WEIGHED,
    assert_same,
    fused,
    fusing,
    leaf,
    observe,
    same_as_eager,
)


def rows(x):
    out = torch.zeros_like(x)
    for i in range(len(x)):
        out[i] = x[i].sin() * i
    return out


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3).double()

    def forward(self, x):
        return torch.stack([self.layer(row) for row in x])


def became(run, *args):
    with reports.listening() as report:
        run(*args)
    return [row.became for row in report.rows]


def test_every_kind_of_callable_is_fused():
    x, net, in_place = leaf(400, 3), Net(), Net()
    in_place.compile(backend="fxfuse")
    decorator = torch.compile(backend="fxfuse")
    for run, eager in [
        (torch.compile(rows, backend="fxfuse"), rows),
        (decorator(rows), rows),
        (decorator(net), net),
        (decorator(net.forward), net),
        (in_place, in_place.forward),
        (fxfuse.compile(net), net),
        (fxfuse.compile(options=NEVER)(rows), rows),
    ]:
        assert became(run, x)[0]
        assert_same(observe(run, [x]), observe(eager, [x]))


def test_backend_needs_no_import_and_logs_only_on_request(tmp_path):
    (tmp_path / "user.py").write_text(
        "import torch\n"
        "def f(x):\n"
        "    return torch.stack([x[i] * 2 for i in range(500)])\n"
        "torch.compile(f, backend='fxfuse')(torch.ones(500))\n"
    )

    def errors(**environment):
        command = [sys.executable, "user.py"]
        return subprocess.run(
            command,
            cwd=tmp_path,
            env=os.environ | environment,
            capture_output=True,
            text=True,
            check=True,
        ).stderr

    assert errors() == ""
    assert "user.py:3" in (log := errors(TORCH_LOGS="+fxfuse")) and "after views" in log


def test_other_backends_are_untouched():
    torch.compile(rows, backend="fxfuse")
    graphs = []
    torch.compile(rows, backend=lambda graph, _: graphs.append(graph) or graph)(leaf(3, 2))
    assert len(graphs) == 1


def test_copies_and_pickles_use_their_own_weights():
    compiled, x = fxfuse.compile(Net(), options=NEVER), leaf(40, 3)
    for twin in (copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
        nn.init.zeros_(twin.layer.weight)
        with fusing():
            assert_same(twin(x), twin.layer.bias.expand(40, 3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": {"speed": 1}}, "known options are: 'fuse', 'inductor', 'max_memory'"),
        ({"options": {"inductor": True}}, "must be one of"),
        ({"options": {"max_memory": "1GB"}}, "must be an integer"),
        ({"options": {"verify": -1}}, "must be an integer"),
        ({"options": {"strict": 1}}, "True or False"),
        ({"mode": "fast"}, "mode must be one of"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        torch.compile(rows, backend="fxfuse", **arguments)


@pytest.mark.inductor
def test_mode_and_dynamic_reach_inductor(monkeypatch):
    plan.clear()
    run, seen = (
        fxfuse.compile(rows, mode="max-autotune", dynamic=True, options=ALWAYS),
        [],
    )
    real = artifacts.Tracer.compile

    def watched(tracer, module, settings):
        seen.append(
            (settings["max_autotune"], type(next(filter(torch.is_tensor, tracer.examples)).numel()))
        )
        return real(tracer, module, {})

    monkeypatch.setattr(artifacts.Tracer, "compile", watched)
    run(leaf(40, 3))
    plan.clear()
    assert set(seen) == {(True, torch.SymInt)}


def test_without_a_compiler_it_warns_once_and_still_fuses(monkeypatch):
    monkeypatch.setattr(inductor, "has_cpp_compiler", lambda: False)
    plan.clear()
    with pytest.warns(RuntimeWarning, match="no C\\+\\+ compiler") as caught:
        fused(rows, leaf(40, 3), options=ALWAYS)
    assert len(caught) == 1


def test_ways_out(monkeypatch):
    x, run = leaf(40, 3), fxfuse.compile(rows)
    disabled, module = torch.compiler.disable(rows), torch.compiler.disable(Net())
    assert not any(became(fxfuse.compile(lambda x: [disabled(x) for _ in range(3)]), x))
    assert not any(became(fxfuse.compile(lambda x: sum(module(x) for _ in range(3))), x))
    with torch.compiler.set_stance("force_eager"):
        assert not became(run, x)
    assert became(run, x)
    monkeypatch.setenv("FXFUSE_DISABLE", "1")
    assert not became(run, x)


@pytest.mark.parametrize("broken", ["lift", "inductor"])
def test_a_fault_warns_once_and_the_result_is_right(broken, monkeypatch):
    def fail(*args, **kwargs):
        raise KeyError("a bug")

    torch.compiler.reset()
    plan.clear()
    monkeypatch.setattr(faults, "raise_faults", False)
    monkeypatch.setattr(
        *((commit, "finish") if broken == "lift" else (artifacts.Tracer, "trace")), fail
    )
    with pytest.warns(RuntimeWarning, match="a bug") as caught:
        same_as_eager(rows, leaf(41, 3), options=ALWAYS)
    plan.clear()
    assert len(caught) == 1


def test_user_s_exception_points_at_the_user_s_line():
    def f(x):
        for i in range(41):
            x[i] = 1

    x = torch.zeros(40)
    with reports.listening() as report, pytest.raises(IndexError) as caught:
        fxfuse.compile(f, options=NEVER)(x)
    assert [row.reason for row in report.rows] == ["raises"]
    assert traceback.extract_tb(caught.tb)[-1].line == "x[i] = 1" and x.sum() == 40


def test_strict_raises_only_for_a_long_loop_that_is_left():
    def noisy(x):
        return [torch.rrelu(row, training=True) for row in x]

    strict = {"strict": True, **NEVER}
    fxfuse.compile(rows, options=strict)(leaf(40, 3))
    fxfuse.compile(noisy, options=strict)(leaf(5, 3))
    with pytest.raises(RuntimeError, match=r"test_entry.py:\d+ draws random numbers"):
        fxfuse.compile(noisy, options=strict)(leaf(40, 3))


def test_while_loop_that_is_left_is_counted_and_never_strict():
    def drains(x):
        waiting, out = list(range(len(x))), []
        while waiting:
            out.append(torch.rrelu(x[waiting.pop()], training=True))
        return torch.stack(out)

    run = fxfuse.compile(drains, options={"strict": True, **NEVER})
    (row,) = fxfuse.explain(run, leaf(100, 3)).rows
    assert row.reason is not None and row.iterations == 100


def accumulates(x, log):
    y, total = x * 2, 0
    for i in range(len(y)):
        y[i] = y[i] + x[i].exp()
        total = total + x[i].sum()
        log.append(i)
    return y, total, sum(row.prod() for row in x), torch.cat([x[i] * i for i in range(9)])


def test_verify_repeats_no_effect():
    log, x = [], leaf(40, 3)
    run = fxfuse.compile(accumulates, options={"verify": 1, **NEVER})
    with fusing():
        got = observe(lambda x: run(x, log), [x])
    assert_same(got, observe(lambda x: accumulates(x, []), [x]))
    assert log == list(range(40))


def test_verify_accepts_a_list_of_which_only_the_last_item_is_read():
    def f(x, w):
        states = [x[0]]
        for row in x:
            states.append((states[-1] @ w + row).tanh())
        return states[-1]

    for verify in (0, 1):
        fused(f, leaf(40, 3), leaf(3, 3), options={"verify": verify, **NEVER})


def rows_up_to_a_break(x):
    total = 0
    for k, row in enumerate(x):
        if k == 30:
            break
        total = total + row.exp()
    return total


@pytest.mark.parametrize("loop", [rows, rows_up_to_a_break])
@pytest.mark.parametrize(
    ("what", "spoil"), [("values", lambda y: y + 1), ("gradients", lambda y: 2 * y - y.detach())]
)
def test_verify_finds_a_difference_on_the_first_calls(loop, what, spoil, monkeypatch):
    fused(loop, leaf(40, 3), options={"verify": 2})

    def miscompiled(compiler, arguments, *settings):
        return list(map(spoil, compiler.plain(*arguments)))

    monkeypatch.setattr(inductor.Compiler, "run", miscompiled)
    run = fxfuse.compile(loop, options={"verify": 1, **ALWAYS})
    with pytest.raises(RuntimeError, match=rf"test_entry.py:\d+ gives other {what}"):
        run(leaf(40, 3))
    run(leaf(40, 3))


def test_memory_cap_cuts_the_lanes_into_chunks(monkeypatch):
    sizes, run_plan = [], plan.Plan.run
    monkeypatch.setattr(
        plan.Plan, "run", lambda s, n, *a: sizes.append(s.work.bytes(n)) or run_plan(s, n, *a)
    )
    fused(accumulates, leaf(40, 3), [], options={"max_memory": 400, **NEVER})
    assert len(sizes) > 6 and max(sizes) <= 400


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_loop_without_backward_is_cut_to_fit_the_caches(monkeypatch, is_trained):
    def f(x, w):
        total = 0
        for i in range(len(x)):
            total = total + (x[i] * w).tanh().abs().mean()
        return total

    sizes, run_plan = [], plan.Plan.run
    monkeypatch.setattr(cost, "_CACHES", 1 << 16)
    monkeypatch.setattr(
        plan.Plan, "run", lambda s, n, *a: sizes.append(s.work.bytes(n)) or run_plan(s, n, *a)
    )
    fused(f, leaf(4000, 16).detach(), leaf(16).requires_grad_(is_trained), options=WEIGHED)
    assert (max(sizes) > 1 << 18) == is_trained


def test_entry_patch_still_fits_this_torch():
    assert compilers.compile_calls_optimize()
