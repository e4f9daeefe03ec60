"""The names under which vLLM looks for a file of tuned configs."""

from __future__ import annotations

from kernelpick.core.hardware.target import PRODUCTS, Target

# On ROCm vLLM names a chip by its PCI id where its table has it, and otherwise as amdsmi does, which differs by host.
_NAMES = {
    "mi300x": ("AMD_Instinct_MI300X", "AMD_Instinct_MI300X_HF", "AMD_Instinct_MI300X_OAM"),
    "mi325x": ("AMD_Instinct_MI325X", "AMD_Instinct_MI325_OAM"),
    "mi300a": ("AMD_Instinct_MI300A",),
    "mi308x": ("AMD_Instinct_MI308X", "AMD_Instinct_MI308X_OAM", "MI308X"),
    "mi355x": ("AMD_Instinct_MI355X", "AMD_Instinct_MI355_OAM"),
    "mi350x": ("AMD_Instinct_MI350X", "AMD_Instinct_MI350_OAM"),
    "mi350p": ("AMD_Instinct_MI350P",),
    "h100": ("NVIDIA_H100_80GB_HBM3",),
    "h200": ("NVIDIA_H200",),
}


def moe_file_name(
    experts: int, n: int, device_name: str, dtype: str | None, block_shape: tuple[int, int] | None
) -> str:
    """`experts` and `n` are one rank's. `dtype` is None for 16-bit weights, and otherwise as in `fp8_w8a8`."""
    parts = [f"E={experts}", f"N={n}", f"device_name={device_name}"]
    if dtype:
        parts.append(f"dtype={dtype}")
    if block_shape and all(block_shape):
        parts.append(f"block_shape=[{block_shape[0]},{block_shape[1]}]")
    return ",".join(parts) + ".json"


def device_names(target: Target) -> list[str]:
    """Every spelling under which vLLM may look for the target's product, the usual one first.

    A partition has its product's name. A target that names no product has the names of all the listed products
    of its architecture and size, which may be none.
    """
    if target.product:
        return list(_NAMES.get(target.product, ()))
    kin = [p.name for p in PRODUCTS.values() if (p.arch, p.units) == (target.arch, target.facts["units"])]
    return [name for product in kin for name in _NAMES.get(product, ())]
