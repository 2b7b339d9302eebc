"""Polyfills for ops that have no rule for ragged tensors."""

# mypy: allow-untyped-defs, allow-untyped-calls

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from fxfuse._lift.library import torch_polyfills


def require(condition):
    """Gives the polyfill up, unless the condition holds in every lane."""
    if not condition:
        raise NotImplementedError


def _offsets(rows, columns, device):
    """For each element of a matrix, how far to the right of the diagonal it lies."""
    return torch.arange(columns, device=device) - torch.arange(rows, device=device)[:, None]


def _eye(n, m=None, *, dtype=None, device=None):
    return (_offsets(n, n if m is None else m, device) == 0).to(dtype or torch.get_default_dtype())


def _triu(x, diagonal=0):
    return x.masked_fill(_offsets(x.shape[-2], x.shape[-1], x.device) < diagonal, 0)


def _tril(x, diagonal=0):
    return x.masked_fill(_offsets(x.shape[-2], x.shape[-1], x.device) > diagonal, 0)


def _diagonal(x):
    require(x.dim() == 2)
    places = range(min(x.shape[0], x.shape[1]))
    return x[places, places]


def _diag(x):
    if x.dim() == 2:
        return _diagonal(x)
    return torch.where(_offsets(len(x), len(x), x.device) == 0, x, x.new_zeros(()))


def _trace(x):
    return _diagonal(x).sum()


def _full(size, fill_value, **settings):
    return torch.full((), fill_value, **settings).expand(size).clone()


def _new_full(x, size, fill_value, **settings):
    return _full(size, fill_value, **{"dtype": x.dtype, "device": x.device, **settings})


def _pad(x, pad, mode="constant", value=None):
    require(mode == "constant")
    sizes, inner = [], []
    for d in range(x.dim()):
        at = 2 * (x.dim() - 1 - d)
        before, after = (pad[at], pad[at + 1]) if at < len(pad) else (0, 0)
        require(before >= 0 and after >= 0)
        sizes.append(before + x.shape[d] + after)
        inner.append(slice(before, before + x.shape[d]))
    padded = x.new_full(tuple(sizes), value or 0)
    padded[tuple(inner)] = x
    return padded


def _vstack(tensors):
    return torch.cat([x if x.dim() > 1 else x.reshape(1, -1) for x in tensors])


def _hstack(tensors):
    return torch.cat(tensors, int(tensors[0].dim() > 1))


def _column_stack(tensors):
    return torch.cat([x if x.dim() > 1 else x.reshape(-1, 1) for x in tensors], 1)


def _listed(setting):
    return (setting,) if isinstance(setting, int) else setting


def _roll(x, shifts, dims=None):
    if dims is None:
        return _roll(x.reshape(-1), shifts, 0).reshape(x.shape)
    for shift, dim in zip(_listed(shifts), _listed(dims), strict=True):
        size = x.shape[dim]
        x = x.index_select(dim, (torch.arange(size, device=x.device) - shift) % max(size, 1))
    return x


def _repeat_interleave(x, repeats, dim=None):
    x, dim = (x.reshape(-1), 0) if dim is None else (x, dim % x.dim())
    if isinstance(repeats, int):
        require(repeats > 0)
        return x.index_select(dim, torch.arange(x.shape[dim] * repeats, device=x.device) // repeats)
    require(repeats.shape == (x.shape[dim],) and (repeats >= 0).all())
    copies = [k for k, count in enumerate(repeats) for _ in range(int(count))]
    return x[(slice(None),) * dim + (copies,)]


def _tile(x, *dims):
    times = dims[0] if isinstance(dims[0], (tuple, list)) else dims
    return x.repeat(*[1] * (x.dim() - len(times)), *times)


def _outer(first, second):
    return first[:, None] * second


def _addmm(x, first, second, *, beta=1, alpha=1):
    require(beta != 0 and alpha != 0)
    product = first @ second
    total = x * beta + product * alpha
    require(total.shape == product.shape)
    return total


def _einsum(equation, first, second):
    """A product that sums over one label, and keeps at most one that the other operand lacks."""
    inputs, _, result = equation.replace(" ", "").partition("->")
    left, _, right = inputs.partition(",")
    require(inputs.count(".") == 0 and len(set(left)) + len(set(right)) == len(left + right))
    batch = "".join([x for x in result if x in left and x in right])
    summed = "".join([x for x in left if x not in result])
    rows = "".join([x for x in left if x not in right])
    columns = "".join([x for x in right if x not in left])
    require(len(summed) == 1 and summed in right and len(rows) < 2 and len(columns) < 2)
    require(len(batch + rows + columns) == len(result) and equation.count("->"))
    first = first.permute([left.index(x) for x in batch + rows + summed])
    second = second.permute([right.index(x) for x in batch + summed + columns])
    product = (first if rows else first.unsqueeze(-2)) @ (second if columns else second[..., None])
    product = product if rows else product[..., 0, :]
    product = product if columns else product[..., 0]
    order = [(batch + rows + columns).index(x) for x in result]
    return product.permute(order).clone() if result else product.clone()


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None):
    require(not dropout_p)
    return torch_polyfills.attention(query, key, value, attn_mask, 0.0, is_causal, scale)


def _nll_loss(
    scores, labels, weight=None, size_average=None, ignore_index=-100, reduce=None, reduction="mean"
):
    """For a number of classes that varies."""
    require(weight is None and size_average is None and reduce is None and scores.dim() <= 2)
    require(labels.dim() == scores.dim() - 1 and labels.dtype is torch.int64 and ignore_index < 0)
    require((labels >= 0).all())
    if scores.dim() == 1:
        return -scores[labels]
    require(len(labels) == len(scores))
    losses = -scores[range(len(labels)), labels]
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()


def _cross_entropy(scores, labels, *args, label_smoothing=0.0, **settings):
    require(label_smoothing == 0 and len(args) < 6)
    return _nll_loss(scores.log_softmax(-1), labels, *args, **settings)


def _count_nonzero(x, dim=None):
    return (x != 0).sum() if dim is None else (x != 0).sum(dim)


def places(x, dim, index, *others):
    """Where each element of an index for `gather` or `scatter` lies, and where it points."""
    require(index.dim() == x.dim() <= 2)
    for d in range(index.dim()):
        require(d == dim % x.dim() or index.shape[d] <= x.shape[d])
        for other in others:
            require(index.shape[d] <= other.shape[d])
    for row in range(index.shape[0]):
        for column in range(index.shape[1] if index.dim() == 2 else 1):
            own = (row, column)[: index.dim()]
            place = int(index[own])
            require(place >= 0)
            yield own, ((place, column) if dim % x.dim() == 0 else (row, place))[: index.dim()]


def _gather(x, dim, index):
    require(x.dim() == 1)
    return x.index_select(dim, index)


def _median(x):
    """With no `dim`, ties share the gradient."""
    flat = x.reshape(-1)
    require(x.is_floating_point() and len(flat) > 0 and flat.isfinite().all())
    middle = flat.detach().sort().values[(len(flat) - 1) // 2]
    is_tie = flat == middle
    return middle - torch.where(is_tie, middle - flat, 0).sum() / is_tie.sum()


def _rounded(number, dtype):
    """The nearest float32 or float64, by Veltkamp's splitting."""
    large = number * (2**29 + 1 if dtype == torch.float32 else 2)
    return large - (large - number)


def _interpolate(x, size=None, scale_factor=None, mode="nearest", align_corners=None, **others):
    """Only the linear modes, in which rounding cannot move a sample to another element."""
    require(mode in ("linear", "bilinear", "trilinear") and scale_factor is None)
    require(not any(others.values()) and x.dtype in (torch.float32, torch.float64))
    sizes = (size,) * (x.dim() - 2) if isinstance(size, int) else tuple(size)
    # A GPU copies a tensor that has the size already, and so keeps its infinities.
    is_copied = torch.tensor(x.shape[2:] == sizes and x.device.type != "cpu", device=x.device)
    for d in range(2, x.dim()):
        old, new = x.shape[d], sizes[d - 2]
        # Positions are rounded as in torch's multiply-add, which shows in a long signal.
        half, ratio = (0, (old - 1) / max(new - 1, 1)) if align_corners else (0.5, old / new)
        ratio = _rounded(ratio, x.dtype)
        at = [max(_rounded((k + half) * ratio - half, x.dtype), 0.0) for k in range(new)]
        before = (slice(None),) * d
        low = x[(*before, [min(int(k), old - 1) for k in at])]
        high = x[(*before, [min(int(k) + (old != new), old - 1) for k in at])]
        share = x.new_tensor([k % 1 for k in at]).view(-1, *[1] * (x.dim() - 1 - d))
        x = torch.where(is_copied, low, low * (1 - share) + high * share)
    return x


FUNCTIONS: dict[Any, Any] = {
    torch.addmm: _addmm,
    torch.column_stack: _column_stack,
    torch.count_nonzero: _count_nonzero,
    torch.diag: _diag,
    torch.diagonal: _diagonal,
    torch.einsum: _einsum,
    torch.eye: _eye,
    torch.full: _full,
    torch.gather: _gather,
    torch.hstack: _hstack,
    torch.median: _median,
    torch.outer: _outer,
    torch.repeat_interleave: _repeat_interleave,
    torch.roll: _roll,
    torch.tile: _tile,
    torch.trace: _trace,
    torch.tril: _tril,
    torch.triu: _triu,
    torch.vstack: _vstack,
    torch.Tensor.new_full: _new_full,
    functional.cross_entropy: _cross_entropy,
    functional.interpolate: _interpolate,
    functional.nll_loss: _nll_loss,
    functional.pad: _pad,
    functional.scaled_dot_product_attention: _attention,
}
