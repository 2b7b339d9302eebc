"""fxfuse.explain, the code that it shows, and python -m fxfuse."""

import copy
import inspect
import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fxfuse
from fxfuse._base.refusals import Reason
from tests.helpers import NEVER, assert_same, leaf


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layer = nn.BatchNorm1d(3), nn.Linear(3, 3)

    def forward(self, x):
        noise = [torch.rrelu(-x[0], training=True) + random.random() for _ in range(4)]
        y = torch.stack([self.layer(row) for row in self.norm(x)])
        y.sum().backward()
        return y + sum(noise)


def test_explain_says_what_each_loop_became_or_why_it_was_left():
    report = fxfuse.explain(Mixed(), torch.randn(50, 3))
    light, heavy = sorted(json.loads(report.to_json())["loops"], key=lambda row: row["line"])
    assert (heavy["iterations"], heavy["became"]) == (50, "matmul, add")
    assert heavy["ops_before"] > heavy["ops_after"] and light["reason"] == "random"
    for text in (str(report), report._repr_html_()):
        assert f"test_reports.py:{light['line']}" in text and "[random]" in text and "Hint" in text


def test_explain_leaves_all_state_as_it_was():
    model, x = Mixed(), torch.randn(50, 3)
    model.layer.bias.grad = torch.ones(3)

    def state():
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
        return (
            [t if t is None else t.clone() for t in tensors],
            torch.get_rng_state(),
            hash(random.getstate()[1]),
        )

    before = state()
    assert fxfuse.explain(model, x).rows and fxfuse.explain(lambda: model(x)).rows
    assert_same(state(), before)


class Trainer:
    def __init__(self):
        self.model = nn.Linear(3, 1)
        self.optimizer = torch.optim.Adam(self.model.parameters())

    def step(self, x):
        self.optimizer.zero_grad()
        sum(self.model(row).sum() for row in x).backward()
        self.optimizer.step()


def test_explain_undoes_a_step_of_a_trainer_and_its_optimizer():
    trainer, x = Trainer(), torch.randn(5, 3)
    twin = copy.deepcopy(trainer)
    for _ in range(2):
        fxfuse.explain(trainer.step, x)
        trainer.step(x)
        twin.step(x)
        assert_same(trainer.model.weight, twin.model.weight)
        assert_same(*(list(t.optimizer.state.values()) for t in (trainer, twin)))


NORM = nn.BatchNorm1d(3)


def normalised(x):
    return torch.stack([NORM(rows) for rows in x])


class Indirect(nn.Module):
    def forward(self, x):
        return self.features(x)

    def features(self, x):
        return sum(NORM(rows).sum() for rows in x).backward()


@pytest.mark.parametrize("model", [normalised, Indirect()])
def test_explain_restores_a_global_that_only_nested_code_or_another_method_names(model):
    assert fxfuse.explain(model, torch.randn(40, 8, 3)).rows
    assert NORM.num_batches_tracked == 0 and NORM.weight.grad is None


def test_explain_restores_a_schedule_and_the_user_s_own_generators():
    def trainer():
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.1)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        ours, python = torch.Generator().manual_seed(0), random.Random(0)
        new, old = np.random.default_rng(0), np.random.RandomState(0)

        def step():
            optimizer.step()
            schedule.step()
            drawn = torch.rand((), generator=ours).item(), python.random(), new.random(), old.rand()
            return optimizer.param_groups[0]["lr"], drawn

        return step

    step, twin = trainer(), trainer()
    for _ in range(4):
        fxfuse.explain(step)
        assert step() == twin()


def test_docs_explain_every_reason():
    text = (Path(__file__).parents[2] / "docs" / "reports.md").read_text()
    assert [r.name for r in Reason if f"`{r.name.lower()}`" not in text] == []


def projection(points, weights):
    out = []
    for i in range(len(points)):
        out.append((weights[i] @ points[i]).relu())
    return torch.stack(out)


def pairs(points, weights):
    energy = 0.0
    for i in range(len(points)):
        for j in range(i):
            energy += torch.dist(points[i], points[j]) / weights[i].det() ** 2
    return energy


def prefixes(points, weights):
    return torch.stack([points[: i + 1].softmax(0)[-1] for i in range(len(points))])


def recurrence(points, weights):
    state = points[0] * 1
    for point, weight in zip(points, weights, strict=True):
        state = torch.tanh(weight @ state + point)
    return state


def in_place(points, weights):
    for i in range(1, len(points)):
        points[i] = points[i] * weights[i - 1, 0]
    return points


@pytest.mark.parametrize("loop", [projection, pairs, prefixes, recurrence, in_place])
def test_code_runs_and_matches_the_loop(loop):
    given = {"points": leaf(20, 3).detach(), "weights": leaf(20, 3, 3).detach()}
    run = fxfuse.compile(loop, options=NEVER)
    code, namespace = fxfuse.explain(run, *given.values()).code, {}
    exec(code, namespace)
    (function,) = [value for name, value in namespace.items() if name.startswith("loop_at")]
    want = loop(*(x.clone() for x in given.values()))
    given["state"] = given["points"][0]
    got = function(*(given[name] for name in inspect.signature(function).parameters))
    assert_same(given["points"] if got is None else got, want)


@pytest.mark.parametrize(
    ("line", "switch", "expected"),
    [
        ("f = torch.compile(f, backend='fxfuse')", "", "train.py:3"),
        ("f = torch.compile(f, backend='fxfuse')", "1", "FXFUSE_DISABLE is set"),
        ("", "", "Add this line"),
    ],
)
def test_command_line_reports_at_exit(line, switch, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("FXFUSE_DISABLE", switch)
    (tmp_path / "train.py").write_text(
        "import sys, torch\n"
        "def f(x):\n"
        "    return sum(x[i] * 2 for i in range(500))\n"
        f"{line}\n"
        "print(int(f(torch.ones(500))), sys.argv[1:])\n"
        "sys.exit(3)\n"
    )
    command = [sys.executable, "-m", "fxfuse", "train.py", "--help"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, "1000 ['--help']\n")
    assert expected in done.stderr
