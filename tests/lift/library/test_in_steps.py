"""Ops that would run for each size or lane are batched through their polyfills."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers import fused, leaf, raises_as_eager

N = 24
ROWS = [3 + i * 7 % 20 for i in range(N)]
LINKS = [2 + i * 11 % 17 for i in range(N)]
W = torch.randn(4, 4, dtype=torch.float64)


def per_graph(nodes, messages, links, body):
    """The body gets a graph's nodes, a message for each link, and where the links lead."""
    found = []
    for i in range(N):
        made = body(nodes[i, : ROWS[i]], messages[i, : LINKS[i]], links[i, : LINKS[i]])
        found.append(made.double().sin().sum() * (i + 1))
    return torch.stack(found)


def graphs():
    links = (torch.rand(N, 20) * torch.tensor(ROWS)[:, None]).long()
    return leaf(N, 24, 4), leaf(N, 20, 4), links


UNEVEN = {
    "index_add": lambda x, y, k: x.index_add(0, k, y, alpha=2),
    "index_add_": lambda x, y, k: torch.zeros_like(x).index_add_(0, k, y) * x,
    "index_add along columns": lambda x, y, k: x.T.index_add(1, k, y.T),
    "index_fill": lambda x, y, k: x.index_fill(0, k, 2.0),
    "scatter": lambda x, y, k: y.scatter(1, k[:, None] % 4, 1.0),
    "scatter_add_": lambda x, y, k: x.new_zeros(len(x)).scatter_add_(0, k, y[:, 0]),
    "scatter_add of rows": lambda x, y, k: x.scatter_add(0, k[:, None].expand(-1, 4), y),
    "gather": lambda x, y, k: x[:, 0].gather(0, k),
    "eye": lambda x, y, k: torch.eye(len(x), len(y)) * (x @ y.T),
    "triu": lambda x, y, k: (x @ y.T).triu(1),
    "tril": lambda x, y, k: (x @ y.T).tril(-1),
    "diag": lambda x, y, k: torch.diag(x[:, 0]) + (x @ y.T).diag().sum(),
    # In torch 2.11, eager has a wrong gradient for the trace of a tall matrix.
    "diagonal and trace": lambda x, y, k: (x @ x.T).diagonal() * torch.trace(x[:3] @ x.T),
    "fill_diagonal_": lambda x, y, k: (x @ x.T).fill_diagonal_(3),
    "full": lambda x, y, k: torch.full((len(x), 1), 2.0) * x + x.new_full((len(x), 1), 3),
    "pad": lambda x, y, k: F.pad(x, (1, 0, len(y), 2), value=0.5).cumsum(0),
    "joins": lambda x, y, k: torch.vstack([x, y]).sum() * torch.hstack([x, x]),
    "column_stack": lambda x, y, k: torch.column_stack([y[:, 0], y]),
    "roll": lambda x, y, k: x.roll(len(y), 0) * x,
    "repeat_interleave": lambda x, y, k: x.repeat_interleave(len(y), 0).cumsum(0),
    "repeats for each row": lambda x, y, k: y.repeat_interleave(k % 3, 0).cumsum(0),
    "roll along no dim": lambda x, y, k: x.roll(len(y)) * x,
    "roll along two": lambda x, y, k: x.roll((len(y), 1), (0, 1)) * x,
    "sizes in tensors": lambda x, y, k: F.pad(x, (0, 0, k[0], k[1])).cumsum(0).roll(k[0], 0),
    "a range between tensors": lambda x, y, k: torch.arange(k[0], k[0] + k[1] + 1) * x[0, 0],
    "conv1d": lambda x, y, k: F.conv1d(x.T[None], W[:3, :, None].expand(3, 4, 3), W[0, :3]),
    "conv1d with a stride": lambda x, y, k: F.conv1d(x[1:].T, W[None, :, :3], None, 2, 2, 2),
    "conv2d": lambda x, y, k: F.conv2d((x @ y.T)[None], W[None, None, :3, :3], padding="same"),
    "cdist": lambda x, y, k: torch.cdist(x, y).amin(0).sum() + torch.cdist(x, x, p=1),
    "pieces of one row": lambda x, y, k: sum((a - x).square().sum() for a in x.split(1)),
    "pieces of a few rows": lambda x, y, k: sum(a.sum(0).sin() for a in x.split(2)),
    "unbound rows": lambda x, y, k: sum(a * j for j, a in enumerate(x.unbind())),
    "pairs": lambda x, y, k: (x[x[:, 0] < 9][:, None] / y[1:].exp()).sum(2).logsumexp(1),
    "places of pairs": lambda x, y, k: ((x[:, None] - y).sum(2) > 0).nonzero(),
    "interpolate": lambda x, y, k: F.interpolate((x @ y.T)[None, None], (3, 4), mode="bilinear"),
    "interpolate by the corners": lambda x, y, k: F.interpolate(
        x.T[None], 5, mode="linear", align_corners=True
    ),
    "tile": lambda x, y, k: x.tile(2, 1).cumsum(0),
    "outer": lambda x, y, k: torch.outer(x[:, 0], y[:, 0]),
    "addmm": lambda x, y, k: torch.addmm(W[0], x, W, beta=2, alpha=-1),
    "einsum": lambda x, y, k: torch.einsum("ik,jk->ji", x, y) @ x,
    "einsum of a vector": lambda x, y, k: torch.einsum("i,ik->k", x[:, 0], x),
    "attention": lambda x, y, k: F.scaled_dot_product_attention(x[None], y[None], y[None]),
    "cross_entropy": lambda x, y, k: F.cross_entropy(x.T, k[:1].expand(4)),
    "nll_loss": lambda x, y, k: F.nll_loss(x[:, 0], k[0], reduction="sum"),
    "count_nonzero": lambda x, y, k: torch.count_nonzero(k) * x,
    "narrow": lambda x, y, k: x.narrow(0, 1, len(x) - 2),
    "a model tensor": lambda x, y, k: x.float().to(y).type_as(k) + x,
    "a range as an index": lambda x, y, k: y[range(len(y)), k % 4],
    "a list as an index": lambda x, y, k: x[[j for j in range(len(x)) if j % 3]],
    "an array as an index": lambda x, y, k: x[np.arange(len(x))[1:]],
    "a tensor from lists": lambda x, y, k: (
        torch.tensor([[j, 1] for j in range(len(x))]).T @ k[:1].expand(len(x))
    ),
    "a tensor from an array": lambda x, y, k: torch.from_numpy(np.ones((2, len(x)))) @ x,
    "an array from a tensor": lambda x, y, k: torch.tensor(x.detach().numpy().sum(0)) * x,
}


@pytest.mark.parametrize("body", UNEVEN)
def test_an_op_on_many_sizes_runs_once(body):
    assert " per " not in fused(per_graph, *graphs(), UNEVEN[body])


@pytest.mark.parametrize(
    "body", [lambda x, y, k: x.unfold(0, 2, 1), lambda x, y, k: x.chunk(2)[1].cumprod(0)]
)
def test_a_view_with_no_polyfill_runs_for_each_size(body):
    assert "per size" in fused(per_graph, *graphs(), body)


@pytest.mark.cpu
@pytest.mark.parametrize(
    "body",
    [
        lambda x, y, k: x.index_add(0, k - 1, y),
        lambda x, y, k: x.index_add(0, k, y[:2]),
        lambda x, y, k: x.index_add(0, k, y.float()),
        lambda x, y, k: x[:, 0].scatter_add(0, k + 1, y[:, 0]),
        lambda x, y, k: F.one_hot(k, 20),
        lambda x, y, k: x.narrow(0, 2, len(y)),
        lambda x, y, k: F.conv1d(x.T, W[None]),
        lambda x, y, k: y.repeat_interleave(k - 1, 0),
    ],
)
def test_a_polyfill_accepts_no_more_than_its_op(body):
    nodes, messages, links = graphs()
    links[-1, 0], links[-2, 0] = 0, ROWS[-2] - 1
    links[17, 0] = ROWS[17] - 1
    assert "internal" not in raises_as_eager(per_graph, nodes, messages, links, body)


def per_row(x, labels, body):
    return torch.stack([body(x[i], labels[i], i).double().sum() * (i + 1) for i in range(N)])


UNBATCHED = {
    "one_hot": lambda x, k, i: F.one_hot(k, 4) * x,
    "unique": lambda x, k, i: k.unique().cumsum(0),
    "unique with more": lambda x, k, i: torch.cat(torch.unique(k, True, True, True)).cumsum(0),
    "corrcoef": lambda x, k, i: torch.corrcoef(x),
    "quantile": lambda x, k, i: x.quantile(0.3) + torch.quantile(x, 0.9, 1),
    "pdist": lambda x, k, i: F.pdist(x),
    "affine_grid": lambda x, k, i: F.affine_grid(x[None, :2, :3], (1, 1, 3, 4), False).sin(),
    "stft": lambda x, k, i: x.flatten().stft(8, window=W[:2].flatten(), return_complex=True).abs(),
    "conjugate transpose": lambda x, k, i: (torch.complex(x, x.sin()).H * W[:, :1]).imag,
    "median of a selection": lambda x, k, i: (
        (x * 2).floor().add(x - x.detach())[x > x.min()].median()
    ),
    "bincount": lambda x, k, i: torch.bincount(k, minlength=4) * x,
    "masked_select": lambda x, k, i: x.masked_select(k[:, None] > 0),
    "take": lambda x, k, i: x.take(k - 1),
    "isin": lambda x, k, i: torch.isin(k, k[:2], invert=True) * x.T,
    "isclose": lambda x, k, i: torch.isclose(x, x.round(), atol=0.2) * x,
    "equal and allclose": lambda x, k, i: x * torch.equal(k[0], k[1]) + torch.allclose(x, x.abs()),
    "margin": lambda x, k, i: F.margin_ranking_loss(x[0], x[1], x[2].sign(), 0.5),
    "triplet": lambda x, k, i: F.triplet_margin_loss(x[:2], x[2:4], x[4:], swap=True),
    "bilinear": lambda x, k, i: F.bilinear(x, x.sin(), W[None], W[0, :1]),
    "index_select of one": lambda x, k, i: x.index_select(1, k[0]),
    "bags": lambda x, k, i: F.embedding_bag(k, W, torch.tensor([0, 2, 2, 5])) * x[:4],
    "weighted bags": lambda x, k, i: F.embedding_bag(
        k.view(2, 3), W, mode="sum", per_sample_weights=x[:2, :3]
    ),
    "sparse lookup": lambda x, k, i: F.embedding(k, W, sparse=True) * x,
    "cov": lambda x, k, i: torch.cov(x.T),
    "clamp": lambda x, k, i: x.clamp(-0.5, i / N),
    "masked_fill": lambda x, k, i: x.masked_fill(x > 0, i / 7),
    "where": lambda x, k, i: torch.where(x > 0, i / 3, x),
    "alpha": lambda x, k, i: torch.add(x, x[0], alpha=i).sub(x[1], alpha=i / 2),
    "leaky_relu": lambda x, k, i: F.leaky_relu(x, i / 100),
}


@pytest.mark.parametrize("body", UNBATCHED)
def test_an_op_that_vmap_lacks_runs_once(body):
    assert " per " not in fused(per_row, leaf(N, 6, 4), torch.randint(4, (N, 6)), UNBATCHED[body])


def cell_steps(cell, x, state):
    found = []
    for t in range(N):
        state = cell(x[t], state)
        found.append(state[0] * 1)
    return torch.stack(found)


def layer_steps(layer, x, state):
    found = []
    for t in range(N):
        y, state = layer(x[t].unsqueeze(int(layer.batch_first)), state)
        found.append(y)
    return torch.cat(found)


@pytest.mark.parametrize(
    "cell", [nn.GRUCell(3, 4), nn.LSTMCell(3, 4), nn.RNNCell(3, 4, False, "relu"), nn.RNNCell(3, 4)]
)
def test_a_cell_projects_all_of_its_inputs_at_once(cell):
    state = (leaf(2, 4), leaf(2, 4)) if type(cell) is nn.LSTMCell else leaf(2, 4)
    assert fused(cell_steps, cell.double(), leaf(N, 2, 3), state).startswith("matmul")


@pytest.mark.parametrize(
    "layer", [nn.GRU(3, 4, 2, batch_first=True), nn.LSTM(3, 4, 2), nn.RNN(3, 4, 2, bias=False)]
)
def test_so_does_a_layer_that_takes_one_step_at_a_time(layer):
    state = (leaf(2, 2, 4), leaf(2, 2, 4)) if type(layer) is nn.LSTM else leaf(2, 2, 4)
    assert fused(layer_steps, layer.double(), leaf(N, 2, 3), state).startswith("matmul")


def test_an_op_that_is_written_in_python_is_its_own_polyfill():
    def f(layer, x):
        return torch.stack([layer(row) for row in x])

    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0).double()
    assert " per " not in fused(f, layer, leaf(N, 3, 4))


def test_alpha_does_not_multiply_in_a_narrower_dtype():
    def body(x, labels, i):
        return torch.add(x[:, 0], (labels * 60).to(torch.uint8), alpha=i)

    assert fused(per_row, leaf(N, 6, 4), torch.randint(4, (N, 6)), body)


@pytest.mark.parametrize("corners", [False, True])
def test_long_signals_are_sampled_where_torch_samples_them(corners):
    def resampled(signals):
        return torch.cat([F.interpolate(x, 50, None, "linear", corners) for x in signals])

    signals = [torch.randn(1, 1, 16000 + 7 * k) for k in range(N)]
    assert " per " not in fused(resampled, signals)


def test_an_infinity_is_interpolated_at_its_own_size_as_in_eager():
    def resized(x):
        return [F.interpolate(x[i, :, :, : ROWS[i]], size=10, mode="linear") for i in range(N)]

    x = torch.randn(N, 1, 2, 24)
    x[..., 1] = torch.inf
    fused(resized, x)
