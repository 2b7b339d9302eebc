"""NumPy arrays that a nest makes and fills, and NumPy's numbers."""

import numpy as np
import torch

from tests.helpers import fused, leaf, raises_as_eager, same_as_eager

LABELS = [[k % 5, k * k % 5] for k in range(20)]


def test_array_filled_by_each_iteration():
    def multi_hot(w, labels):
        rows = []
        for own in labels:
            row = np.zeros(5)
            row[own] = 1
            rows.append(torch.from_numpy(row) @ w)
        return torch.stack(rows)

    fused(multi_hot, leaf(5, 3), LABELS)


def test_array_filled_by_an_inner_loop():
    def ranks(w, labels):
        rows = []
        for own in labels:
            row = np.zeros(5)
            for rank, label in enumerate(own):
                row[label] = rank + 1
            rows.append(torch.tensor(row) @ w)
        return torch.stack(rows)

    fused(ranks, leaf(5, 3), LABELS)


def test_array_read_between_two_stores_has_the_first_alone():
    def twice(w, labels):
        rows = []
        for first, second in labels:
            row = np.zeros(5)
            row[first] = 1
            before = torch.tensor(row) @ w
            row[second] = 2
            rows.append(before + (torch.tensor(row) @ w).sin())
        return torch.stack(rows)

    assert same_as_eager(twice, leaf(5, 3), LABELS).rows


def test_tensor_that_shares_an_array_sees_a_later_store():
    def shared(w, labels):
        rows = []
        for first, _ in labels:
            row = np.zeros(5)
            view = torch.from_numpy(row)
            row[first] = 1
            rows.append(view @ w)
        return torch.stack(rows)

    assert same_as_eager(shared, leaf(5, 3), LABELS).rows


def test_numpy_int_added_to_an_index_tensor():
    def shifted(x, index, offsets):
        return torch.stack([x[index + offset].sum(0) for offset in offsets])

    fused(shifted, leaf(30, 3), torch.tensor([0, 4, 7]), np.arange(20))


def test_from_numpy_rejects_a_scalar():
    def f(x):
        scales = np.arange(9.0)
        return [x[i] * torch.from_numpy(scales[i]) for i in range(9)]

    assert raises_as_eager(f, torch.randn(9, 2)) == {"raises"}


def test_ufunc_writes_to_a_tuple_of_outputs():
    def split(x):
        parts, wholes, rows = np.zeros((6, 3)), np.zeros((6, 3)), []
        for i in range(len(x)):
            np.modf(np.arange(3) + i / 4, out=(parts[i], wholes[i]))
            rows.append(x[i] * 2)
        return torch.stack(rows) * torch.from_numpy(parts + wholes)

    same_as_eager(split, leaf(6, 3))
