"""`Row.code` is written from one call, and has to match the loop on another."""

import copy
import gc
import inspect
import json
import math
import pickle

import pytest
import torch
from torch import nn

import fxfuse
from tests.helpers import NEVER, assert_same, leaf, observe


def row_of(loop, *args):
    gc.collect()  # A finaliser that runs during the call might add loops of its own.
    report = fxfuse.explain(fxfuse.compile(loop, options=NEVER), *copy.deepcopy(args))
    assert [row.reason for row in report.rows] == [None], str(report)
    return report.rows[0]


def pasted(code):
    namespace = {}
    exec(code, namespace)
    (function,) = [x for name, x in namespace.items() if name.startswith("loop_at_")]
    return function


def projection(points, weights):
    out = []
    for i in range(len(points)):
        out.append((weights[i] @ points[i]).relu())
    return torch.stack(out)


def copies(x, index, out):
    for i, k in enumerate(index):
        out[i] = x[k]
    return out


def lookups(x, index):
    return torch.stack([x[index[i]] for i in range(len(index))])


def scatter(x, edges, out):
    for source, target in edges:
        out[target] += x[source] * 0.5
    return out


def distances(a, b, out):
    n, m = a.shape[0], b.size(0)
    for i in range(n):
        for j in range(m):
            out[i, j] = ((a[i] - b[j]) ** 2).sum() / math.sqrt(a.shape[1])
    return out


def convolution(image, kernel, stride, out):
    k = kernel.shape[-1]
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            window = image[i * stride : i * stride + k, j * stride : j * stride + k]
            out[i, j] = (window * kernel).sum()
    return out


def discounted(rewards, gamma):
    total = 0.0
    for t, reward in enumerate(rewards):
        total += gamma**t * reward
    return total


def differences(x, lag):
    return sum((x[i] - x[i - lag]).abs().mean() for i in range(lag, len(x)))


def layer(x, net):
    return torch.stack([net(row.flatten()) for row in x])


def likelihood(scores, labels):
    loss = 0
    for row, label in zip(scores, labels, strict=True):
        loss = loss - row.log_softmax(-1)[label] / len(labels)
    return loss


def listed(parts, w):
    return torch.stack([(part * w).tanh() for part in parts])


def heads(x, count):
    return torch.stack([x[i].view(count, -1).softmax(1) for i in range(len(x))])


def ints(high, *shape):
    return torch.randint(high, shape)


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.float64)


def network(size):
    return nn.Sequential(nn.Linear(size, size + 1), nn.Tanh()).double()


#: For each loop, its arguments at a scale.
ARGUMENTS = {
    projection: lambda s: (leaf(20 * s, 3 * s), leaf(20 * s, 4 + s, 3 * s)),
    copies: lambda s: (leaf(9 * s, 3 * s), ints(9 * s, 20 * s).tolist(), zeros(20 * s, 3 * s)),
    lookups: lambda s: (leaf(9 * s, 3 * s), ints(9 * s, 20 * s)),
    scatter: lambda s: (leaf(9 * s, 3 * s), ints(9 * s, 20 * s, 2), zeros(9 * s, 3 * s)),
    distances: lambda s: (leaf(7 * s, 3 * s), leaf(4 + s, 3 * s), zeros(7 * s, 4 + s)),
    convolution: lambda s: (leaf(30 * s, 40 * s), leaf(3 + s, 3 + s), 1 + s, zeros(6 * s, 7 * s)),
    discounted: lambda s: (leaf(20 * s, 3 * s), 0.9 / s),
    differences: lambda s: (leaf(20 * s, 5 * s), 2 * s),
    layer: lambda s: (leaf(20 * s, 2, 3 * s), network(6 * s)),
    likelihood: lambda s: (leaf(20 * s, 5 * s), ints(5 * s, 20 * s)),
    listed: lambda s: ([leaf(3 * s) for _ in range(20 * s)], leaf(3 * s)),
    heads: lambda s: (leaf(20 * s, 12 * s), 3 * s),
}


@pytest.mark.parametrize("loop", ARGUMENTS)
def test_code_works_at_other_sizes_and_with_other_indices(loop):
    code = row_of(loop, *ARGUMENTS[loop](1)).code
    assert "fxfuse" not in code and "for " not in code
    function, names = pasted(code), list(inspect.signature(loop).parameters)
    assert set(inspect.signature(function).parameters) == set(names)
    for scale in (1, 2):
        args = ARGUMENTS[loop](scale)
        got = observe(lambda *given: function(**dict(zip(names, given, strict=True))), args)
        assert_same(got, observe(loop, args))


def test_code_reads_attributes_as_the_loop_does():
    class Model(nn.Module):
        def __init__(self, size, scale):
            super().__init__()
            self.proj, self.scale = nn.Linear(size, 2).double(), scale

        def forward(self, x):
            return torch.stack([self.proj(x[i]) * self.scale for i in range(len(x))])

    function, model, x = pasted(row_of(Model(3, 0.5), leaf(20, 3)).code), Model(4, 2.5), leaf(7, 4)
    assert_same(function(self=model, x=x), model(x))


def test_a_variable_that_is_built_into_the_graph_is_asserted():
    def loop(x, k):
        return torch.stack([x[i].topk(k).values for i in range(len(x))])

    function, x = pasted(row_of(loop, leaf(20, 9), 3).code), leaf(7, 5)
    assert_same(function(x=x, k=3), loop(x, 3))
    with pytest.raises(AssertionError):
        function(x=x, k=4)


def test_a_variable_that_happens_to_change_nothing_is_asserted():
    def loop(x, y, shift):
        return torch.stack([x[i] * y[i + shift] for i in range(len(x))])

    function = pasted(row_of(loop, leaf(20, 3), leaf(20, 3), 0).code)
    with pytest.raises(AssertionError):
        function(x=leaf(20, 3), y=leaf(20, 3), shift=-1)


def test_a_negative_index_is_asserted_against():
    function = pasted(row_of(likelihood, *ARGUMENTS[likelihood](1)).code)
    with pytest.raises(AssertionError):
        function(scores=leaf(3, 4), labels=torch.tensor([0, -1, 2]))


def stepped(x, log):
    state = x[0]
    for row in x:
        state = (state + row).tanh()
    return state


def logged(x, log):
    total = 0
    for i in range(len(x)):
        total = total + x[i] * 2
        log[i] = i
    return total


def branching(x, log):
    return sum(x[i] * 2 if i < 30 else x[i] for i in range(len(x)))


def scaled(row):
    return row / math.sqrt(len(row))


def hidden_size(x, log):
    return sum(scaled(row) for row in x)


def size_of_a_temporary(x, log):
    return sum(row.sin() * row.sin().size(-1) ** -0.5 for row in x)


def size_in_an_op(x, log):
    return sum(row.roll(len(row.sin()) // 2) for row in x)


SETTINGS = {"scale": 0.3}


def looked_up(x, log):
    return sum(row * SETTINGS["scale"] for row in x)


def capped(x, log):
    return sum(x[min(i, 30)].sin() for i in range(len(x)))


@pytest.mark.parametrize(
    "loop",
    [
        stepped,
        logged,
        branching,
        hidden_size,
        size_of_a_temporary,
        size_in_an_op,
        looked_up,
        capped,
    ],
)
def test_there_is_no_code_for_what_would_not_carry_over(loop):
    assert row_of(loop, leaf(20, 3), {}).code is None


def test_code_is_in_the_json_and_in_a_pickled_row():
    report = fxfuse.explain(fxfuse.compile(projection, options=NEVER), *ARGUMENTS[projection](1))
    code = pickle.loads(pickle.dumps(report.rows[0])).code
    assert "bmm" in code and json.loads(report.to_json())["loops"][0]["code"] == code


def test_code_of_a_wavefront_runs():
    def loop(table):
        for i in range(1, 6):
            for j in range(1, 6):
                table[i, j] = table[i, j] + torch.minimum(table[i - 1, j], table[i, j - 1])
        return table

    table = torch.randn(6, 6)
    run = pasted(fxfuse.explain(fxfuse.compile(loop, options=NEVER), table.clone()).code)
    run(got := table.clone())
    assert_same(got, loop(table))


def slope(x, k, c):
    return sum(nn.functional.leaky_relu(row, c) * c for row in x)


def magnitude(x, k, c):
    return sum(row * abs(c) + row.sin() * c for row in x)


def logarithm(x, k, c):
    return sum(row * math.log(len(x), 10) for row in x)


def tail(x, k, c):
    return sum(x[i, -k:].mean() for i in range(len(x)))


def head(x, k, c):
    return sum(x[i, :k].mean() for i in range(len(x)))


def converted(x, k, c):
    return sum(row * (1.0 / float(len(x))) + int(c * 2) * 0.5 for row in x)


def powers(x, k, c):
    return sum(row**k * k + row.abs() ** c * c for row in x)


def compared(x, k, c):
    return sum(row * (c > 0) * c for row in x)


def numbered(x, k, c):
    return sum(row * i for i, row in enumerate(x, k))


def test_variables_that_held_one_tensor_are_asserted_to():
    def loop(x, y):
        return torch.stack([x[i] * y[i] for i in range(len(x))])

    x = leaf(20, 3)
    function = pasted(row_of(loop, x, x).code)
    assert_same(function(x=x, y=x), loop(x, x))
    with pytest.raises(AssertionError):
        function(x=x, y=leaf(20, 3))


@pytest.mark.parametrize(
    "loop", [slope, magnitude, logarithm, tail, head, converted, powers, compared, numbered]
)
def test_other_numbers_give_the_loops_result_or_fail_an_assertion(loop):
    function = pasted(row_of(loop, leaf(6, 5), 2, 2.0).code)
    for rows, k, c in [(6, 2, 2.0), (8, 2, 2.0), (6, 0, 2.0), (6, 7, 2.0), (6, 2, -0.7)]:
        given = {"x": leaf(rows, 5), "k": k, "c": c}
        try:
            got = function(**{name: given[name] for name in inspect.signature(function).parameters})
        except AssertionError:
            assert (rows, k, c) != (6, 2, 2.0)
            continue
        want = loop(**given)
        assert_same(*[(x, torch.autograd.grad(x.sum(), given["x"])) for x in (got, want)])
