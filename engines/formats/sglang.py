"""A snapshot's imported entries as SGLang's files."""

from __future__ import annotations

from kernelpick.core.imported.answers import serves
from kernelpick.core.imported.rows import version_key
from kernelpick.core.snapshot import Snapshot
from kernelpick.core.target import Target
from kernelpick.engines.formats.devices import target_named
from kernelpick.engines.formats.json_file import write_object
from kernelpick.engines.formats.nearest import NO_VERSION, entries_of, file_name, spellings
from kernelpick.engines.formats.vllm_names import device_names


def snapshot_files(snapshot: Snapshot, target: Target | None) -> dict[str, str]:
    """Each file's text by its path: the MoE files as `SGLANG_MOE_CONFIG_DIR` holds them, the others below `gemm/`."""
    files: dict[str, str] = {}
    promotions = [p for p in snapshot.promotions if p.subject.op in ("sglang.fused_moe", "sglang.gemm") and p.winners]
    for promotion in sorted(promotions, key=lambda p: (not p.subject.target.product, p.subject.target.name)):
        subject = promotion.subject
        if target and not serves(subject.target, target):
            continue
        version = "_".join(map(str, version_key(subject.toolchain.get("triton", NO_VERSION))))
        folder = "gemm" if subject.op == "sglang.gemm" else f"configs/triton_{version}"
        devices = spellings(promotion)
        if subject.target.product and not any(map(target_named, devices)):
            devices += device_names(subject.target)[:1]
        for device in devices:
            files.setdefault(
                f"{folder}/{file_name(subject.family, device, 'sglang')}", write_object(entries_of(promotion))
            )
    return files
