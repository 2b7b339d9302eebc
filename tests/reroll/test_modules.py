"""The result of fxfuse.optimize takes the place of the traced module."""

import pytest
import torch
from torch import nn

import fxfuse
from tests.helpers import assert_same, observe

X = torch.linspace(-1, 1, 96).view(2, 12, 4)


class Model(nn.Module):
    def __init__(self, rate=0.0):
        super().__init__()
        self.out, self.unused, self.embed = nn.Linear(4, 2), nn.Linear(1, 1), nn.Linear(4, 4)
        self.same = self.embed
        self.drop = nn.Dropout(rate) if rate else nn.Identity()

    def forward(self, x):
        return self.drop(self.out(torch.stack([self.embed(x[:, k]).sin() for k in range(12)], 1)))


def exported(model):
    return torch.export.export(model, (X,)).module()


def optimized(graph):
    made = fxfuse.optimize(graph, [X])
    assert len(made.graph.nodes) < len(graph.graph.nodes)
    return made


@pytest.mark.parametrize("trace", [exported, torch.fx.symbolic_trace])
def test_state_dict_and_parameters_keep_their_order(trace):
    made = optimized(graph := trace(Model()))
    assert list(made.state_dict()) == list(graph.state_dict())
    assert list(map(id, made.parameters())) == list(map(id, graph.parameters()))


def test_weights_load_without_those_that_the_graph_does_not_use():
    source, made = Model(), optimized(exported(Model()))
    state = {k: x for k, x in source.state_dict().items() if not k.startswith("unused")}
    made.load_state_dict(state)
    assert_same(made(X), source(X))
    del state["out.bias"]
    with pytest.raises(RuntimeError, match=r"out\.bias"):
        made.load_state_dict(state)


def test_hooks_are_kept_but_not_shared():
    graph = torch.fx.symbolic_trace(Model())
    graph.register_forward_hook(lambda module, args, out: out * 3)
    made, before = optimized(graph), graph(X)
    assert_same(made(X), before)
    made.register_forward_hook(lambda module, args, out: -out)
    assert_same(graph(X), before)


def test_a_mode_that_was_exported_cannot_change():
    assert not optimized(exported(Model())).eval().training
    with pytest.raises(NotImplementedError, match="training=True"):
        optimized(exported(Model(0.5))).eval()


class ChangesWhatDropoutReturns(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop = nn.Linear(4, 4), nn.Dropout()

    def forward(self, x):
        rows = []
        for t in range(12):
            h = self.embed(x[:, t])
            self.drop(h).add_(1)
            rows.append(h * 3)
        return torch.stack(rows)


def test_a_dropout_layer_returns_its_operand_after_a_later_eval():
    traced = torch.fx.symbolic_trace(ChangesWhatDropoutReturns())
    made = fxfuse.optimize(traced, [X]).eval()
    assert_same(observe(made, [X], made), observe(traced.eval(), [X], traced))


def test_a_result_can_be_exported_again():
    made = optimized(exported(Model()))
    assert_same(torch.export.export(made, (X,)).module()(X), made(X))
