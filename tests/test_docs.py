"""The documented examples run, and the links between pages lead somewhere."""

import re
import subprocess
import sys

import pytest

from kernelpick.core.snapshot import shipped
from kernelpick.core.target import CPU
from kernelpick.tuner import Campaign
from kernelpick.tuner.plan import plan_families
from tests.harness import ROOT, run_json, write_campaign

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.stem)
def test_python_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(blocks(page, "python")))
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_example_campaign_is_valid(tmp_path):
    (tmp_path / "example.yaml").write_text(blocks(ROOT / "docs" / "campaigns.md", "yaml")[0])
    (plan,) = plan_families(Campaign.from_file(tmp_path / "example.yaml"), shipped().ops, CPU)
    assert plan.weights == {1: 100, 8: 10, 16: 1}


def test_the_example_op_is_tuned_and_served(db, tmp_path):
    (tmp_path / "my_ops.py").write_text(blocks(ROOT / "docs" / "ops.md", "python")[0])
    campaign = write_campaign(tmp_path, {"op": "row_sum", "shape": {"width": 100}, "tokens": [32]})
    run_json("tune", campaign, "--module", tmp_path / "my_ops.py", "--devices", "cpu", "--db", db)
    choice = run_json("resolve", "row_sum", "--target", "cpu", "tokens=32", "width=100", "--db", db)
    assert (choice["match"], choice["evidence"]) == ("exact", "measured")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#:]+)(?:#([^)]+))?\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / path).read_text(), re.MULTILINE)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]
