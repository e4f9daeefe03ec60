"""The documented examples run, and the links between pages lead somewhere."""

import doctest
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.plot import drawing
from kernelpick.core.hardware.target import CPU
from kernelpick.core.snapshot.document import shipped
from kernelpick.tuner import Campaign
from kernelpick.tuner.campaign.plan import plan_families
from tests.support.harness import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WALK_THROUGH = ROOT / "docs" / "adding-an-op.md"
WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for package in sorted(ROOT.glob("*/__init__.py"))
    if package.parent.name not in ("tests", "benchmarks")
    for path in sorted(package.parent.rglob("*.py"))
    if ">>> " in path.read_text()
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") and page != WALK_THROUGH], ids=lambda page: page.stem
)
def test_python_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(blocks(page, "python")))
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_docstring_examples_run(module):
    failed, attempted = doctest.testmod(importlib.import_module(f"kernelpick.{module}"), optionflags=doctest.ELLIPSIS)
    assert (failed, attempted > 0) == (0, True)


def test_the_example_campaign_is_valid(tmp_path):
    (tmp_path / "example.yaml").write_text(blocks(ROOT / "docs" / "campaigns.md", "yaml")[0])
    (plan,) = plan_families(Campaign.from_file(tmp_path / "example.yaml"), shipped().ops, CPU)
    assert plan.weights == {1: 100, 8: 10, 16: 1}


def test_the_walk_through_goes_from_a_file_to_a_served_winner(tmp_path):
    (tmp_path / "my_ops.py").write_text(blocks(WALK_THROUGH, "python")[0])
    (tmp_path / "rms_norm.yaml").write_text(blocks(WALK_THROUGH, "yaml")[0])
    (tmp_path / "engine.py").write_text(blocks(WALK_THROUGH, "python")[1])
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    script = "\n".join(blocks(WALK_THROUGH, "sh"))
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith("exact measured\n")


def test_the_plot_shows_the_present_figures():
    assert (ROOT / "docs" / "moe.svg").read_text(encoding="utf-8") == drawing(), "run python -m benchmarks.plot"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in PAGES[0].read_text()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#:]+)(?:#([^)]+))?\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / path).read_text(), re.MULTILINE)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]
