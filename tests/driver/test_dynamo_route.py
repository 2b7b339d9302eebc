"""Which code goes to Dynamo, and what becomes of its graphs."""

import collections
import functools
import random
import sys
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxfuse
from fxfuse._base import reports
from fxfuse._driver import graph_backend, purity
from tests.helpers import NEVER, assert_same, fused, fusing, leaf, observe


@pytest.fixture
def routed(monkeypatch):
    """The size of each graph that reaches the graph backend, which then runs it uncompiled."""
    sizes = []
    torch.compiler.reset()

    def uncompiled(options, module, tables, has_half_precision):
        sizes.append(len(module.graph.nodes))
        return lambda *args: module.forward(*args, *tables)

    monkeypatch.setattr(graph_backend, "_compiled", uncompiled)
    return sizes


class Backbone(nn.Module):
    steps = 3

    def forward(self, x):
        for _ in range(self.steps):
            x = x.tanh() * 1.5
        return x


def test_model_with_short_loops_goes_to_dynamo_after_one_call(routed):
    model, x = Backbone(), leaf(200, 200)
    run = fxfuse.compile(model)
    for expected in (0, 1, 1):
        assert_same(observe(run, [x]), observe(model, [x]))
        assert len(routed) == expected
    (slope,) = torch.autograd.grad(run(x).sum(), x, create_graph=True)
    assert slope.requires_grad


@pytest.mark.parametrize("short_calls", [1, 3])
def test_loop_that_grows_is_not_unrolled(short_calls, routed):
    def by_argument(x):
        return sum(row.tanh() for row in x)

    model = Backbone()
    runs = fxfuse.compile(model), fxfuse.compile(by_argument)
    for call in range(6):
        model.steps = rows = 3 if call < short_calls else 90
        x = leaf(rows, 6000)
        with reports.listening() as report:
            assert_same([run(x) for run in runs], [model(x), by_argument(x)])
    assert [row.iterations for row in report.rows] == [90, 90]
    assert max(routed, default=0) < 30


def test_heavy_submodule_beside_a_long_loop_is_compiled(routed):
    backbone = Backbone()

    def f(x, labels):
        y = backbone(x)
        return sum(y[i, labels[i]] for i in range(len(y)) if labels[i] > 0)

    fused(f, leaf(200, 200), torch.randint(5, (200,)), options={}, calls=3)
    assert len(routed) == 1


def test_never_avoids_dynamo(routed):
    run = fxfuse.compile(Backbone(), options=NEVER)
    for _ in range(3):
        run(leaf(200, 200))
    assert not routed
    run = fxfuse.compile(Backbone())
    for _ in range(3):
        run(leaf(200, 200))
    assert routed


def permuted(order):
    return lambda x: torch.stack([x[k] * 2 for k in order])


def test_fullgraph_is_rerolled_before_inductor(routed):
    f, x = permuted([k * k % 40 for k in range(40)]), leaf(40, 3)
    assert_same(observe(torch.compile(f, backend="fxfuse", fullgraph=True), [x]), observe(f, [x]))
    assert len(routed) == 1 and routed[0] < 15


@pytest.mark.inductor
def test_warm_cache_tells_apart_graphs_that_differ_in_their_indices():
    x = leaf(40, 3)
    for power in (2, 3, 2):
        torch.compiler.reset()
        f = permuted([k**power % 40 for k in range(40)])
        with fusing():
            got = observe(torch.compile(f, backend="fxfuse", fullgraph=True), [x])
        assert_same(got, observe(f, [x]))


def with_its_source(x):
    hidden = x.sin()
    return hidden, hidden * 2


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: (x * 2).relu_(), True),
        (lambda x: F.dropout(x, training=False).mT.sum(0) + torch.ones(4), True),
        (lambda x: F.scaled_dot_product_attention(x, x, x).sum(), True),
        (lambda x: F.dropout(x), False),
        (lambda x: F.fractional_max_pool2d(x, 2, output_size=2), False),
        (lambda x: F.batch_norm(x, torch.zeros(2), torch.ones(2), training=True), False),
        (lambda x: x.detach().add_(1) * 2, False),
        (lambda x: x[0], False),
        (with_its_source, False),
    ],
)
def test_only_a_graph_that_can_be_run_again_as_one_node_is_compiled(function, expected):
    verdicts = []
    run = torch.compile(function, backend=lambda g, _: verdicts.append(purity.is_pure(g)) or g)
    run(leaf(2, 2, 4, 4, dtype=torch.float32))
    assert verdicts == [expected]


def test_large_batch_gets_eager_s_dropout_masks(routed):
    def f(x):
        return F.dropout(x * 2)

    run, x = fxfuse.compile(f), leaf(200, 200)
    for seed in range(3):
        got, want = [(torch.manual_seed(seed), g(x))[1] for g in (run, f)]
        assert_same(got, want)
    assert not routed


def test_hook_that_is_added_after_compiling_is_called(routed):
    model, x = nn.Sequential(nn.Tanh(), Backbone()), leaf(200, 200)
    run = fxfuse.compile(model)
    run(x), run(x)
    assert len(routed) == 1
    model[0].register_forward_hook(lambda module, args, result: -result)
    assert_same([run(x), run(x)], [model(x)] * 2)


class Summary:
    def __init__(self, x):
        self.x = x

    @property
    def total(self):
        return sum(row.tanh() for row in self.x)


def halves(x):
    return x[0] if len(x) == 1 else halves(x[: len(x) // 2]) + halves(x[len(x) // 2 :])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: Summary(x).total,
        lambda x: functools.reduce(torch.add, x),
        lambda x: torch.stack(list(map(torch.tanh, x))),
        halves,
    ],
)
def test_loop_that_no_site_sees_is_never_unrolled(function, routed):
    run, x = fxfuse.compile(function), leaf(200, 200)
    assert_same([run(x) for _ in range(3)], [function(x)] * 3)
    assert not routed


def test_no_compile_where_the_stance_forbids_it_or_a_profiler_hides_the_loops(routed):
    run, x = fxfuse.compile(Backbone()), leaf(200, 200)
    sys.setprofile(lambda *event: None)
    try:
        run(x), run(x)
    finally:
        sys.setprofile(None)
    run(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        run(x)
    assert not routed
    run(x)
    assert len(routed) == 1


def test_stock_compile_can_be_called_from_a_watched_call(routed):
    graphs = []
    inner = torch.compile(torch.sin, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    x = leaf(200, 200)
    assert_same(fxfuse.compile(lambda x: inner(x) * 2)(x), x.sin() * 2)
    assert len(graphs) == 1


def asking():
    return lambda x: x.sin() * (1 if torch.compiler.is_compiling() else 2)


def drawing():
    source = random.Random(1)
    return lambda x: x * source.uniform(0, 1)


def averaging():
    recent = collections.deque([torch.zeros(200)] * 3, maxlen=3)

    def f(x):
        recent.append(x.mean(0))
        return torch.stack(list(recent)).mean(0)

    return f


def caching():
    @functools.cache
    def totals():
        return {"calls": 0}

    def f(x):
        totals()["calls"] += 1
        return x * totals()["calls"]

    return f


def reordering():
    scales = collections.OrderedDict(a=1.0, b=2.0)

    def f(x):
        scales.move_to_end(first := next(iter(scales)))
        return x * scales[first]

    return f


def drawing_later():
    source, state = random.Random(1), {"is_warm": False}

    def f(x):
        scale = source.uniform(0, 1) if state["is_warm"] else 2
        state["is_warm"] = True
        return x * scale

    return f


def weighing():
    weight = np.exp(-0.5)
    return lambda x: x.square().mean() * weight


def converting():
    weights = np.arange(200.0)
    return lambda x: x * torch.Tensor(weights)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, a, b: x * max(a + 9, b),
        lambda x, a, b: x * min([a * 0, b * 0]),
        lambda x, a, b: max(0, -x.square().mean()),
    ],
)
def test_pythons_max_and_min_return_one_of_their_arguments(f, routed):
    run, args = fxfuse.compile(f), [leaf(200, 200), leaf(), leaf()]
    for _ in range(3):
        assert_same(observe(run, args), observe(f, args))
    assert not routed


@pytest.mark.parametrize(
    ("value", "test"),
    [
        (np.float64(0.5), lambda x: isinstance(x, float)),
        (np.int64(2), lambda x: isinstance(x, np.ndarray)),
        (np.ones(3), lambda x: torch.is_tensor(x)),
    ],
)
def test_numpys_values_keep_their_types(value, test, routed):
    def f(x):
        return x * (2 if test(value) else 3)

    run, x = fxfuse.compile(f), leaf(200, 200)
    for _ in range(3):
        assert_same(observe(run, [x]), observe(f, [x]))


def test_max_of_sizes_does_not_keep_code_from_dynamo(routed):
    run, x = fxfuse.compile(lambda x: x / max(len(x), 1)), leaf(200, 200)
    assert_same([run(x) for _ in range(3)], [x / 200] * 3)
    assert len(routed) == 1


@pytest.mark.parametrize(
    "f", [lambda x: x * (2 if x.is_leaf else 3), lambda x: x * (2 if x.grad_fn is None else 3)]
)
def test_argument_that_was_a_leaf_may_be_computed_later(f, routed):
    run, x = fxfuse.compile(f), leaf(200, 200)
    for given in (x, x, x, x * 1):
        assert_same(run(given), f(given))


def test_numpy_number_that_decides_no_dtype_is_compiled(routed):
    scale = np.sqrt(200)
    run, x = fxfuse.compile(lambda x: x @ x / scale), torch.randn(200, 200)
    assert_same([run(x) for _ in range(3)], [x @ x / scale] * 3)
    assert len(routed) == 1


@pytest.mark.filterwarnings("ignore:Dynamo detected a call")
@pytest.mark.parametrize(
    "make", [asking, drawing, averaging, caching, reordering, drawing_later, weighing, converting]
)
def test_what_dynamo_would_misread_stays_in_python(make, routed):
    run, eager = fxfuse.compile(make()), make()
    for _ in range(4):
        x = torch.randn(200, 200)
        assert_same(run(x), eager(x))
    assert not routed


def test_an_error_in_a_routed_graph_reaches_its_handler(routed):
    def f(x):
        try:
            return torch.linalg.svdvals(x * 2)
        except RuntimeError:
            return torch.zeros(3)

    run = fxfuse.compile(f)
    for x in (torch.eye(200), torch.eye(200), torch.eye(200) * torch.nan):
        assert_same(run(x), f(x))
    assert routed


def test_routing_leaves_global_hooks_and_checks_at_work(routed, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    run, seen = fxfuse.compile(nn.Sequential(Backbone(), nn.Tanh())), []
    for _ in range(3):
        run(leaf(200, 200))
    assert routed
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(type(m))):
        run(leaf(200, 200))
    assert nn.Tanh in seen
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0.0, -1.0)


@pytest.mark.inductor
def test_equal_results_stay_apart():
    def f(x):
        state = x.tanh()
        return state.clone(), state.clone()

    run, x = fxfuse.compile(f), torch.randn(200, 200)
    for _ in range(3):
        hidden, cell = run(x)
        cell.zero_()
        assert_same(hidden, x.tanh())


LABELS, KNOWN, SKIPPED = [2, 0, 3, 1, 2], {1, 9}, {16, 0}


@pytest.mark.parametrize(
    "classes",
    [
        lambda: set(LABELS),
        lambda: frozenset(LABELS),
        lambda: {label + 1 for label in LABELS},
        lambda: KNOWN | SKIPPED,
    ],
)
def test_members_of_a_set_come_in_pythons_order(classes, routed):
    def f(x):
        return torch.stack([x[:, c].tanh() for c in classes()])

    run, x = fxfuse.compile(f), leaf(200, 200)
    for _ in range(3):
        assert_same(observe(run, [x]), observe(f, [x]))
    assert not routed


def test_sets_of_torchs_own_do_not_keep_code_from_dynamo(routed):
    layer = nn.Linear(200, 200).double()

    def f(x):
        return layer(x.to(next(layer.parameters()).device))

    run, x = fxfuse.compile(f), leaf(200, 200)
    for _ in range(3):
        assert_same(run(x), f(x))
    assert len(routed) == 1


TRAIN, TEACHER = leaf(200, 200), nn.Linear(200, 200).double()


@pytest.mark.parametrize("f", [lambda a: a @ TRAIN.T, lambda a: TRAIN @ a.T])
def test_argument_that_was_a_global_may_be_another_tensor_later(f, routed):
    run = fxfuse.compile(f)
    for x in (TRAIN, TRAIN, TRAIN, leaf(200, 200)):
        got, want = [(y := g(x), torch.autograd.grad(y.sum(), [x, TRAIN])) for g in (run, f)]
        assert_same(got, want)
    assert len(routed) == 1


def test_argument_that_was_a_global_may_be_another_module_later(routed):
    def f(x, model):
        return model(x) - 2 * TEACHER(x)

    run, x = fxfuse.compile(f), leaf(200, 200)
    for model in (TEACHER, TEACHER, TEACHER, nn.Linear(200, 200).double()):
        assert_same(run(x, model), f(x, model))
    assert len(routed) == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda wrap: (lambda run: lambda d: run(**d))(wrap(lambda **d: torch.cat([*d.values()]))),
        lambda wrap: wrap(lambda d: torch.cat([*{**d}.values()])),
        lambda wrap: wrap(lambda d: torch.cat([*d.copy().values()])),
    ],
)
def test_keys_of_a_dict_may_come_in_another_order_later(call, routed):
    run, eager = call(fxfuse.compile), call(lambda f: f)
    for names in ("ab", "ab", "ab", "ba"):
        given = {name: leaf(200, 200) for name in names}
        assert_same(observe(run, [given]), observe(eager, [given]))
    assert len(routed) == 1


def test_code_stays_in_python_if_dynamo_gives_another_result(routed):
    first, second = dict.fromkeys([17, 2, 8]), dict.fromkeys([2, 8, 17])

    def f(x):
        return torch.stack([x[k].tanh() for k in first.keys() & second.keys()])

    run, x = fxfuse.compile(f), leaf(200, 200)
    for _ in range(4):
        assert_same(observe(run, [x]), observe(f, [x]))
    assert len(routed) == 1


CALLS = 0


def test_code_that_changes_an_object_runs_once_in_each_call(routed):
    def in_a_global(x):
        global CALLS
        CALLS += 1
        return x.tanh()

    def in_a_closure(x):
        nonlocal calls
        calls += 1
        return x.tanh()

    def in_a_list(x):
        seen.append(0)
        return x.tanh()

    calls, seen, before = 0, [], CALLS
    for run in map(fxfuse.compile, (in_a_global, in_a_closure, in_a_list)):
        for _ in range(2):
            run(leaf(200, 200))
    assert (CALLS - before, calls, len(seen), len(routed)) == (2, 2, 2, 3)


def test_hook_on_an_argument_is_registered_once_in_each_call(routed):
    def reversing(x):
        x.register_hook(lambda grad: -grad)
        return x.tanh()

    run, x = fxfuse.compile(reversing), leaf(200, 200)
    for _ in range(3):
        assert_same(observe(run, [x]), observe(reversing, [x]))
    assert len(routed) == 1


def handling_its_absence(model, x):
    try:
        return x * model.mask
    except AttributeError:
        return x * 1


def handling_anything(model, x):
    try:
        return x * model.mask
    except:  # noqa: E722 - what is tested
        return x * 1


@pytest.mark.parametrize(
    "f",
    [
        handling_its_absence,
        handling_anything,
        lambda model, x: x * (2 if "mask" in model.__dict__ else 1),
        lambda model, x: x * (2 if "mask" in vars(model) else 1),
    ],
)
def test_attribute_that_was_missing_may_be_set_later(f, routed):
    run, model, x = fxfuse.compile(f), Backbone(), leaf(200, 200)
    for _ in range(3):
        run(model, x)
    model.mask = torch.rand(200)
    assert_same(observe(run, [model, x]), observe(f, [model, x]))


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.defaultdict])
def test_dict_that_was_empty_may_be_filled_later(kind, routed):
    def f(x):
        return x * (2 if scales else 1)

    run, scales, x = fxfuse.compile(f), kind(), leaf(200, 200)
    for _ in range(3):
        run(x)
    assert len(routed) == 1
    scales["a"] = 2
    assert_same(observe(run, [x]), observe(f, [x]))


@pytest.mark.parametrize(
    "make", [lambda: types.ModuleType("config"), lambda: lambda: 0, lambda: functools.partial(abs)]
)
def test_python_module_or_function_may_get_an_attribute_later(make, routed):
    def f(x):
        return x * getattr(config, "scale", 1)

    run, config, x = fxfuse.compile(f), make(), leaf(200, 200)
    for _ in range(3):
        run(x)
    assert len(routed) == 1
    config.scale = 2
    for _ in range(3):
        assert_same(observe(run, [x]), observe(f, [x]))


def test_argument_may_be_another_method_of_tensor_later(routed):
    def f(x, pool):
        return pool(x, 0)

    run, x = fxfuse.compile(f), leaf(200, 200)
    for pool in [torch.Tensor.sum] * 3 + [torch.Tensor.mean] * 3:
        assert_same(observe(run, [x, pool]), observe(f, [x, pool]))
    assert len(routed) == 2
