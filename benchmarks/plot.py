"""Draws the README's picture, `docs/vllm.svg`, from the table of vLLM's step times in `docs/figures.md`."""

from __future__ import annotations

import re
from pathlib import Path

from kernelpick.core.text import plural

DOCS = Path(__file__).parent.parent / "docs"
TITLE = "gpt-oss-120b in vLLM 0.26 on one H100, with random weights: ms a decode step, lower is better"
INKS = {"stock vLLM": "#9aa3b0", "with kernelpick": "#1f5fc9"}
WIDTH, LEFT, TOP, ROW, BAR, LONGEST = 740, 150, 66, 44, 16, 440


def drawing() -> str:
    figures = (DOCS / "figures.md").read_text(encoding="utf-8").split("\n## In vLLM\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| decode, (\d+)(?: request)? \| ([\d.]+) \| ([\d.]+) \| ([\d.]+x)", figures, re.MULTILINE)
    scale = LONGEST / max(float(time) for _, *times, _ in rows for time in times)
    parts = [f'<text x="16" y="24" font-weight="bold">{TITLE}</text>']
    for side, (name, ink) in enumerate(INKS.items()):
        parts.append(_bar(LEFT + 130 * side, 38, BAR, ink, name))
    for place, (requests, stock, tuned, speedup) in enumerate(rows):
        y, name = TOP + ROW * place, plural(int(requests), "request")
        parts.append(f'<text x="{LEFT - 12}" y="{y + BAR + 4}" text-anchor="end">{name}</text>')
        labels = stock, f'{tuned}<tspan dx="10" font-weight="bold">{speedup}</tspan>'
        for side, (time, ink, label) in enumerate(zip((stock, tuned), INKS.values(), labels, strict=True)):
            parts.append(_bar(LEFT, y + BAR * side, round(float(time) * scale), ink, label))
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{TOP + ROW * len(rows)}" '
        'font-family="sans-serif" font-size="13" fill="#333">'
    )
    return "\n".join([opening, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"])


def _bar(x: int, y: int, length: int, ink: str, label: str) -> str:
    return (
        f'<rect x="{x}" y="{y}" width="{length}" height="{BAR - 1}" fill="{ink}"/>'
        f'<text x="{x + length + 6}" y="{y + BAR - 4}">{label}</text>'
    )


if __name__ == "__main__":
    (DOCS / "vllm.svg").write_text(drawing(), encoding="utf-8")
