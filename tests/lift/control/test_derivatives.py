"""`autograd.grad`, `backward` and custom Functions in a loop's body."""

import pytest
import torch
from torch import nn

import fxfuse
from tests.helpers import ALWAYS, NEVER, assert_same, fused, fusing, leaf, left, raises_as_eager

N = 20
FIELD = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 1)).double()
WIDTH = 0.5


def slope_at_each_point(points, field):
    total = 0
    for point in points:
        (slope,) = torch.autograd.grad(field(point).sum(), point, create_graph=True)
        total = total + (slope[0] + slope[1]) ** 2
    return total


def curvature_at_a_new_leaf(points, field):
    found = []
    for i in range(N):
        at = points[i].detach().requires_grad_()
        value = field(at * at[0])
        slope = torch.autograd.grad(value, at, torch.ones_like(value), create_graph=True)[0]
        found.append(torch.autograd.grad((slope * at).sum(), at, create_graph=True)[0] + slope)
    return torch.stack(found)


def gradient_of_each_sample(points, field):
    found = []
    for i in range(N):
        grads = torch.autograd.grad(field(points[i]).square(), [field[0].weight, field[2].bias])
        found.append(torch.cat([grad.flatten() for grad in grads]))
    return torch.stack(found)


def two_inner_steps(points, field):
    total, weight = 0, field[0].weight
    for i in range(N):
        fast = weight
        for _ in (0, 1):
            loss = (fast @ points[i]).tanh().square().sum()
            fast = fast - 0.1 * torch.autograd.grad(loss, fast, create_graph=True)[0]
        total = total + (fast @ points[i]).sum()
    return total


@pytest.mark.parametrize(
    "f", [slope_at_each_point, gradient_of_each_sample, curvature_at_a_new_leaf, two_inner_steps]
)
def test_a_gradient_in_each_lane_is_one_backward_pass(f):
    assert fused(f, leaf(N, 2), FIELD)


def with_respect_to_a_copy(points, field):
    found = []
    for i in range(N):
        first = points[i] * 2
        second = first.clone()
        found.append(torch.autograd.grad((first * second).sum(), second)[0])
    return torch.stack(found)


def beside_another_view(points, field):
    found = []
    for i, point in enumerate(points):
        found.append(torch.autograd.grad((point * points[i]).sum(), point)[0])
    return torch.stack(found)


def of_a_gradient_with_respect_to_another(points, field):
    found = []
    for i in range(N):
        at = points[i] * 2
        (slope,) = torch.autograd.grad(field(at), field[0].weight, create_graph=True)
        found.append(torch.autograd.grad(slope.sum() + at.sum(), at, retain_graph=True)[0])
    return torch.stack(found)


def through_an_earlier_result(points, field):
    scaled, weight = field[0].weight * 2, field[0].weight
    rows = [((scaled + weight) @ points[i]).sum() for i in (0, 1)]
    for i in range(N):
        value = ((scaled + weight) @ points[i]).sum()
        rows.append(torch.autograd.grad(value, weight, retain_graph=True)[0].sum())
    return torch.stack(rows)


@pytest.mark.parametrize(
    "f",
    [
        with_respect_to_a_copy,
        beside_another_view,
        of_a_gradient_with_respect_to_another,
        through_an_earlier_result,
    ],
)
def test_a_gradient_whose_paths_are_not_plain_is_left(f):
    assert left(f, leaf(N, 2), FIELD) == {"call"}


def test_a_gradient_of_what_is_not_used_raises():
    def f(x, y):
        return [torch.autograd.grad(x[i].sum(), y) for i in range(N)]

    assert raises_as_eager(f, leaf(N, 2), leaf(2)) == {"raises"}


def accumulate(x, w):
    losses = []
    for i in range(N):
        loss = (x[i] * w).tanh().sum()
        if loss > -0.5:
            (loss / N).backward()
        losses.append(loss.item())
    return losses


def test_backward_in_each_iteration_accumulates():
    x, w = leaf(N, 3), leaf(3)
    want = accumulate(x, w), x.grad.clone(), w.grad.clone()
    with fusing():
        losses = fxfuse.compile(accumulate, options=NEVER)(x, w)
    assert_same((losses, x.grad / 2, w.grad / 2), want)


def test_backward_is_left_where_a_hook_would_see_it():
    x, w, seen = leaf(N, 3).abs().detach(), leaf(3).abs().detach().requires_grad_(), []
    w.register_post_accumulate_grad_hook(seen.append)
    fxfuse.compile(accumulate, options=NEVER)(x, w)
    assert len(seen) == N


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x)
        ctx.scale = scale
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        passed = grad.clone()
        passed[x.abs() > WIDTH] = 0
        return passed * ctx.scale, None


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(x, shift):
        return (x + shift).exp(), x * 2

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output[0])

    @staticmethod
    def backward(ctx, grad, other):
        scaled = grad * ctx.saved_tensors[0].clamp(max=2)
        return scaled + other, scaled.sum() if ctx.needs_input_grad[1] else None


def spikes(x, w):
    return torch.stack([Spike.apply(x[i] * w, i / 10) for i in range(N)])


def spiking_neuron(x, w):
    level, found = torch.zeros(3, dtype=x.dtype), []
    for i in range(N):
        fired = Spike.apply(level * w + x[i], 2.0)
        level = (level * 0.9 + x[i]) * (1 - fired)
        found.append(fired)
    return torch.stack(found)


def two_results(x, w):
    return sum([torch.mul(*Exp.apply(x[i], w[0])).sum() for i in range(N)])


@pytest.mark.parametrize("f", [spikes, spiking_neuron, two_results])
@pytest.mark.parametrize("options", [NEVER, pytest.param(ALWAYS, marks=pytest.mark.inductor)])
def test_both_halves_of_a_custom_function_are_fused(f, options):
    assert fused(f, leaf(N, 3), leaf(3), options=options)


def test_a_custom_function_has_its_own_second_derivative():
    def slope(run):
        x, w = inputs
        (first,) = torch.autograd.grad(run(x, w), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), inputs)

    inputs = leaf(N, 3), leaf(3)
    with fusing():
        assert_same(slope(fxfuse.compile(two_results, options=NEVER)), slope(two_results))


def test_a_global_that_changes_before_backward_is_an_error(monkeypatch):
    result = fxfuse.compile(spikes, options=NEVER)(leaf(N, 3), leaf(3))
    monkeypatch.setitem(globals(), "WIDTH", 2.0)
    with pytest.raises(RuntimeError, match="has changed since the forward pass"):
        result.sum().backward()


def test_a_backward_half_with_an_effect_is_left():
    class Logged(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, log):
            ctx.log = log
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            ctx.log.append(1)
            return grad, None

    def f(x, log):
        return torch.stack([Logged.apply(x[i], log) for i in range(N)])

    log = []
    fxfuse.compile(f, options=NEVER)(leaf(N, 3), log).sum().backward()
    assert len(log) == N


class SavesSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.sigmoid()
        ctx.save_for_backward(y * (1 - y))
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


class SavesResult(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.sigmoid()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        return grad * y * (1 - y[0])


class ReturnsCopy(SavesResult):
    @staticmethod
    def forward(ctx, x):
        y = x.sigmoid()
        ctx.save_for_backward(y)
        return y.clone()


class Branches(SavesResult):
    @staticmethod
    def forward(ctx, x):
        y = x.sigmoid() if x[0] > 0 else x.tanh()
        ctx.save_for_backward(y)
        return y


class DetachesResult(SavesResult):
    @staticmethod
    def backward(ctx, grad):
        with torch.no_grad():
            slope = 1 - ctx.saved_tensors[0]
        return grad * slope


class DetachesGradient(SavesResult):
    @staticmethod
    def backward(ctx, grad):
        with torch.no_grad():
            doubled = grad * 2
        return doubled * ctx.saved_tensors[0]


@pytest.mark.parametrize(
    "kind", [SavesSlope, SavesResult, ReturnsCopy, Branches, DetachesResult, DetachesGradient]
)
def test_a_second_derivative_passes_only_through_what_a_function_has_returned(kind):
    def f(x):
        return sum([kind.apply(x[i] * 2).square().sum() for i in range(N)])

    def curvature(run):
        (first,) = torch.autograd.grad(run(x), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    x = leaf(N, 3)
    with fusing():
        got = curvature(fxfuse.compile(f, options=NEVER))
    assert_same(got, curvature(f))


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-1, 1)


def test_a_backward_half_that_is_not_linear_is_left():
    def f(x):
        total = 0
        for i in range(N):
            y = Clipped.apply(x[i])
            total = total + y.sum()
            if i % 2:
                total = total + y.sum()
        return total

    assert left(f, leaf(N, 3)) == {"call"}


def test_a_tensor_on_the_context_may_not_change():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            ctx.scale = scale
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.scale, None

    def f(x):
        found = []
        for i in range(N):
            scale = x[i].detach() * 2
            found.append(Scaled.apply(x[i], scale))
            scale.mul_(2)
        return torch.stack(found)

    assert left(f, leaf(N, 3)) == {"alias"}


def test_gradients_that_share_memory_may_not_change():
    def f(x):
        found = []
        for i in range(N):
            a, b = x[i] * 2, x[i] * 3
            first, second = torch.autograd.grad(((a + b) * x[i].detach()).sum(), [a, b])
            first.mul_(2)
            found.append(second * 1)
        return torch.stack(found)

    assert left(f, leaf(N, 3)) == {"alias"}


def test_grad_follows_a_parameter_that_is_also_read_from_a_list():
    def f(x, layers):
        weights, rows = [layer.weight for layer in layers], []
        for i in range(N):
            loss = layers[i % 3](x[i]).pow(2).sum() + sum(w.pow(2).sum() for w in weights)
            rows.append(torch.cat(torch.autograd.grad(loss, weights)))
        return torch.stack(rows)

    layers = nn.ModuleList(nn.Linear(4, 2) for _ in range(3))
    assert "call" in left(f, torch.randn(N, 4), layers)


class MasksItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clamp(min=0)

    @staticmethod
    def backward(ctx, grad):
        grad[ctx.saved_tensors[0] < 0] = 0
        return grad


def test_a_backward_half_that_changes_its_gradient_in_place_is_left():
    def loop(x, w):
        return [(row * 2 + MasksItsGradient.apply(row)) * w for row in x]

    assert left(loop, leaf(6, 3), leaf(3))


class ReadsItsSettings(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, settings):
        ctx.settings = settings
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.settings[0], None


def test_backward_sees_a_later_change_of_a_list_on_ctx():
    def loop(x):
        total = 0
        for row in x:
            settings = [1.0]
            total = total + ReadsItsSettings.apply(row, settings)
            settings[0] = 3.0
        return total

    assert left(loop, leaf(6, 3))


def test_a_global_that_only_a_comprehension_reads_is_watched_too(monkeypatch):
    class Both(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            return x + y

        @staticmethod
        def backward(ctx, grad):
            return tuple(grad * WIDTH for _ in range(2))

    def f(x, w):
        return torch.stack([Both.apply(x[i], w) for i in range(N)])

    fused(f, leaf(N, 3), leaf(3))
    result = fxfuse.compile(f, options=NEVER)(leaf(N, 3), leaf(3))
    monkeypatch.setitem(globals(), "WIDTH", 2.0)
    with pytest.raises(RuntimeError, match="has changed since the forward pass"):
        result.sum().backward()


def test_setup_context_gets_the_defaults_of_forward():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(x, scale=2.0):
            return x * scale

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.scale = inputs[-1]

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.scale, None

    def f(x):
        return torch.stack([Scaled.apply(x[i]) + Scaled.apply(x[i], 3.0) for i in range(N)])

    fused(f, leaf(N, 3))


def test_a_forward_half_that_reads_its_flags_under_no_grad_is_left():
    class Flagged(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * (2 if ctx.needs_input_grad[0] else 3)

        @staticmethod
        def backward(ctx, grad):
            return grad

    def f(x, w):
        with torch.no_grad():
            return torch.stack([Flagged.apply(w) * x[i] for i in range(N)])

    assert left(f, leaf(N, 3), leaf(3))


def test_a_copy_of_a_cast_is_told_from_the_cast():
    def f(x):
        found = []
        for i in range(N):
            cast = x[i].float()
            copied = cast.to(torch.float32, copy=True)
            found.append(torch.autograd.grad((cast.sin() * copied).sum(), copied)[0])
        return torch.stack(found)

    assert left(f, leaf(N, 3))
