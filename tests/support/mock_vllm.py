"""A small package with the names of vLLM's that kernelpick calls, and snapshots to export."""

from kernelpick.core.hardware.target import parse_target
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.snapshot.winners import Promotion, Subject, Winner
from kernelpick.core.spec.op import Default, OpSpec, Param, VariantSpec
from kernelpick.core.values import Candidate, Values
from kernelpick.engines.vllm.triton_moe.fields import FIELDS, NAME

FAMILY = {"model_dim": 2048, "inter_dim": 512, "experts": 128, "top_k": 8}
FILE = "E=128,N=512,device_name=NVIDIA_H100_80GB_HBM3.json"
SPEC = OpSpec(
    NAME,
    "",
    FIELDS,
    {
        "tuned": VariantSpec("tuned", "a", {"BLOCK_SIZE_M": Param([16, 32, 64, 128])}, compiles=True),
        "shipped": VariantSpec("shipped", "b", {}, compiles=True),
        "heuristic": VariantSpec("heuristic", "c", {}, compiles=True),
    },
    [Default("shipped", {}), Default("heuristic", {})],
)
_MOE = """
import json
import pathlib

import vllm.envs as envs
from vllm import _compiled_extension
from vllm.platforms import current_platform
from vllm.triton_utils import tl, triton

from ..sizes import LARGE


@triton.jit
def fused_moe_kernel(out, EM, num_valid_tokens, naive_block_assignment: tl.constexpr):
    tl.store(out, EM + 0)


def invoke_fused_moe_triton_kernel(*arguments, **options):
    fused_moe_kernel[(1,)](*arguments[:4])


def get_moe_configs(experts, n, dtype, *block):
    name = f"E={experts},N={n},device_name={current_platform.get_device_name()}.json"
    folders = [envs.VLLM_TUNED_CONFIG_FOLDER, pathlib.Path(__file__).parent]
    for file in (pathlib.Path(folder, name) for folder in folders if folder):
        if file.exists():
            return {int(key): config for key, config in json.loads(file.read_text()).items()}


def get_default_config(tokens, *rest):
    return {"heuristic": tokens > LARGE}


def try_get_optimal_moe_config(up, down, top_k, dtype, tokens, block_shape):
    table = get_moe_configs(down[0], down[2], dtype)
    return table[min(table, key=lambda key: abs(key - tokens))] if table else get_default_config(tokens)
"""


def write_vllm(folder, edit=lambda text: text):
    """Its own file is unsorted, so that 20 and 70 tokens are ties which go different ways."""
    moe = folder / "vllm" / "model_executor" / "layers" / "fused_moe"
    moe.mkdir(parents=True)
    (folder / "vllm" / "__init__.py").write_text("raise SystemExit('vLLM was imported')")
    (moe.parent / "sizes.py").write_text("LARGE = 777")
    (moe / "fused_moe.py").write_text(edit(_MOE))
    (moe / FILE).write_text('{"30": {"shipped": 30}, "10": {"shipped": 10}, "110": {"shipped": 110}}')
    return folder / "vllm"


def promotion(ranges, target="h100", spec=SPEC, triton="3.6.0", **family):
    """`ranges` holds a low, a high, and a row tile or the name of a variant."""
    place, winners = parse_target(target), []
    for low, high, won in ranges:
        tuned = isinstance(won, int)
        candidate = spec.variants["tuned"].complete({"BLOCK_SIZE_M": won}, place) if tuned else Candidate(won, Values())
        winners.append(Winner(low, high, candidate, spec.variants[candidate.variant].source, {low: 1.0}))
    return Promotion(Subject(NAME, spec.family(FAMILY | family), place, Values(triton=triton)), winners)


def snapshot_of(*promotions, spec=SPEC):
    return Snapshot([spec], promotions)
