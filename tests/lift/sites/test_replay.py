"""A loop that calls modules and helpers is captured once, and again when anything changes."""

import dataclasses
import gc
import io
import itertools
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import fxfuse
from tests.helpers import NEVER, assert_same, captures_on_new_data, fused, fusing, leaf, observe

GAIN = 2.0


def bend(x, power=2):
    return (x * GAIN).abs() ** power


class Settings:
    shift = 1.0

    @property
    def twice(self):
        return 2 * self.shift


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.settings = nn.Sequential(nn.Linear(3, 3), nn.LeakyReLU()), Settings()
        self.log = io.StringIO()

    def scaled(self, x):
        return bend(x) + self.settings.twice

    def forward(self, x):
        return self.scaled(self.layers(x)) if self.training else x + 1


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.own = Head(), nn.ModuleList(nn.Linear(3, 3) for _ in range(40))

    def forward(self, x):
        return torch.stack(
            [self.head(x[i]) + self.own[i](x[i]) * self.own[i].bias for i in range(40)]
        )


CHANGES = {
    "global": lambda net, patch: patch.setitem(globals(), "GAIN", 3.0),
    "helper": lambda net, patch: patch.setitem(globals(), "bend", torch.sin),
    "default": lambda net, patch: patch.setattr(bend, "__defaults__", (3,)),
    "method": lambda net, patch: patch.setattr(Head, "scaled", lambda self, x: -x),
    "class attribute": lambda net, patch: patch.setattr(Settings, "shift", 5.0),
    "shadowed": lambda net, patch: setattr(net.head.settings, "shift", 7.0),
    "mode": lambda net, patch: net.eval(),
    "setting of a layer": lambda net, patch: setattr(net.head.layers[1], "negative_slope", 0.5),
    "method of a layer": lambda net, patch: patch.setattr(nn.LeakyReLU, "forward", lambda _, x: -x),
    "layer": lambda net, patch: net.head.layers.append(nn.Tanh()),
    "parameter": lambda net, patch: setattr(net.own[7], "bias", nn.Parameter(leaf(3))),
    "tied": lambda net, patch: setattr(net.own[7], "weight", net.own[8].weight),
    "frozen": lambda net, patch: net.own[3].requires_grad_(False),
    "own forward": lambda net, patch: setattr(net.head, "forward", torch.exp),
    "hook": lambda net, patch: net.head.layers[0].register_forward_hook(lambda *io: io[2] * 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_replay_notices_a_change(change, captures, monkeypatch):
    net, x = Net().double(), leaf(40, 3)
    run = fxfuse.compile(net, options=NEVER)
    with fusing():
        for _ in range(3):
            assert_same(observe(run, (x,), net), observe(net, (x,), net))
    assert len(captures) == 1
    CHANGES[change](net, monkeypatch)
    assert_same(observe(run, (x,), net), observe(net, (x,), net))


def test_replay_serves_another_model_and_keeps_none_alive(captures):
    for _ in range(2):
        fused(net := Net().double(), leaf(40, 3))
    watcher = weakref.ref(net.head.layers[0].weight)
    del net
    gc.collect()
    assert len(captures) == 1 and watcher() is None


def test_progress_bar_reaches_its_end():
    tqdm, shown = pytest.importorskip("tqdm").tqdm, io.StringIO()

    def loop(x):
        return torch.stack([x[i].exp() for i in tqdm(range(40), file=shown)])

    fused(loop, leaf(40, 3), calls=1)
    assert shown.getvalue().count("40/40") >= 2


def test_all_permutations():
    def loop(x):
        return torch.stack([x[a] - x[b] * x[c] for a, b, c, _ in itertools.permutations(range(4))])

    fused(loop, leaf(4, 3))


def checked_lookup(table, points, scale):
    total = 0
    for i in range(40):
        if (points[i] * scale).max() >= 1:
            total = total - 1
        total = total + table[(points[i, 0] * scale * len(table)).long() % 8].sum()
    return total


def test_a_test_on_computed_values_is_repeated_and_not_captured_again(captures):
    compiled = fxfuse.compile(checked_lookup, options=NEVER)
    for scale, count in [(0.9, 1), (0.8, 1), (0.5, 1), (1.5, 3)]:
        args = leaf(8, 3), torch.rand(40, 2), torch.tensor(scale)
        with fusing():
            assert_same(observe(compiled, args), observe(checked_lookup, args))
        assert len(captures) == count


def over_lists(xs, ws):
    return sum([(x * w).sum() for x, w in zip(xs, ws, strict=True)])


def test_lists_of_like_tensors_are_replayed_until_they_differ(captures):
    compiled = fxfuse.compile(over_lists, options=NEVER)

    def fresh(size=3):
        return [leaf(size) for _ in range(30)]

    repeated = fresh()[:15] * 2
    for args, count in [
        ((fresh(), fresh()), 1),
        ((fresh(), fresh()), 1),
        ((repeated, fresh()), 2),
        ((fresh(), fresh(1)), 3),
    ]:
        with fusing():
            assert_same(observe(compiled, args), observe(over_lists, args))
        assert len(captures) == count


def test_replay_stores_into_the_objects_of_its_own_call(captures):
    def f(x, box, table):
        parts = list(x.unbind())
        for i in range(len(parts)):
            parts[i] = parts[i].sin()
            box.shift = table["last"] = i
        return parts

    compiled = fxfuse.compile(f, options=NEVER)
    for call in range(3):
        x, box, table, before = torch.randn(20, 3), Settings(), {"last": 0}, len(captures)
        with fusing():
            assert_same(compiled(x, box, table), f(x, Settings(), {}))
        assert box.shift == table["last"] == 19
        assert call == 0 or len(captures) == before


@dataclasses.dataclass
class Weighted:
    row: torch.Tensor
    gain: float = dataclasses.field(default_factory=lambda: GAIN)


def test_replay_follows_small_containers_and_dataclasses(captures, monkeypatch):
    def f(x, stages, named):
        out = []
        for i in range(len(x)):
            made = Weighted(x[i])
            out.append(stages[1](stages[0][i % 2] * made.row) * made.gain + named["shift"])
        return torch.stack(out)

    stages, named = [(leaf(3), leaf(3)), nn.LeakyReLU()], {"shift": leaf(3)}
    compiled, x = fxfuse.compile(f, options=NEVER), leaf(20, 3)
    changes = [
        lambda: None,
        lambda: setattr(stages[1], "negative_slope", 0.5),
        lambda: stages.__setitem__(1, torch.sin),
        lambda: named.update(shift=leaf(1)),
        lambda: monkeypatch.setitem(globals(), "GAIN", 3.0),
    ]
    for count, change in enumerate(changes, 1):
        change()
        for _ in range(2):
            named["shift"] = named["shift"] + 1
            with fusing():
                assert_same(compiled(x, stages, named), f(x, stages, named))
        assert len(captures) == count


def one_draw(x, grid):
    return torch.stack([nn.functional.dropout(x[i], 0.3) for i in range(40)])


def two_draws(x, grid):
    return sum(nn.functional.dropout(x[i], 0.3) * torch.randn(3) for i in range(40))


@pytest.mark.parametrize("loop", [one_draw, two_draws])
def test_a_replay_draws_the_numbers_that_eager_would(loop, captures):
    compiled, args = fxfuse.compile(loop, options=NEVER), (leaf(40, 3), None)
    for seed in range(3):
        torch.manual_seed(seed)
        with fusing():
            got = observe(compiled, args), torch.rand(2)
        torch.manual_seed(seed)
        assert_same(got, (observe(loop, args), torch.rand(2)))
    assert len(captures) == 1


def on_a_grid(x, grid):
    return sum(x[i] * np.cos(np.sum(grid[i])) for i in range(40))


def test_an_array_is_replayed_while_it_holds_the_same(captures):
    grid = np.arange(80.0).reshape(40, 2)
    calls = [(leaf(40, 3), x) for x in (grid, grid.copy(), grid + 1, grid.astype(np.float32))]
    assert captures_on_new_data(captures, on_a_grid, *calls) == [1, 0, 1, 1]


def test_a_loop_that_asks_for_an_arrays_shape_is_replayed_while_that_is_the_same(captures):
    def f(x, grid):
        return torch.stack([x[i] * grid.shape[1] for i in range(len(x))])

    calls = [(leaf(40, 3), np.zeros(shape)) for shape in [(2, 3), (2, 3), (3, 2)]]
    assert captures_on_new_data(captures, f, *calls) == [1, 0, 1]


def imported():
    from tests.lift.sites.test_replay import GAIN

    return GAIN


class Scaling(type):
    @property
    def gain(cls):
        return GAIN


class Scaled(metaclass=Scaling):
    pass


class Box:
    def __init__(self):
        self.held = torch.zeros(3)

    @property
    def value(self):
        return self.held

    @value.setter
    def value(self, x):
        self.held = x * GAIN

    def through(self, x):
        self.value = x
        return self.value


class Leaky(nn.LeakyReLU):
    inplace = False

    def __init__(self):
        nn.Module.__init__(self)

    @property
    def negative_slope(self):
        return GAIN


BOX, LEAKY = Box(), Leaky()
HIDDEN_READS = {
    "import": lambda x: x * imported(),
    "setter": lambda x: BOX.through(x),
    "property that only torch reads": lambda x: LEAKY(x),
    "property of a metaclass": lambda x: x * Scaled.gain,
}


@pytest.mark.parametrize("body", HIDDEN_READS.values(), ids=HIDDEN_READS)
def test_replay_notices_a_change_that_no_variable_leads_to(body, monkeypatch):
    def loop(x):
        return torch.stack([body(row) for row in x])

    run, x = fxfuse.compile(loop, options=NEVER), torch.randn(40, 3)
    for gain in (2.0, 2.0, 2.0, 3.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        with fusing():
            assert_same(run(x), loop(x))


def test_replay_tells_inference_mode_from_no_grad():
    def loop(x):
        return torch.stack([row * (1 + torch.is_inference_mode_enabled()) for row in x])

    run, x = fxfuse.compile(loop, options=NEVER), torch.randn(40, 3)
    for mode in (torch.no_grad, torch.no_grad, torch.inference_mode):
        with fusing(), mode():
            assert_same(run(x), loop(x))


@dataclasses.dataclass
class Example:
    tokens: list


def test_replay_notices_new_numbers_where_each_lane_has_its_own_list(captures):
    def f(table, batch):
        return torch.stack([sum(table[t] for t in example.tokens) for example in batch])

    first, second = [[0, 1], [3, 2], [1, 1]], [[2, 2], [0, 3], [3, 0]]
    calls = [(leaf(4, 2), list(map(Example, rows))) for rows in (first, first, second)]
    assert captures_on_new_data(captures, f, *calls) == [1, 0, 1]


def test_replay_notices_which_row_of_a_table_a_variable_holds(captures):
    def f(x, table, k):
        row = table[k]
        return torch.stack([x[j] * row[j] / table[0][j] for j in range(len(x))])

    rows = [[1.0, 2.0, 3.0], [5.0, 7.0, 4.0]]
    for table in (rows, dict(enumerate(rows))):
        calls = [(leaf(3, 2), table, k) for k in (0, 0, 1)]
        assert captures_on_new_data(captures, f, *calls) == [1, 0, 1]


@pytest.mark.parametrize(
    "make", [lambda: float("nan"), lambda: "-".join("ab"), lambda: int("1000")]
)
def test_an_equal_value_is_not_taken_for_the_same_object(make):
    def scaled(x, value, marker):
        return torch.stack([row * 2 if value is marker else row * 3 for row in x])

    compiled, x, marker = fxfuse.compile(scaled, options=NEVER), leaf(4, 3), make()
    for value in (marker, make(), marker):
        with fusing():
            got = observe(compiled, (x, value, marker))
        assert_same(got, observe(scaled, (x, value, marker)))


def test_a_nan_that_only_a_later_call_has_is_found_in_its_list():
    def kept(x, weights):
        return torch.stack([x[i] * (weights[i] in weights) for i in range(3)])

    compiled, x = fxfuse.compile(kept, options=NEVER), leaf(3, 2)
    for weights in ([0.1, 0.2, 0.3], [0.1, float("nan"), 0.3]):
        assert_same(observe(compiled, (x, weights)), observe(kept, (x, weights)))
