"""Source hashes: which edits make winners stale, and what must not."""

import importlib
import json
import subprocess
import sys

import pytest

from kernelpick.kernels.authoring.source import source_of
from kernelpick.kernels.registry import builtin_ops

HEAD = """
import dataclasses, enum, functools, torch
from typing import NamedTuple
from kernelpick.kernels import Tolerance
"""
HELPER = "LIMIT = {'a': EDITED}\ndef used():\n    return LIMIT['a']\ndef unused():\n    return 0\n"
CLASS = "class C:\n    def used(self):\n        return {}\n    def unused(self):\n        return {}\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports `ops.py` from a new folder that holds these files."""

    def unload():
        for name in ("ops", "helper", "a", "b"):
            sys.modules.pop(name, None)

    def load(number, **files):
        unload()
        (folder := tmp_path / str(len(list(tmp_path.iterdir())))).mkdir()
        for name, text in files.items():
            (folder / f"{name}.py").write_text(HEAD + text.replace("EDITED", str(number)))
        monkeypatch.syspath_prepend(folder)
        return importlib.import_module("ops")

    yield load
    unload()


@pytest.mark.parametrize(
    "text",
    [
        "T = {'a': [1, {EDITED}]}\ndef run(): return T['a']",
        "T = {}\nT['a'] = lambda: EDITED\ndef run(): return T['a']()",
        "T = {}\ndef register(f): T['a'] = f\n@register\ndef f(): return EDITED\ndef run(): return T['a']()",
        "STEP = EDITED\ndef run(step=STEP): return step",
        "def make(n): return lambda *, step=n: step\nrun = make(EDITED)",
        "def make(n): return lambda: n\nrun = make([EDITED])",
        "run, other = (lambda: EDITED), (lambda: 0)",
        "def f(a): return a\nrun = functools.partial(f, a=[EDITED])",
        "A, B = (1, 2)[:: 1 if EDITED == 4 else -1]\ndef run(): return A - B",
        "x = EDITED\ndef run(): return [x for x in (1, 2)], x",
        CLASS.format("EDITED", 0) + "ONE = C()\ndef run(): return ONE.used()",
        CLASS.format("EDITED", 0) + "class D(C): pass\ndef run(): return D().used()",
        CLASS.format("EDITED", 0) + "run = C().used",
        "class C:\n    def __init__(self, n): self.n = n\n    def __call__(self): return self.n\nrun = C(EDITED)",
        "class C:\n    @property\n    def n(self): return EDITED\ndef run(): return C().n",
        "@dataclasses.dataclass(slots=True)\nclass C:\n    n: int\nONE = C(EDITED)\ndef run(): return ONE.n",
        "@dataclasses.dataclass\nclass C:\n    n: int = EDITED\ndef run(): return C().n",
        "@dataclasses.dataclass(slots=True)\nclass C:\n    n: int = EDITED\ndef run(): return C().n",
        "class C(NamedTuple):\n    n: int = EDITED\ndef run(): return C().n",
        "class C(enum.Enum):\n    A = EDITED\ndef run(): return C.A.value",
        "class C(torch.nn.Module):\n    def forward(self): return EDITED\nONE = C()\ndef run(): return ONE()",
        "class C(torch.autograd.Function):\n    @staticmethod\n    def forward(): return EDITED\nrun = C.apply",
        "TABLE = torch.tensor([EDITED])\ndef run(): return TABLE",
        "BOUND = Tolerance(EDITED, 1)\ndef run(): return BOUND",
        "@functools.cache\ndef f(): return EDITED\n@torch.no_grad()\ndef run(): return f()",
        "SEEN = {0: EDITED}\ndef run(n): return SEEN.setdefault(n, 1)",
        "exec('def run(): return EDITED')",
        "import helper\ndef run(): return helper.used()",
        "import helper\ndef run(): return getattr(helper, 'used')()",
        "def run():\n    import helper\n    return helper.used()",
        "def run():\n    from helper import used as f\n    return f()",
    ],
)
def test_an_edit_to_what_runs_changes_the_hash(load, text):
    first, same, edited = (source_of(load(n, ops=text, helper=HELPER).run)[0] for n in (4, 4, 16))
    assert first == same != edited


@pytest.mark.parametrize(
    "text",
    [
        "def run():\n    '''Note EDITED.'''\n    return 1  # EDITED",
        "def run(n: 'intEDITEDs') -> list[EDITED]: return n",
        "def fEDITED(): return 1\ndef run(): return fEDITED()",
        "OTHER = EDITED\ndef run(): return 1",
        "other, run = (lambda: EDITED), (lambda: 0)",
        CLASS.format(0, "EDITED") + "ONE = C()\ndef run(): return ONE.used()",
        "import helper\ndef run(): return helper.unused()",
        "def run():\n    import helper\n    return helper.unused()",
    ],
)
def test_no_other_edit_does(load, text):
    assert len({source_of(load(n, ops=text, helper=HELPER).run) for n in (4, 16)}) == 1


def test_nor_does_a_move(load):
    table = "TABLE = torch.ones(2)\ndef f():\n    return TABLE\n"
    together = load(1, ops=f"{table}def run(): return f(), TABLE")
    apart = load(1, ops="import a\nfrom a import TABLE\ndef run():\n    return (\n a.f(), TABLE)", a=table)
    assert source_of(together.run) == source_of(apart.run)
    lazily = [load(1, ops=f"def run():\n    from {name} import used\n    used()", **{name: HELPER}) for name in "ab"]
    assert source_of(lazily[0].run) == source_of(lazily[1].run)


def test_nor_does_what_has_run(load):
    text = """
CACHE, CALLS, built = {}, [], None
class C:
    def __init__(self): self.count = 0
    @functools.cached_property
    def size(self): return 1
    def step(self): self.count += self.size
ONE = C()
def peek(): return CACHE.get(1)
def put(seen=[]):
    global built
    built = CACHE[1] = 2
    CALLS.append(built), seen.append(1)
def run(): peek(), put(), ONE.step()
"""
    run = load(1, ops=text).run
    before = source_of(run)
    run()
    assert source_of(run) == before


def test_what_is_imported_lazily_is_not_imported_and_counts_only_if_it_is_a_neighbour(load, tmp_path, monkeypatch):
    run = load(1, ops="def run():\n    import helper, library\n    helper.f(library.g)", helper="raise SystemExit").run
    before = source_of(run)
    (tmp_path / "library.py").write_text("def g(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    assert source_of(run) == before


def test_of_an_installed_library_the_functions_count_and_the_tables_do_not(load, tmp_path, monkeypatch):
    def hashed(size, seen):
        (folder := tmp_path / f"{size}{seen}" / "site-packages").mkdir(parents=True)
        (folder / "library.py").write_text(f"SIZE, SEEN = {size}, [{seen}]\ndef f(): return SIZE, SEEN")
        monkeypatch.syspath_prepend(folder)
        try:
            return source_of(load(1, ops="import library\ndef run(): library.f()").run)
        finally:
            del sys.modules["library"]

    assert hashed(1, 1) == hashed(1, 2) != hashed(2, 1)


def test_a_variant_runs_the_ops_that_it_dispatches_to_and_its_results_hold_under_one_contract(load):
    text = """
from kernelpick.kernels import Default, Op, Variant
def op(name, run, bound):
    variants, defaults = [Variant("only", run)], [Default("only", {})]
    return Op(name, "", [], variants, defaults, lambda shape, new: {}, lambda: {}, lambda shape: Tolerance(bound, 0))
PART = op("part", lambda config: EDITED, 1)
WHOLE = op("whole", lambda config: PART.dispatch() or WHOLE.dispatch(), 1)
BOUNDED = op("bounded", lambda config: 0, EDITED)
"""
    old, new = (
        {name: getattr(load(n, ops=text), name).spec.variants["only"] for name in ("WHOLE", "BOUNDED")} for n in (4, 16)
    )
    assert new["WHOLE"].change_since(old["WHOLE"].source) == "only's source has changed"
    assert "tolerance have changed" in new["BOUNDED"].change_since(old["BOUNDED"].source)


def test_the_built_in_hashes_are_the_same_without_triton():
    script = """
import json, sys
sys.modules["triton"] = None
from kernelpick.kernels.registry import builtin_ops
print(json.dumps({name: [v.source for v in op.spec.variants.values()] for name, op in builtin_ops().items()}))
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert json.loads(printed) == {
        name: [variant.source for variant in op.spec.variants.values()] for name, op in builtin_ops().items()
    }
