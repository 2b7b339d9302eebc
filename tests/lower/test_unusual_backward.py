"""Compiled code meets gradients, hooks and values that a plain backward pass does not have."""

import math
import subprocess
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional

import fxfuse
from tests.fuzz.library import Shifted
from tests.helpers import ALWAYS, NEVER, assert_same, fused, fusing, leaf, left

N = 40


def alike(function, scenario, options=ALWAYS):
    """Runs `scenario(function)` fused and in eager."""
    torch.manual_seed(0)
    with fusing():
        got = scenario(fxfuse.compile(function, options=options))
    torch.manual_seed(0)
    assert_same(got, scenario(function))


def total(x):
    return sum((x[i] * 2).sin().sum() for i in range(N))


def through_sgn(f):
    return torch.autograd.grad(f(x := leaf(N, 3)).sgn(), x)


def through_conj(f):
    y = torch.complex(torch.ones(()).double(), f(x := leaf(N, 3)))
    return torch.autograd.grad((y.conj() * (1 + 2j)).real, x)


def forward_over_reverse(f):
    y = f(x := leaf(N, 3))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones_like(y), torch.ones_like(y))
        return forward_ad.unpack_dual(torch.autograd.grad(y, x, dual)[0]).tangent


@pytest.mark.inductor
@pytest.mark.parametrize("scenario", [through_sgn, through_conj, forward_over_reverse])
def test_gradient_that_is_not_in_its_memory(scenario):
    alike(total, scenario)


def two_lists(x, w):
    a, b = [], []
    for i in range(N):
        a.append(x[i].cos())
        b.append((x[i] * w).round())
    return torch.stack(a), torch.stack(b)


def two_states(x, w):
    h = c = torch.zeros_like(w)
    for t in range(N):
        h, c = torch.tanh(h * 0.5 + x[t]), torch.tanh(c * w + 1)
    return h, c


def with_a_hook(f):
    seen, w = [], leaf(3)
    w.register_hook(seen.append)
    f(leaf(N, 3), w)[0].sum().backward()
    return seen


def behind_a_function(f):
    f(leaf(N, 3) * 2, Shifted.apply(w := leaf(3)))[0].sum().backward()
    return [w.grad]


def second_alone(f):
    f(leaf(N, 3), w := leaf(3))[1].sum().backward()
    return [w.grad]


@pytest.mark.inductor
@pytest.mark.parametrize("function", [two_lists, two_states])
@pytest.mark.parametrize("scenario", [with_a_hook, behind_a_function, second_alone])
def test_backward_from_one_result_meets_only_its_own_inputs(function, scenario):
    alike(function, scenario)


@pytest.mark.inductor
def test_state_whose_gradient_each_step_cuts():
    def f(v, s, x):
        for t in range(N):
            v = torch.tanh(v * 0.9 + x[t] - s)
            s = (v > 0).double()
        return v, s

    fused(f, leaf(3), leaf(3), leaf(N, 3), options=ALWAYS)


@pytest.mark.inductor
def test_graph_that_saves_nothing_goes_backward_again():
    def f(x, w):
        return torch.stack([x[i] + w for i in range(N)])

    def twice(run):
        y = run(x := leaf(N, 3), leaf(3))
        for row in (y[0], y[1]):
            row.sum().backward()
        return x.grad

    alike(f, twice)


@pytest.mark.inductor
def test_floats_are_divided_as_in_eager():
    def f(x):
        return torch.stack([torch.stack([x[i] // 0.1, x[i] % 0.1, 3 % x[i]]) for i in range(N)])

    def on_later_data(run):
        hard = torch.tensor([1.0, 1e6, -1.0, 0.0, -0.3, math.inf])
        return [run(x) for x in (torch.rand(N, 6), hard.repeat(N, 1))]

    alike(f, on_later_data)


@pytest.mark.inductor
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_functions_keep_their_digits_near_zero(dtype):
    def f(x):
        return torch.stack([torch.stack([r.expm1(), r.atanh(), r.erf()]) for r in x])

    run = fxfuse.compile(f, options=ALWAYS)
    small = [0, 1e-20, 1e-8, 1e-4, 0.01, 0.24, 0.26, 0.9, 1, 80, 1e4, math.inf, math.nan]
    hard = torch.tensor(small + [-x for x in small], dtype=dtype).repeat(N, 1)
    for x in (torch.rand_like(hard), hard):
        with fusing():
            assert_same(run(x), f(x), atol=0, rtol=32 * torch.finfo(dtype).eps)


@pytest.mark.inductor
def test_gradient_of_zeros_that_torch_gives_no_memory():
    def f(x, w):
        return torch.stack([x[i].sgn() * w for i in range(N)])

    fused(f, leaf(N, 3), leaf(3), options=ALWAYS, calls=1)


def test_loss_of_a_masked_logit():
    def f(x, y):
        losses = [functional.binary_cross_entropy_with_logits(x[i], y[i]) for i in range(N)]
        return torch.stack(losses)

    x = torch.randn(N, 4).index_fill(1, torch.tensor(0), -math.inf)
    fused(f, x.requires_grad_(), torch.zeros(N, 4))


def test_early_state_is_not_spoilt_by_later_steps():
    def states(w, xs):
        h, out = torch.zeros_like(w), []
        for x in xs:
            h = torch.tanh(h * w + x)
            out.append(h)
        return out

    def early(run, w, xs):
        return torch.autograd.grad(run(w, xs)[5].sum(), [w, xs[-1]], allow_unused=True)

    padded = leaf(N, 3).index_fill(0, torch.arange(20, N), math.nan).detach().requires_grad_()
    fused(states, leaf(3), leaf(N, 3))
    for args in ((leaf(3), padded), (leaf(3), [leaf(3) for _ in range(N)])):
        assert_same(early(fxfuse.compile(states, options=NEVER), *args), early(states, *args))
        assert left(states, *args) == {"escape"}


POOLS_FIRST = """
import warnings, torch, fxfuse

def f(x):
    return torch.stack([torch.max_pool2d(x[i].relu(), 2).sum() for i in range(len(x))])

warnings.filterwarnings("error", "fxfuse")
x = torch.randn(40, 3, 8, 8)
fast = fxfuse.compile(f, options={"fuse": "always", "inductor": "always", "strict": True})
torch.testing.assert_close(fast(x), f(x))
"""


@pytest.mark.cpu
@pytest.mark.inductor
def test_pooling_in_the_first_graph_that_a_process_compiles(tmp_path):
    (script := tmp_path / "pools.py").write_text(POOLS_FIRST)
    subprocess.run([sys.executable, script], check=True, timeout=300)


@pytest.mark.inductor
def test_result_with_no_derivative_that_backward_does_not_reach():
    def quantised(x):
        steps = torch.stack([x[i] // 0.25 for i in range(N)])
        return steps, sum(x[i].exp().sum() for i in range(N))

    def scenario(f):
        steps, loss = f(x := leaf(N, 3))
        return steps.detach(), torch.autograd.grad(loss, x)

    alike(quantised, scenario)


@pytest.mark.parametrize(
    "clamp",
    [
        lambda x, low, high: x[0].clamp(low[0], high),
        lambda x, low, high: torch.clamp(x[0], low[0], max=high),
        lambda x, low, high: x[0].clip(high - 1, low[0]),
    ],
)
def test_clamp_where_only_one_bound_varies(clamp):
    def loop(x, low, high):
        return torch.stack([clamp(x, low, row) for row in high])

    fused(loop, leaf(1, 4), leaf(1, 4), leaf(6, 4))
