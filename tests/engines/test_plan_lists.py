import random

import pytest

from kernelpick.core import InputError
from kernelpick.core.hardware.target import CPU
from kernelpick.core.snapshot.document import shipped
from kernelpick.engines.files import plan_files
from kernelpick.engines.planner.options import Options
from kernelpick.tuner.campaign.definition import Campaign
from kernelpick.tuner.campaign.plan import plan_families
from tests.support.harness import shared

GEMMS = """\
M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle
1,1280,8192,False,torch.bfloat16,torch.bfloat16,False,False
16,1280,8192,False,torch.bfloat16,torch.bfloat16,False,False
16,1280,8192,False,torch.bfloat16,torch.bfloat16,False,False
4,640,2880,True,torch.float16,torch.float16,False,False
8,256,7168,False,torch.bfloat16,torch.float32,False,False
8,256,7168,False,torch.bfloat16,torch.bfloat16,False,True
99999,256,7168,False,torch.bfloat16,torch.bfloat16,False,False
8,wide,7168,False,torch.bfloat16,torch.bfloat16,False,False
"""
MOE = """\
token,model_dim,inter_dim,expert,topk,act_type,dtype,q_dtype_a,q_dtype_w,q_type,use_g1u1,doweight_stage1
4,512,256,8,2,ActivationType.Swiglu,torch.bfloat16,torch.bfloat16,torch.float4_e2m1fn_x2,QuantType.per_1x32,1,0
5,512,256,8,2,ActivationType.Gelu,torch.bfloat16,torch.bfloat16,torch.float4_e2m1fn_x2,QuantType.per_1x32,1,0
6,512,256,8,2,ActivationType.Silu,torch.bfloat16,torch.float8_e4m3fn,torch.float8_e4m3fn,QuantType.per_1x128,1,0
"""
TUNABLEOP = """\
Validator,PT_VERSION,2.11.0
GemmTunableOp_BFloat16_TN,tn_4096_8_1024_ld_1024_1024_4096,Default,0.01
GemmAndBiasTunableOp_Half_TN,tn_512_3_64
GemmTunableOp_Half_NN,nn_512_3_64,Gemm_Rocblas_-7,inf
GemmTunableOp_float_TN,tn_512_3_64,Default,0.01
ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_BFloat16_TN,tn_64_16_64_ld_64_64_64_rw_0_bias_None
GemmTunableOp_Half_TN,tn_512_3
"""
OPS = shipped().ops


@pytest.fixture
def plan(tmp_path):
    def of(text, name="shapes.csv", encoding="utf-8", **options):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return plan_files([tmp_path / name], Options(**options))

    return of


def workloads(plan):
    return [(workload["op"], workload["shape"], workload["tokens"]) for workload in plan.to_dict()["workloads"]]


def counts(plan):
    [tally] = plan.to_dict()["lists"]
    return [tally[outcome] for outcome in ("rows", "planned", "duplicate", "skipped", "rejected")]


def accepted(plan, folder):
    (folder / "planned.yaml").write_text(plan.to_yaml(), encoding="utf-8")
    return plan_families(Campaign.from_file(folder / "planned.yaml"), OPS, CPU)


def test_aiters_gemms(plan):
    planned = plan(GEMMS)
    assert workloads(planned) == [
        ("gemm", {"n": 1280, "k": 8192}, [1, 16]),
        ("gemm", {"n": 640, "k": 2880, "dtype": "fp16", "bias": True}, [4]),
        ("router_projection", {"hidden": 7168, "experts": 256, "round_to_bf16": False}, [8]),
    ]
    assert counts(planned) == [8, 4, 1, 2, 1]
    assert "rejected line 9: n must be a whole number from 1, in plain digits; got 'wide'" in planned.remarks


def test_aiters_experts_are_planned_whole_or_not_at_all(plan):
    sizes = {"model_dim": 512, "inter_dim": 256, "experts": 8, "top_k": 2}
    ours = [
        ("moe_sort", {"experts": 8, "top_k": 2}, [4]),
        ("moe_stage1", sizes | {"activation": "gpt_oss"}, [4]),
        ("moe_stage2", sizes, [4]),
    ]
    assert (workloads(plan(MOE)), counts(plan(MOE))) == (ours, [3, 1, 0, 2, 0])
    assert workloads(plan(MOE, engine="vllm")) == [("vllm.triton_moe", sizes | {"dtype": "fp8_block"}, [6])]


def test_aiters_delta_nets(plan):
    text = "dtype,state_dtype,b,sq,num_k_heads,num_v_heads,head_k_dim,head_v_dim\nbfloat16,bfloat16,3,1,2,8,64,128"
    shape = {"key_heads": 2, "value_heads": 8, "key_dim": 64, "state_dtype": "bf16"}
    assert workloads(plan(text)) == [("gdn_decode", shape, [3])]


def test_tunableops_first_size_is_the_width(plan):
    planned = plan(TUNABLEOP)
    assert workloads(planned) == [
        ("gemm", {"n": 4096, "k": 1024}, [8]),
        ("gemm", {"n": 512, "k": 64, "dtype": "fp16", "bias": True}, [3]),
    ]
    assert counts(planned) == [6, 2, 0, 3, 1]


@pytest.mark.parametrize("text", [GEMMS, MOE, TUNABLEOP], ids=["gemm", "moe", "tunableop"])
def test_a_list_as_people_save_it(plan, text):
    draw, clean = random.Random(0), plan(text)
    for _ in range(25):
        separator, quote, case = draw.choice([",", ", ", ";", "\t"]), draw.choice(["", '"']), draw.choice("=+-")
        lines = [separator.join(f"{quote}{cell}{quote}" for cell in line.split(",")) for line in text.splitlines()]
        lines = draw.choice([[], ["Shapes, from Monday", ""]]) + lines
        lines.insert(draw.randrange(len(lines)), draw.choice(["", separator * 3]))
        saved = {"=": str, "+": str.upper, "-": str.lower}[case](draw.choice(["\n", "\r\n", "\r"]).join(lines))
        planned = plan(saved, encoding=draw.choice(["utf-8", "utf-8-sig", "utf-16"]))
        assert (workloads(planned), counts(planned)) == (workloads(clean), counts(clean))


@pytest.mark.parametrize(
    ("cell", "size"),
    [
        *((cell, 16384) for cell in ("16384.0", '"16,384"', "16.384", "16 384", "1.6384E+04")),
        *((cell, None) for cell in ("16,384", "16.000", "1.64E+04", "1.5", "0", "-1", "")),
    ],
)
def test_a_size_is_read_exactly_or_rejected(plan, cell, size):
    planned = plan(f"M,N,K,dtype\n1,64,64,bf16\n{cell},64,64,bf16\n")
    assert (workloads(planned)[0][2], counts(planned)[-1]) == (([1, size], 0) if size else ([1], 1))


def test_only_the_name_tells_some_of_aiters_tables_apart(plan):
    text = "M,N,K\n16, 576, 7168\n"
    assert workloads(plan(text, "bf16_untuned_gemm.csv")) == [("gemm", {"n": 576, "k": 7168}, [16])]
    with pytest.raises(InputError, match=r"(?s)nothing here can be tuned.*line 2: the GEMM is quantised"):
        plan(text, "a8w8_blockscale_untuned_gemm.csv")
    with pytest.raises(InputError, match="Add a dtype column"):
        plan(text)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (GEMMS, {"tp": 8}, "one GPU's shapes already"),
        ("M,N,dtype\n1,2,bf16", {}, "lacks the column k"),
        ("hello", {}, "is not a model's config"),
        ("M,N,K,dtype\n" + "".join(f"1,{n},64,bf16\n" for n in range(1, 1002)), {}, "more than a campaign holds"),
    ],
    ids=["tp", "column", "other", "large"],
)
def test_a_mistake_is_named(plan, text, options, message):
    with pytest.raises(InputError, match=message):
        plan(text, **options).to_yaml()


def test_a_long_sweep_and_an_odd_name_survive_the_campaign_file(plan, tmp_path):
    text = "M,N,K,dtype\n" + "".join(f"{m},64,64,bf16\n" for m in range(1, 601))
    [family] = accepted(plan(text, 'é: "x" #\nbudget.csv'), tmp_path)
    assert family.sizes == list(range(1, 601))


def test_every_row_of_the_samples_is_accounted_for(tmp_path):
    paths = [*shared("aiter").rglob("*untuned*.csv"), *shared("tunableop").rglob("*.csv")]
    planned = plan_files(paths, Options())
    for path, tally in zip(paths, planned.to_dict()["lists"], strict=True):
        lines = [line for line in path.read_text().splitlines() if line.strip() and not line.startswith("Validator")]
        assert (tally["rows"], tally["rejected"]) == (len(lines) - (tally["format"] != "TunableOp"), 0)
    assert len(accepted(planned, tmp_path)) == len(planned.draft.families) > 50
