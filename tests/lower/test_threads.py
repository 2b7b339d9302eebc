"""Compiled CPU code and `torch.set_num_threads`."""

import os
import subprocess
import sys

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import fxfuse
from tests.helpers import ALWAYS, assert_same, fused, fusing, leaf, observe

pytestmark = [pytest.mark.cpu, pytest.mark.inductor]


@pytest.fixture
def two_cores(monkeypatch):
    """Two threads on two cores. Inductor has a special case for a thread on each core."""
    before = torch.get_num_threads()
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def rows(x):
    return torch.stack([(row * 2).sin() for row in x])


def recurrence(x):
    h = x[0] * 1
    for row in x:
        h = (h * row).tanh() + row
    return h


@pytest.mark.parametrize("function", [rows, recurrence])
@pytest.mark.parametrize(("width", "is_parallel"), [(3, False), (5000, True)])
def test_only_large_kernels_start_threads(two_cores, function, width, is_parallel):
    _, sources = run_and_get_code(fused, function, leaf(40, width), options=ALWAYS)
    assert sources
    assert any("omp parallel" in source for source in sources) == is_parallel


@pytest.mark.parametrize("function", [rows, recurrence])
def test_each_number_of_threads_has_its_own_code(two_cores, compiled, function):
    run, x, is_new = fxfuse.compile(function, options=ALWAYS), leaf(40, 2000), []
    for threads in (2, 1, 2):
        torch.set_num_threads(threads)
        compiled.clear()
        with fusing():
            got = observe(run, [x])
        assert_same(got, observe(function, [x]))
        is_new.append(bool(compiled))
    assert is_new[1:] == [True, False]


MORE_THREADS = """
import os, torch, fxfuse

def f(x):
    return sum((x[i] * 2).sin().sum() for i in range(len(x)))

torch.set_num_threads(os.cpu_count())
fast, x = fxfuse.compile(f, options={"inductor": "always"}), torch.rand(500, 2000).double()
for count in (1, 8):
    torch.set_num_threads(count * os.cpu_count())
    torch.testing.assert_close(fast(x), f(x))
"""


def test_more_threads_than_the_code_was_compiled_for(tmp_path):
    (script := tmp_path / "threads.py").write_text(MORE_THREADS)
    environment = os.environ | {"OMP_WAIT_POLICY": "passive"}
    subprocess.run([sys.executable, script], check=True, env=environment, timeout=300)
