"""Runs a command, and fails if it changed this Python's torch or Triton.

    python scripts/torch_guard.py python -m pip install '.[rocm]'

ROCm ships Triton under several package names that own the same files, so versions alone do not tell.
"""

from __future__ import annotations

import json
import subprocess
import sys
from pathlib import Path

_PROBE = """
import hashlib, importlib, importlib.metadata, importlib.util, json, re

found = {}
for name in ("torch", "triton"):
    spec = importlib.util.find_spec(name)
    if spec and spec.origin:  # A folder that an uninstall left behind has no origin.
        module = importlib.import_module(name)
        found[name] = f"{module.__version__} in {module.__path__[0]}"
        if name == "torch" and module.version.hip:
            found["ROCm build"] = module.version.hip
for package in importlib.metadata.distributions():
    name = (package.metadata["Name"] or "").lower()
    if re.fullmatch(r"torch|(pytorch.)?triton(.rocm)?", name):
        files = hashlib.sha256((package.read_text("RECORD") or "").encode()).hexdigest()[:12]
        found.setdefault(f"package {name}", f"{package.version} (files {files})")
print("\\n" + json.dumps(found))
"""


def describe(python: str | Path) -> dict[str, str]:
    """What `python` imports as `torch` and `triton`, the packages behind them, and `ROCm build` if torch is one."""
    probe = subprocess.run([python, "-P", "-c", _PROBE], stdout=subprocess.PIPE, text=True)
    if probe.returncode:
        sys.exit(f"error: {python} has a torch or Triton that fails to import. Repair or remove it")
    found: dict[str, str] = json.loads(probe.stdout.splitlines()[-1])
    return found


def require_unchanged(python: str | Path, before: dict[str, str]) -> None:
    after = describe(python)
    changes = [
        f"  {name}: {before.get(name, 'none')} -> {after.get(name, 'none')}"
        for name in sorted(before | after)
        if before.get(name) != after.get(name)
    ]
    if changes:
        sys.exit("\n".join(["error: the install changed torch or Triton", *changes]))


def main(command: list[str]) -> None:
    if not command:
        sys.exit(__doc__)
    before = describe(sys.executable)
    if "torch" not in before:
        sys.exit(f"error: {sys.executable} has no torch. Start from an environment or image that has one")
    if status := subprocess.run(command).returncode:
        sys.exit(status)
    require_unchanged(sys.executable, before)


if __name__ == "__main__":
    main(sys.argv[1:])
