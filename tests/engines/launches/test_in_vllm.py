"""The shipped declarations and the plugin's overrides, on each release's real kernels under Triton's interpreter."""

import functools
import sys
from unittest import mock

import pytest
import torch

from kernelpick.core.hardware.target import CPU
from kernelpick.engines.launches.shipped import SHIPPED
from kernelpick.tuner.child.check import Case
from tests.support import interpreter, real_vllm, vllm_launches
from tests.support.recorded import candidate_of, record, surveyed, winning

RETILED = "against_stock.tiles"


def extreme_tiles(replays, shape):
    """The legal candidates whose tiles are all least, or all greatest, as near as the limits allow."""
    space = next(tiles.space for tiles in SHIPPED if tiles.kernel == replays.spec.launch["tiles"]["kernel"])
    ordered = [
        candidate_of(replays, RETILED, **{name: sorted(own)[min(at, len(own) - 1)] for name, own in space.items()})
        for at in range(6)
    ]
    legal = [candidate for candidate in ordered if not replays.spec.objection(candidate, shape, CPU)]
    return legal[0], legal[-1]


def problems_with_extreme_tiles(found):
    problems = {}
    for name, replays in found.kernels.items():
        if RETILED in replays.spec.variants:
            op, (shape,) = replays.op, replays.launches
            case = Case(op, shape, "cpu", 0)
            runs = (functools.partial(op.runs[RETILED], own.config) for own in extreme_tiles(replays, shape))
            problems[name] = [case.check(run).problem for run in runs]
    return problems


@mock.patch("kernelpick.engines.launches.replay._STOCK_RUNS", 1)  # The interpreter is the same from run to run.
def in_the_child(folder):
    from triton.runtime.interpreter import InterpretedFunction

    from kernelpick.engines.plugin.census import kernel_census
    from kernelpick.engines.vllm import hooks
    from tests.support.vllm_winners import plugged_in

    interpreter.mend_bf16()
    interpreter.hasten_calls()
    stock = []
    record(folder / "recording", lambda: stock.extend(launch() for launch in vllm_launches.ALL))
    found = surveyed(folder / "recording", "vllm")
    problems = problems_with_extreme_tiles(found)

    attention = found.kernels[SHIPPED[0].kernel]
    snapshot, tiles = winning((attention, candidate_of(attention, RETILED, BLOCK_M=64, TILE_SIZE=64))), {}
    for apply in ("linear", "all"):
        with (
            plugged_in(snapshot, apply) as lines,
            real_vllm.rank_of(real_vllm.save_config(folder, "gpt-oss")) as config,
        ):
            real_vllm.load(config)
            with mock.patch.object(
                InterpretedFunction, "run", autospec=True, side_effect=InterpretedFunction.run
            ) as run:
                torch.testing.assert_close(vllm_launches.unified_attention(), stock[0], atol=2e-3, rtol=2e-3)
            (kernel, *placed), named = run.call_args
            named |= dict(zip(kernel.arg_names, placed, strict=False))
            tiles[apply] = [named["BLOCK_M"], named["BLOCK_Q"]], named["grid"][0]
            census = hooks.takeover().overrides and kernel_census(hooks.takeover().overrides)
    registry = list(getattr(sys.modules.get("vllm.triton_utils.dispatcher"), "_registry", ()))
    return problems, found.notes, tiles, census, lines, registry


@pytest.mark.parametrize(
    "release", [pytest.param(real_vllm.RELEASES[0], marks=pytest.mark.thorough), real_vllm.RELEASES[1]]
)
def test_each_declaration_is_current_and_right_and_the_plugin_applies_its_winners(release, tmp_path):
    environment = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    problems, notes, tiles, census, lines, registry = real_vllm.call(release, in_the_child, tmp_path, env=environment)
    assert (problems, notes) == ({own.kernel: [None, None] for own in SHIPPED if own.kernel.startswith("vllm.")}, {})
    assert tiles == {"linear": ([16, 5], 6), "all": ([64, 21], 3)}
    assert census["taken"] == [{"kind": "kernels", "what": "kernel_unified_attention", "layers": 1, "sizes": "23"}]
    assert f"INFO kernelpick: overriding {SHIPPED[0].kernel}" in lines
    assert registry == ([] if release.startswith("0.26") else [SHIPPED[0].kernel])
