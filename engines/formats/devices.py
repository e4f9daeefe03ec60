"""Which target a device's name in one of vLLM's or SGLang's file names stands for."""

from __future__ import annotations

from kernelpick.core.target import Target, parse_target, product_named

# GPUs that are no product of ours. Where two share an architecture, their compute units tell them apart.
_OTHERS = {
    "nvidia_a100-sxm4-80gb": "sm_80:108",
    "nvidia_h100_pcie": "sm_90:114",
    "nvidia_h20": "sm_90:78",
    "nvidia_l40s": "sm_89:142",
    "nvidia_b200": "sm_100:148",
    "nvidia_gb200": "sm_100:152",
    "nvidia_b300_sxm6_ac": "sm_103",
    "amd_radeon_r9700": "gfx1201",
    "amd_instinct_mi455x": "gfx1250",
}
# What ROCm reports for any GPU when its table of names is missing or old.
NAMELESS = ("", "amd_radeon_graphics")


def target_named(device_name: str) -> Target | None:
    if product := product_named(device_name):
        return parse_target(product.name)
    other = _OTHERS.get(device_name.lower())
    return parse_target(other) if other else None


def backend_named(device_name: str) -> str | None:
    """None for a vendor that has no targets."""
    vendor = device_name.lower().partition("_")[0]
    return {"": "hip", "amd": "hip", "radeon": "hip", "nvidia": "cuda", "tesla": "cuda"}.get(vendor)
