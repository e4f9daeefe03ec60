"""A snapshot's imported entries as vLLM's files. It needs the base install alone."""

from __future__ import annotations

from kernelpick.core.hardware.target import Target
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.engines.formats.json_file import write_object
from kernelpick.engines.formats.nearest import entries_of, file_name, to_export
from kernelpick.engines.formats.vllm_names import device_names

_SUFFIXES = {"vllm.fused_moe": "", "vllm.block_gemm": "", "vllm.flydsl_moe": ",backend=flydsl"}


def snapshot_files(snapshot: Snapshot, target: Target | None, every_name: bool = True) -> dict[str, str]:
    """Each file's text by its name, for one target or for all.

    A file comes under the names that it was imported by and, with `every_name`, under its product's other spellings.
    """
    files: dict[str, str] = {}
    for promotion, devices in to_export(snapshot, _SUFFIXES, target):
        subject = promotion.subject
        if every_name:
            devices += device_names(subject.target)
        heading = {"triton_version": subject.toolchain["triton"]} if "triton" in subject.toolchain else {}
        text = write_object(entries_of(promotion), heading)
        for device in devices:
            files.setdefault(file_name(subject.family, device, "vllm", _SUFFIXES[subject.op]), text)
    return files
