"""`make setup`: installs the checkout into `.venv`, doing only what changed since the last time.

    python scripts/install.py TORCH

A torch that `.venv` or this Python already has is kept, with its Triton. Otherwise pip is given TORCH.
"""

from __future__ import annotations

import hashlib
import importlib.util
import shlex
import shutil
import site
import subprocess
import sys
import tomllib
from pathlib import Path

from torch_guard import describe, require_unchanged

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
AMD_DRIVER = Path("/dev/kfd")
PYPROJECT = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
# Strict mode links each file into build/, where mypy and import-linter can follow the folders' mapping.
EDITABLE = ("--config-settings", "editable_mode=strict", "--editable")


def main(torch: str) -> None:
    if not PYTHON.exists():
        refuse_amd_without_torch()  # Before .venv is tied to this Python.
        create_venv()
    project, sources = VENV / "pyproject.stamp", VENV / "sources.stamp"
    project_digest, sources_digest = digest(PYPROJECT), digest("\n".join(source_files()))
    if not holds(project, project_digest):
        install_everything(torch)
    elif not holds(sources, sources_digest) or not any(ROOT.glob("build/__editable__.*")):
        sources.unlink(missing_ok=True)
        pip("--quiet", "--no-deps", "--no-build-isolation", *EDITABLE, ".")
    project.write_text(project_digest)
    sources.write_text(sources_digest)


def create_venv() -> None:
    if VENV.exists():
        sys.exit(f"error: {VENV} has no working Python. Remove the folder and try again")
    if subprocess.run([sys.executable, "-m", "venv", VENV]).returncode:
        shutil.rmtree(VENV, ignore_errors=True)
        sys.exit(1)


def install_everything(torch: str) -> None:
    found = describe(PYTHON)
    if "torch" not in found:
        provide_torch(torch)
        found = describe(PYTHON)
    if "triton" not in found and "ROCm build" not in found:
        extra = tomllib.loads(PYPROJECT)["project"]["optional-dependencies"]["cpu"]
        pip(*(requirement for requirement in extra if requirement.startswith("triton")))
        found = describe(PYTHON)
    # These extras name neither torch nor Triton.
    pip(*EDITABLE, ".[rocm,server,postgres,ray,models,dev]")
    require_unchanged(PYTHON, found)
    print(f"installed into {VENV}", *(f"{name} {found.get(name, 'none')}" for name in ("torch", "triton")), sep="\n  ")


def provide_torch(requirement: str) -> None:
    refuse_amd_without_torch()
    if has_torch():
        share_packages()
    else:
        pip(*shlex.split(requirement))


def has_torch() -> bool:
    spec = importlib.util.find_spec("torch")
    return bool(spec and spec.origin)


def refuse_amd_without_torch() -> None:
    if AMD_DRIVER.exists() and not has_torch():
        sys.exit(
            f"error: this machine has an AMD GPU ({AMD_DRIVER}), and {sys.executable} has no torch. PyPI's cannot "
            "use that GPU. Install ROCm's torch first, or name a Python that has it: make PYTHON=/path/to/python"
        )


def share_packages() -> None:
    """Puts this Python's packages behind `.venv`'s own, where pip sees them and cannot remove them.

    `--system-site-packages` would skip them when this Python is itself a venv, as in ROCm's images.
    """
    own = VENV / "lib" / f"python{sys.version_info.major}.{sys.version_info.minor}" / "site-packages"
    if not own.is_dir():
        sys.exit(f"error: {VENV} was made by another version of Python than {sys.executable}. Remove it and try again")
    known = {*site.getsitepackages(), site.getusersitepackages()}
    folders = [folder for folder in sys.path if folder in known]
    (own / "shared-packages.pth").write_text("".join(f"import site; site.addsitedir({f!r})\n" for f in folders))


def source_files() -> list[str]:
    folders = tomllib.loads(PYPROJECT)["tool"]["setuptools"]["package-dir"].values()
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*"))
    return sorted(str(path) for path in paths if "__pycache__" not in path.parts)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def holds(stamp: Path, text: str) -> bool:
    return stamp.exists() and stamp.read_text() == text


def pip(*arguments: str) -> None:
    print("pip install", shlex.join(arguments), flush=True)
    if status := subprocess.run([PYTHON, "-m", "pip", "install", *arguments], cwd=ROOT).returncode:
        sys.exit(status)


if __name__ == "__main__":
    main(sys.argv[1])
