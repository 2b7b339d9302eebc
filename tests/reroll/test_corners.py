"""Graphs whose results once differed: dynamic sizes, scalar overloads and ties."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import fxfuse


class Wrap(torch.nn.Module):
    def __init__(self, f):
        super().__init__()
        self.f = f

    def forward(self, x):
        return self.f(x)


@pytest.mark.parametrize(
    "row",
    [
        lambda r: r[::10].sum(),
        lambda r: r.unfold(0, 6, 6).sum(0),
        lambda r: F.avg_pool1d(r[None], 6),
    ],
    ids=["stride", "unfold", "pool"],
)
def test_size_derived_from_a_dynamic_one(row):
    model, x = Wrap(lambda x: torch.stack([row(x[i]) for i in range(10)])), torch.randn(10, 48)
    graph = torch.export.export(model, (x,), dynamic_shapes=({1: Dim.AUTO},)).module()
    assert_close(fxfuse.optimize(graph, (x,))(x), model(x))


@pytest.mark.parametrize(
    "row",
    [lambda r, t: (r > t).sum(), lambda r, t: t - r, lambda r, t: r % t],
    ids=["gt", "rsub", "mod"],
)
def test_scalar_overload_with_a_float_per_iteration(row):
    def f(x):
        return torch.stack([row(x, 0.1 * i) for i in range(1, 11)])

    x = torch.randn(20)
    assert_close(fxfuse.optimize(make_fx(f)(x), (x,))(x), f(x))


@pytest.mark.parametrize("part", [slice(32), slice(-20, None)], ids=str)
def test_constant_slice_of_a_dynamic_dimension(part):
    model = Wrap(lambda x: torch.stack([x[i, part].sum() for i in range(10)]))
    x = torch.randn(10, 48)
    graph = torch.export.export(model, (x,), dynamic_shapes=({1: Dim.AUTO},)).module()
    assert_close(fxfuse.optimize(graph, (x,))(x), model(x))


@pytest.mark.parametrize("name", ["max", "min", "median", "nanmedian"])
@pytest.mark.parametrize("way", ["make_fx", "fullgraph"])
def test_gradient_through_a_full_max(name, way):
    reduce = getattr(torch, name)

    def f(x):
        return torch.stack([x[i] / reduce(x[i].abs()) for i in range(10)])

    x = torch.randn(10, 3, requires_grad=True)
    if way == "fullgraph":
        torch._dynamo.reset()
        fused = torch.compile(f, backend="fxfuse", fullgraph=True, options={"inductor": "never"})
    else:
        graph = make_fx(f)(x)
        fused = fxfuse.optimize(graph, (x,))
        assert "stack" not in fused.code
    assert_close(*(torch.autograd.grad(run(x).sum(), x) for run in (fused, f)))


@pytest.mark.filterwarnings("ignore:This overload of add is deprecated")
def test_positional_alpha_scales_an_added_product():
    def f(x, w):
        return torch.stack([torch.add(x[i], 2, x[i] @ w) for i in range(10)])

    given = torch.randn(10, 3, requires_grad=True), torch.randn(3, 3, requires_grad=True)
    fused = fxfuse.optimize(torch.fx.symbolic_trace(f), given)
    assert "stack" not in fused.code
    assert_close(fused(*given), f(*given))
    assert_close(*(torch.autograd.grad(run(*given).sum(), given) for run in (fused, f)))


def fill_prefix(x):
    out = x.clone()
    for i in range(10):
        out[i, :20] = x[i].sum()
    return out


def fill_short_prefix(x):
    out = x.clone()
    for i in range(10):
        out[i, ..., :5] = 0.0
    return out


def clear_last(x):
    rows = []
    for i in range(10):
        row = x[i].clone()
        row[-1] = 0.0
        rows.append(row[2] * 2)
    return torch.stack(rows)


@pytest.mark.parametrize("way", ["export", "dynamo"])
@pytest.mark.parametrize(
    ("f", "size"), [(fill_prefix, 30), (fill_short_prefix, 3), (clear_last, 3)]
)
def test_store_whose_place_depends_on_a_dynamic_size(f, size, way):
    x = torch.randn(10, 48)
    if way == "export":
        graph = torch.export.export(Wrap(f), (x,), dynamic_shapes=({1: Dim.AUTO},)).module()
        run = fxfuse.optimize(graph, (x,))
    else:
        torch._dynamo.reset()
        torch._dynamo.maybe_mark_dynamic(x, 1)
        run = torch.compile(f, backend=lambda graph, given: fxfuse.optimize(graph, tuple(given)))
    # Export has fixed that a slice lies within its dimension.
    others = [] if (way, f) == ("export", fill_short_prefix) else [torch.randn(10, size)]
    for given in (x, *others):
        assert_close(run(given), f(given))
