"""Draws the README's plot, `docs/moe.svg`, from the mixture of experts' table in `docs/figures.md`."""

from __future__ import annotations

import re
from pathlib import Path

from kernelpick.service.dashboard.charts import Chart, Series
from kernelpick.service.dashboard.rendering import macros

DOCS = Path(__file__).parent.parent / "docs"
LINES = {"memory floor": (1, "#6b7686"), "triton_kernels": (2, "#ee4c2c"), "kernelpick": (3, "#1f5fc9")}


def drawing() -> str:
    section = (
        (DOCS / "figures.md").read_text(encoding="utf-8").partition("## Mixture of experts")[2].partition("\n## ")[0]
    )
    rows = [
        [float(cell) for cell in row.split("|")] for row in re.findall(r"^\|((?: [\d.]+ \|){3} [\d.]+)", section, re.M)
    ]
    series = [
        Series(name, f"l{column}", [(row[0], row[column], name) for row in rows]) for name, (column, _) in LINES.items()
    ]
    label = "µs: an MXFP4 mixture of experts' down projection, on an H100"
    chart = Chart(label, series, "tokens", 2, y_label=label)
    svg = str(macros("parts.html").plot(chart)).partition("</svg>")[0].strip()
    style = "text{font:13px sans-serif;fill:#444}.grid{stroke:#e1e5eb}polyline{fill:none;stroke-width:2}"
    names = ""
    for each, (column, ink) in zip(series, LINES.values(), strict=True):
        style += f".l{column} polyline{{stroke:{ink}}}.l{column} circle,text.l{column}{{fill:{ink}}}"
        x, y = chart.x.place(each.points[0][0]), chart.y.place(each.points[0][1])
        place = f'x="{x + 40:g}" y="{y + 2:g}"' if column == 1 else f'x="{x - 10:g}" y="{y - 22:g}"'
        names += f'<text class="l{column}" {place}>{each.name}</text>\n'
    opening, _, body = svg.replace("<svg ", '<svg xmlns="http://www.w3.org/2000/svg" ').partition("\n")
    return f'{opening}\n<style>{style}</style>\n<rect width="100%" height="100%" fill="#fff"/>\n{body}\n{names}</svg>\n'


if __name__ == "__main__":
    (DOCS / "moe.svg").write_text(drawing(), encoding="utf-8")
