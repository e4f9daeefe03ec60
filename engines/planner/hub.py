"""A model by its name on the Hugging Face hub. The hub's client has the address, the token and the cache."""

from __future__ import annotations

import os
import re
from pathlib import Path

from kernelpick.core.errors import InputError
from kernelpick.engines.planner.checkpoint import Checkpoint, Tensor, checkpoint_of

_NAME = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_FILES = (".json", ".csv", ".tsv", ".txt", ".log", ".gz", ".yaml")


def is_hub_name(path: Path) -> bool:
    """`owner/model`, unless it is more likely a mistyped path."""
    is_name = bool(_NAME.fullmatch(path.as_posix())) and path.suffix.lower() not in _FILES
    return is_name and not os.path.lexists(path.parent)


def fetch_config(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise InputError(
            f"there is no file {name}. To plan it by its name on the hub, pip install 'kernelpick[models]'"
        ) from None
    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # noqa: BLE001 - the network's boundary.
        raise InputError(
            f"there is no file {name}, and the hub gave no config.json for that name ({_cause(error)}). Check the "
            "name, HF_ENDPOINT, and for a gated model HF_TOKEN"
        ) from None


def fetch_checkpoint(name: str) -> Checkpoint:
    from huggingface_hub import get_safetensors_metadata

    try:
        files = get_safetensors_metadata(name).files_metadata.values()
        return checkpoint_of((key, Tensor(t.dtype, tuple(t.shape))) for f in files for key, t in f.tensors.items())
    except Exception as error:  # noqa: BLE001 - the network's boundary.
        return Checkpoint({}, f"the hub gave no safetensors headers ({_cause(error)})")


def _cause(error: Exception) -> str:
    return ascii(f"{type(error).__name__}: {str(error).partition(chr(10))[0][:160]}")[1:-1]
