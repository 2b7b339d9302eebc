"""A list that leaves its function holds real tensors, each of which can go backward alone."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import fxfuse
from fxfuse._base import reports
from tests.helpers import NEVER, WEIGHED, assert_same, fused, fusing, leaf, left

N = 12


def losses(x, w):
    return [(x[i] * w).sqrt().sum() for i in range(len(x))]


def inputs(count=N):
    return leaf(count, 3).detach().abs().requires_grad_(), leaf(3).detach().abs().requires_grad_()


def both(function, use, *args):
    """Compares what `use` returns for the fused function's result and for eager's."""
    seen = []
    for run in (fxfuse.compile(function, options=NEVER), function):
        given = copy.deepcopy(args)
        with reports.listening() as report:
            made = run(*given)
        assert run is function or (report.rows and not any(row.reason for row in report.rows))
        seen.append(use(made, *given))
    assert_same(*seen)


def test_all_items_go_backward_together():
    assert fused(losses, *inputs())


def test_each_item_goes_backward_in_turn():
    def use(items, x, w):
        seen = []
        for item in items:
            item.backward()
            seen.append([x.grad.clone(), w.grad.clone()])
        with pytest.raises(RuntimeError, match="a second time"):
            items[0].backward()
        return seen

    both(losses, use, *inputs())


def test_an_infinite_derivative_in_another_lane_does_not_spread():
    x, w = inputs()
    x.data[4] = 0
    both(losses, lambda items, x, w: torch.autograd.grad(items[1] + items[7], (x, w)), x, w)


def test_parameters_of_other_lanes_get_no_gradient():
    def heads(layers, x):
        return [layer(x).tanh() for layer in layers]

    def use(items, layers, x):
        items[3].sum().backward()
        return [p.grad for p in layers.parameters()]

    both(heads, use, nn.ModuleList(nn.Linear(2, 2) for _ in range(N)), torch.randn(2))


@pytest.mark.parametrize("count", [2, N])
def test_second_derivatives(count):
    def use(items, x, w):
        (first,) = torch.autograd.grad(sum(items[:count]), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), (x, w))

    both(losses, use, *inputs())


def test_an_input_that_is_computed_from_another_counts_once():
    def f(x):
        y = x.exp()
        return [x[i] * y[i] for i in range(N)]

    both(f, lambda items, x: torch.autograd.grad(sum(items).sum(), x), leaf(N, 2))


def test_an_item_can_be_changed_in_place():
    def use(items, x, w):
        items[2] *= 3
        return items, torch.autograd.grad(sum(items), x)

    both(losses, use, *inputs())


def test_items_with_graphs_of_their_own_are_left():
    def f(x):
        parts = [*map(torch.exp, x)]
        return [part.sin() for part in parts]

    assert "escape" in left(f, leaf(N, 2))


def test_items_do_not_keep_their_inputs_after_backward():
    x, w = inputs()
    data = x.detach().clone()
    items, memory = fxfuse.compile(losses, options=NEVER)(data, w), weakref.ref(data)
    assert len({item.grad_fn for item in items}) == 1
    del data
    sum(items).backward()
    gc.collect()
    assert memory() is None


def test_loop_is_left_once_its_items_prove_to_go_backward_one_by_one():
    run, reasons = fxfuse.compile(losses, options=WEIGHED), []
    for _ in range(3):
        with reports.listening() as report:
            items = run(*inputs(40))
        for item in items:
            item.backward()
        reasons += [row.reason for row in report.rows]
    assert reasons[0] is None and reasons[-1] is not None


def test_a_later_loop_passes_its_gradient_through_the_returned_items():
    def energy(x, w):
        hidden = [(x[i] * w).tanh() for i in range(len(x))]
        return sum((h * h).sum() for h in hidden), hidden

    both(energy, lambda made, *_: torch.autograd.grad(made[0], made[1][5]), *inputs())


def test_item_is_computed_again_from_what_the_loop_has_overwritten():
    def loop(x, scales):
        items = []
        for i in range(len(x)):
            items.append(x[i] * scales[i].log())
            scales[i] = scales[i].abs()
        return items

    scales = torch.full([N], 2.0).double()
    scales[3] = -2
    both(loop, lambda items, x, _: torch.autograd.grad(items[-1].sum(), x), leaf(N, 3), scales)


def hidden_states(x, gain):
    h, states = x[0].abs(), []
    for t in range(1, len(x)):
        h = (h * x[t].abs() * gain[t]).sqrt()
        states.append(h)
    return states


def test_later_step_with_an_infinite_derivative_gives_no_nan():
    fused(lambda *args: hidden_states(*args)[4] * 1, leaf(16, 3), (torch.arange(16) < 15).double())


def test_function_that_differentiates_by_a_state_keeps_its_loop():
    def sensitivity(x, w):
        h, states = x[0], []
        for t in range(1, len(x)):
            h = (h @ w + x[t]).tanh()
            states.append(h)
        return torch.autograd.grad(states[-1].sum(), states[2])

    assert left(sensitivity, leaf(16, 3), leaf(3, 3)) == {"escape"}


def test_loop_is_left_once_a_caller_has_watched_a_state():
    def kept(run):
        states = run(x, torch.ones(16))
        states[2].retain_grad()
        (states[2] + states[5]).sum().backward()
        return states[2].grad

    x, compiled = leaf(16, 3), fxfuse.compile(hidden_states, options=NEVER)
    with pytest.warns(RuntimeWarning, match="retains its gradient"):
        kept(compiled)
    assert_same(kept(compiled), kept(hidden_states))


def with_a_sum(x):
    kept, loss = [], 0
    for row in x:
        kept.append(h := row.tanh())
        loss = loss + h.square().sum()
    return kept, loss


def with_a_tensor(x):
    kept, out = [], torch.zeros_like(x)
    for i in range(len(x)):
        kept.append(h := x[i].tanh())
        out[i] = h.square()
    return kept, out.sum()


def with_a_list(x):
    kept, losses = [], []
    for row in x:
        kept.append(h := row.tanh())
        losses.append(h.square().sum())
    return kept, losses[2] + losses[3]


@pytest.mark.parametrize("function", [with_a_sum, with_a_tensor, with_a_list])
def test_loop_is_left_once_a_caller_has_watched_what_another_result_comes_from(function):
    def kept(run):
        items, loss = run(x)
        items[2].retain_grad()
        loss.backward()
        return items[2].grad

    x, compiled = leaf(16, 3), fxfuse.compile(function, options=NEVER)
    fused(function, x)
    with pytest.warns(RuntimeWarning, match="retains its gradient"):
        kept(compiled)
    assert_same(kept(compiled), kept(function))


@pytest.mark.parametrize("item", [4, -1])
def test_vectorised_jacobian_of_a_state(item):
    def rollout(x):
        states = [x[0]]
        for t in range(1, len(x)):
            states.append((states[-1] + x[t]).tanh())
        return states

    def jacobian(run):
        return torch.autograd.functional.jacobian(lambda x: run(x)[item], x, vectorize=True)

    x = leaf(16, 3)
    with fusing():
        assert_same(jacobian(fxfuse.compile(rollout, options=NEVER)), jacobian(rollout))


def test_backward_from_one_item_in_inference_mode():
    def gradient(run):
        items = run(x, w)
        with torch.inference_mode():
            return torch.autograd.grad(items[3], w)

    x, w = inputs()
    with fusing():
        assert_same(gradient(fxfuse.compile(losses, options=NEVER)), gradient(losses))
