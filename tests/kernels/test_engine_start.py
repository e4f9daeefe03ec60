"""An engine's start: the warm-up, the line in the log, and winners that will not launch."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kernelpick import kernels
from kernelpick.core import InputError
from kernelpick.kernels.ops import gemm
from kernelpick.resolver import Resolver
from tests.kernels.test_torch_compile import block
from tests.support.following import gemm_snapshot, totals
from tests.support.kernel_checks import compilations
from tests.support.mock_server import mock_server

X, WEIGHT = torch.ones(20, 528).bfloat16(), torch.ones(272, 528).bfloat16()


@pytest.mark.parametrize("target", [pytest.param("h100", marks=pytest.mark.thorough), "gfx950"])
def test_after_the_warm_up_no_size_needs_another_specialisation(target):
    command = [sys.executable, "-m", "tests.support.specialisations", target]
    found = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert found["late"] == []
    assert found["warmed"] > found["first"] + 10


@pytest.mark.gpu
def test_after_the_warm_up_a_sweep_compiles_nothing():
    run, state = block("cuda")
    for tokens in (1, 4):
        run(kernels.Inputs("cuda").normal((tokens, 256), torch.bfloat16), state)
    kernels.warm_up(200)
    with compilations() as late:
        for tokens in range(1, 201):
            run(kernels.Inputs("cuda").normal((tokens, 256), torch.bfloat16), state)
    assert late == []


def test_a_warm_up_needs_a_call_to_learn_from():
    with pytest.raises(InputError, match="run the model first"):
        kernels.warm_up()
    with pytest.raises(InputError, match="max_tokens must be"):
        kernels.warm_up(0)


@pytest.fixture
def mock():
    with mock_server(gemm_snapshot("cpu", "torch", {"upcast": True, "chunk": 64})) as running:
        running.resolver = Resolver(running.url, poll_s=None)
        kernels.use_resolver(running.resolver)
        yield running


def failing(monkeypatch, error):
    """Makes the winner raise, and gives the list of its attempts."""
    attempts, real = [], gemm.OP.runs["torch"]

    def run(config, *arguments):
        if config["chunk"] == 64:
            attempts.append(config)
            raise error
        real(config, *arguments)

    monkeypatch.setitem(gemm.OP.runs, "torch", run)
    return attempts


def test_a_winner_that_will_not_launch_gives_way_to_the_default_with_one_warning(mock, monkeypatch, caplog):
    attempts = failing(monkeypatch, RuntimeError("out of resource: shared memory"))
    for tokens in (3, 3, 5):
        assert kernels.gemm(X[:tokens], WEIGHT).eq(528).all()
    assert len(attempts) == 1
    assert ["out of resource: shared memory); using torch(" in message for message in caplog.messages] == [True]
    mock.resolver.flush()
    assert totals(mock) == {3: (0, 2), 5: (0, 1)}


def test_running_out_of_memory_is_not_blamed_on_the_winner(mock, monkeypatch, caplog):
    attempts = failing(monkeypatch, torch.OutOfMemoryError())
    for _ in range(2):
        with pytest.raises(torch.OutOfMemoryError):
            kernels.gemm(X[:3], WEIGHT)
    assert (len(attempts), caplog.messages) == (2, [])


def test_the_start_logs_one_line(mock, caplog):
    caplog.set_level("INFO", "kernelpick")
    for tokens in (3, 20):
        kernels.gemm(X[:tokens], WEIGHT)
    digest = mock.snapshot.digest[:12]
    assert caplog.messages == [f"kernelpick: snapshot {digest} on cpu has winners for 1 family in 1 of 1 op"]
