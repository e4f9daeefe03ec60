"""Which target a device is, worked out from its properties. The display name only ever breaks a tie."""

from __future__ import annotations

from dataclasses import dataclass

from kernelpick.core.hardware.target import PRODUCTS, Product, Target, product_named

# SPX, DPX, TPX, QPX, the MI300A's CPX and the others' CPX.
_PARTITIONS = (1, 2, 3, 4, 6, 8)
# Firmware and ECC keep part of the memory; the products that memory tells apart differ by a third or more.
_MEMORY_SLACK = 0.08


@dataclass(frozen=True)
class DeviceProperties:
    """A GPU as torch reports it, with the PCI chip id where the system gives it."""

    name: str
    arch: str
    units: int
    memory_bytes: int
    l2_bytes: int
    clock_mhz: int | None = None
    pci_id: str | None = None


def identify(device: DeviceProperties) -> Target:
    """A partition keeps its product where that can be told, with its own count of units: `mi300x:38`."""
    arch = device.arch.partition(":")[0]
    kin = [product for product in PRODUCTS.values() if product.arch == arch]
    by_chip = [product for product in kin if device.pci_id in product.pci_ids]
    fitting = by_chip or [product for product in kin if _fits(product, device)]
    if len(fitting) > 1:
        by_clock = [product for product in fitting if device.clock_mhz and product.clock_mhz == device.clock_mhz]
        fitting = by_clock or fitting
    if len(fitting) > 1:
        fitting = [product for product in fitting if product is product_named(device.name)]
    return Target(arch, device.units, fitting[0].name if len(fitting) == 1 else None)


def _fits(product: Product, device: DeviceProperties) -> bool:
    parts, left = divmod(product.units, device.units)
    if left or parts not in (_PARTITIONS if product.arch.startswith("gfx") else (1,)):
        return False
    # A partition reports the whole memory or its share, depending on the memory mode.
    shares = [share for share in _PARTITIONS if parts % share == 0]
    return any(abs(device.memory_bytes * share / (product.memory_gib << 30) - 1) < _MEMORY_SLACK for share in shares)


def last_level_cache_bytes(device: DeviceProperties) -> int:
    """The cache that cold timing must outrun.

    On AMD, torch reports one chiplet's 4 MB L2 and nothing of the Infinity Cache behind it. An unknown
    AMD part is taken to have the largest known one: flushing too much costs only time.
    """
    target = identify(device)
    if target.product:
        listed = PRODUCTS[target.product].cache_mib
    else:
        listed = max(product.cache_mib for product in PRODUCTS.values()) if target.backend == "hip" else 0
    return max(device.l2_bytes, listed << 20)
