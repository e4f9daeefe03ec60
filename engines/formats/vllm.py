"""A snapshot's imported entries as vLLM's files. It needs the base install alone."""

from __future__ import annotations

from kernelpick.core.imported.answers import serves
from kernelpick.core.snapshot import Snapshot
from kernelpick.core.target import Target
from kernelpick.engines.formats.devices import target_named
from kernelpick.engines.formats.json_file import write_object
from kernelpick.engines.formats.nearest import entries_of, file_name, spellings
from kernelpick.engines.formats.vllm_names import device_names

_SUFFIXES = {"vllm.fused_moe": "", "vllm.block_gemm": "", "vllm.flydsl_moe": ",backend=flydsl"}


def snapshot_files(snapshot: Snapshot, target: Target | None, every_name: bool = True) -> dict[str, str]:
    """Each file's text by its name, for one target or for all.

    A file comes under the names that it was imported by and, with `every_name`, under its product's other spellings.
    """
    files: dict[str, str] = {}
    promotions = [p for p in snapshot.promotions if p.subject.op in _SUFFIXES and p.winners]
    # A product's own file comes before one that was imported for its whole architecture.
    for promotion in sorted(promotions, key=lambda p: (not p.subject.target.product, p.subject.target.name)):
        subject = promotion.subject
        if target and not serves(subject.target, target):
            continue
        devices = spellings(promotion)
        if every_name:
            devices += device_names(subject.target)
        elif subject.target.product and not any(map(target_named, devices)):
            devices += device_names(subject.target)[:1]
        heading = {"triton_version": subject.toolchain["triton"]} if "triton" in subject.toolchain else {}
        text = write_object(entries_of(promotion), heading)
        for device in devices:
            files.setdefault(file_name(subject.family, device, "vllm", _SUFFIXES[subject.op]), text)
    return files
