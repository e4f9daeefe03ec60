"""Which target a device's name in one of vLLM's or SGLang's file names stands for."""

from __future__ import annotations

from kernelpick.core.hardware.target import PRODUCTS, Target, parse_target, product_named
from kernelpick.engines.formats.vllm_names import device_names

# GPUs that are no product of ours. Where two share an architecture, their compute units tell them apart.
_OTHERS = {
    "NVIDIA_A100-SXM4-80GB": "sm_80:108",
    "NVIDIA_H100_PCIe": "sm_90:114",
    "NVIDIA_H20": "sm_90:78",
    "NVIDIA_L40S": "sm_89:142",
    "NVIDIA_B200": "sm_100:148",
    "NVIDIA_GB200": "sm_100:152",
    "NVIDIA_B300_SXM6_AC": "sm_103",
    "AMD_Radeon_R9700": "gfx1201",
    "AMD_Instinct_MI455X": "gfx1250",
}
# What ROCm reports for any GPU when its table of names is missing or old.
NAMELESS = ("", "AMD_Radeon_Graphics")
_SPELLINGS = {
    name.lower(): name
    for name in (*_OTHERS, *NAMELESS, *(name for each in PRODUCTS for name in device_names(parse_target(each))))
}


def respelt(device_name: str) -> str:
    """In the letter case in which the engines look for it, where that is known."""
    return _SPELLINGS.get(device_name.lower(), device_name)


def target_named(device_name: str) -> Target | None:
    if product := product_named(device_name):
        return parse_target(product.name)
    other = _OTHERS.get(respelt(device_name))
    return parse_target(other) if other else None


def backend_named(device_name: str) -> str | None:
    """None for a vendor that has no targets."""
    vendor = device_name.lower().partition("_")[0]
    return {"": "hip", "amd": "hip", "radeon": "hip", "nvidia": "cuda", "tesla": "cuda"}.get(vendor)
