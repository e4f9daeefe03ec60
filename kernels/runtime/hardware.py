"""This process's devices and toolchain."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import torch

from kernelpick.core.hardware.identity import DeviceProperties, identify, last_level_cache_bytes
from kernelpick.core.hardware.target import CPU, Target
from kernelpick.core.hardware.toolchain import parse_toolchain
from kernelpick.core.values import Values
from kernelpick.kernels.authoring.launch import triton

PCI_DEVICES = Path("/sys/bus/pci/devices")


def read_properties(reported: Any, is_hip: bool, pci_devices: Path = PCI_DEVICES) -> DeviceProperties:
    """Reads what `torch.cuda.get_device_properties` gives. ROCm builds lack some attributes, by release."""
    clock_khz = getattr(reported, "clock_rate", 0)
    return DeviceProperties(
        name=reported.name,
        arch=reported.gcnArchName if is_hip else f"sm_{reported.major}{reported.minor}",
        units=reported.multi_processor_count,
        memory_bytes=reported.total_memory,
        l2_bytes=getattr(reported, "L2_cache_size", 0),
        clock_mhz=round(clock_khz / 1000) or None,
        pci_id=_chip_id(reported, pci_devices),
    )


def _chip_id(reported: Any, pci_devices: Path) -> str | None:
    # torch's `pci_device_id` is the slot in the PCI address. The chip's own id is in sysfs.
    try:
        address = f"{reported.pci_domain_id:04x}:{reported.pci_bus_id:02x}:{reported.pci_device_id:02x}.0"
        return (pci_devices / address / "device").read_text().strip().removeprefix("0x")
    except (AttributeError, OSError):
        return None


def properties_of(device_index: int) -> DeviceProperties:
    return read_properties(torch.cuda.get_device_properties(device_index), torch.version.hip is not None)


@functools.cache
def target_of(device_index: int) -> Target:
    """The target of a GPU by torch's index; -1 is the CPU."""
    return CPU if device_index < 0 else identify(properties_of(device_index))


@functools.cache
def toolchain_for(target: Target) -> Values:
    """The parts of this process's toolchain that bear on `target`."""
    parts: dict[str, Any] = {"torch": torch.__version__}
    if target.backend != "cpu":
        parts |= {"triton": triton and triton.__version__, "cuda": torch.version.cuda, "rocm": torch.version.hip}
    return parse_toolchain({name: version for name, version in parts.items() if version})


def cache_bytes_of(device_index: int) -> int:
    return last_level_cache_bytes(properties_of(device_index))


def target_name(device: torch.device | str | int) -> str:
    """The target that lookups for tensors on this device ask for, such as `mi300x` or `cpu`."""
    return target_of(torch.empty(0, device=device).get_device()).name
