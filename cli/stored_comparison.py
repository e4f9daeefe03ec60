"""What `compare` and `accelerate` keep of a result in the database, which everyone who may read it can see."""

from __future__ import annotations

import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kernelpick.core.endpoint import without_secrets
from kernelpick.core.hardware.target import product_named
from kernelpick.core.text import plural
from kernelpick.engines.comparison.job import EngineJob
from kernelpick.engines.comparison.verdict import Comparison
from kernelpick.store.comparisons import MAX_LINE, MAX_LISTED

_CASE = ("name", "stock_ms", "tuned_ms", "stock_noise_ms", "tuned_noise_ms", "speedup", "noise", "outcome")
_SECRET = re.compile(r"(^|_)(token|key|secret|password)(_id)?$", re.IGNORECASE)


def content_of(model: str, job: EngineJob, result: Comparison) -> dict[str, Any]:
    stock = result.sides["stock"]
    product = product_named(stock["device"])
    setup = [f"{job.tp} GPUs"] * (job.tp > 1) + ["random weights"] * job.random_weights
    setup += [plural(job.layers, "layer")] if job.layers else []
    # Every lone config has one name, and its folder is named by its content.
    setup += [f"config {Path(job.model).name}"] * (job.model != model)
    setup += [f"{name}={value}" for name, value in sorted(_masked(job.options).items())]
    return {
        "model": _line(Path(model).resolve() if os.path.exists(model) else _masked(model)),  # noqa: PTH110
        "target": product.name if product else _line(stock["device"], 200),
        "engine": _line(f"{job.engine} {stock['version']}", 200),
        "setup": list(map(_line, setup[:MAX_LISTED])),
        "snapshot": result.snapshot,
        "cases": [{name: asdict(case)[name] for name in _CASE} for case in result.cases],
        "decode_speedup": result.decode_speedup,
        "kv_cache_ratio": result.kv_cache_ratio,
        "agrees": all(path.agrees for path in result.agreement.paths),
        "taken": [_layers(each, each["sizes"]) for each in result.taken[:MAX_LISTED]],
        "left": [_layers(each, each["why"]) for each in result.left[:MAX_LISTED]],
    }


def _layers(layer: dict[str, Any], note: str) -> dict[str, Any]:
    return {"kind": layer["kind"], "what": _line(layer["what"] or ""), "layers": layer["layers"], "note": _line(note)}


def _line(text: object, limit: int = MAX_LINE) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in str(text)[:limit])


def _masked(value: Any) -> Any:
    """An engine's options may hold credentials, such as `hf_token`."""
    if isinstance(value, dict):
        return {name: "***" if _SECRET.search(name) else _masked(each) for name, each in value.items()}
    return without_secrets(value) if isinstance(value, str) and "://" in value else value
