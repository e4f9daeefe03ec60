"""Small files in the engines' formats, and ways to ask what they import as."""

import json

from kernelpick.core.hardware.target import parse_target
from kernelpick.core.lookup.choose import lookup
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.snapshot.imported.compose import compose
from kernelpick.engines.survey import survey

GEMM, GEMM_FILE = "aiter.a8w8_blockscale_gemm", "a8w8_blockscale_tuned_gemm.csv"
GEMM_HEADER = "gfx,cu_num,M,N,K,libtype,kernelId,splitK,us,kernelName,tflops,bw,errRatio"
MOE_HEADER = (
    "cu_num,token,model_dim,inter_dim,expert,topk,act_type,dtype,q_dtype_a,q_dtype_w,q_type,use_g1u1,doweight_stage1,"
    "block_m,ksplit,us1,kernelName1,err1,us2,kernelName2,err2,us,run_1stage,tflops,bw,_tag"
)
MOE_FAMILY = {"model_dim": 64, "inter_dim": 32, "expert": 8, "topk": 2, "q_type": "QuantType.No"}
MOE_FAMILY |= dict.fromkeys(("q_dtype_a", "q_dtype_w"), "torch.bfloat16")
H100 = "NVIDIA_H100_80GB_HBM3"
VLLM_FILE = f"E=8,N=64,device_name={H100}.json"


def gemm_row(m, kernel=1, us=2.5, device="gfx950,256", n=512):
    return f"{device},{m},{n},64,ck,{kernel},0,{us},tile_{kernel},1.5,20.25,0.0"


def moe_row(tokens, activation="Silu", kernel="a", us=3.0, tag=""):
    kinds = f"ActivationType.{activation},torch.bfloat16,torch.bfloat16,torch.bfloat16,QuantType.No,1,0"
    return f"304,{tokens},64,32,8,2,{kinds},32,0,1.0,{kernel},0.0%,2.0,second,1.5%,{us},0,1.0,2.0,{tag}"


def write(path, content, *more):
    """Lines of text, or one JSON document."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([content, *more, ""]) if isinstance(content, str) else json.dumps(content))
    return path


def tiles(*keys):
    """Each key with a config of its own."""
    return {str(key): {"BLOCK_SIZE_M": 16 + place, "num_warps": 4} for place, key in enumerate(keys)}


def snapshot_of(*paths, target=None):
    return Snapshot(*compose(survey(paths, target and parse_target(target)).rows))


def ask(snapshot, op, target, tokens, toolchain=None, **family):
    return lookup(snapshot, snapshot.ops[op], parse_target(target), {"tokens": tokens, **family}, toolchain or {})
