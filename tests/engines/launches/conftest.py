import shutil
import sys

import pytest
import triton

from kernelpick.kernels.registry import load_module
from tests.support.harness import ROOT


@pytest.fixture
def program(tmp_path, monkeypatch):
    """A copy of `launching.py`, imported under Triton's interpreter. It may be edited and imported again."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = True
        yield load_module(str(shutil.copy(ROOT / "tests/support/launching.py", tmp_path)))
    sys.modules.pop("launching", None)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "recording"
