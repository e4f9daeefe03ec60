"""A comparison as Markdown, which reads well in a terminal too."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from kernelpick.core.text import plural
from kernelpick.engines.comparison.job import EngineJob
from kernelpick.engines.comparison.measuring import PREFILL
from kernelpick.engines.comparison.verdict import CaseResult, Comparison

_OUTCOMES = {"faster": "", "same": "within noise", "slower": "SLOWER"}
_BAR_PER_SPEEDUP, _LONGEST_BAR = 40, 24
_NOTABLE_PAUSE_US = 0.15


def render(job: EngineJob, result: Comparison, title: str, other: str = "tuned") -> str:
    stock = result.sides["stock"]
    facts = [f"{job.engine} {stock['version']}", f"{job.tp} x {stock['device']}"]
    facts += ["random weights"] * job.random_weights + ([plural(job.layers, "layer")] if job.layers else [])
    facts += [f"{name}={value}" for name, value in job.options.items()]
    times = _table(("ms a step", "stock>", f"{other}>", "speed-up>", ""), [_row(case) for case in result.cases])
    logprobs = _table(
        ("log-probabilities", "tokens>", "mean difference>", "largest>", "of their spread>", ""),
        [
            (
                p.name,
                str(p.tokens),
                _number(p.mean),
                _number(p.largest),
                _share(p.relative),
                "DISAGREE" * (not p.agrees),
            )
            for p in result.agreement.paths
        ],
    )
    notes = "\n".join(f"- {line}" for line in _notes(result, other))
    return "\n\n".join([f"**{title}**: {', '.join(facts)}", times, logprobs, notes])


def _row(case: CaseResult) -> tuple[str, ...]:
    bar = "#" * min(round((case.speedup - 1) * _BAR_PER_SPEEDUP), _LONGEST_BAR) * (case.outcome == "faster")
    return (
        case.name,
        f"{case.stock_ms:.2f} ± {case.stock_noise_ms:.2f}",
        f"{case.tuned_ms:.2f} ± {case.tuned_noise_ms:.2f}",
        f"{case.speedup:.2f}x ± {case.speedup * case.noise:.2f}",
        bar or _OUTCOMES[case.outcome],
    )


def _notes(result: Comparison, other: str) -> Iterator[str]:
    stock, tuned = result.sides["stock"], result.sides["tuned"]
    yield f"Decode: {result.decode_speedup:.2f}x, as a geometric mean over the numbers of requests."
    yield (
        f"Log-probabilities may differ by {_share(result.agreement.limit)} of their spread. Stock's decode differs "
        f"from its own prefill by {_share(result.agreement.stock_own)}."
    )
    if result.kv_cache_ratio:
        yield (
            f"KV cache: {tuned['kv_cache_tokens']:,} tokens, {result.kv_cache_ratio:.3f} of stock's "
            f"{stock['kv_cache_tokens']:,}."
        )
    for case in result.cases:
        sides = {"stock": (case.stock_gpu_ms, case.stock_ms), "tuned": (case.tuned_gpu_ms, case.tuned_ms)}
        busy = [
            f"{sides[side][0]:.2f} of {other if side == 'tuned' else side}'s {sides[side][1]:.2f} ms"
            for side in case.waits_on_host
        ]
        if busy:
            yield f"{case.name.capitalize()} waits on the host: the GPU works for {' and '.join(busy)}."
    yield from _pauses(stock["profiles"], tuned["profiles"], other)
    if experts := stock["experts"]:
        total, missed = experts["total"], 1 - experts["top_k"] / experts["total"]
        counts = [
            f"{n:g} ({total * (1 - missed ** int(size)):.0f}) at {size}" for size, n in experts["touched"].items()
        ]
        yield f"Of {total} experts, a layer reads (and would under even routing): {', '.join(counts)}."
    if 0 < len(sizes := stock["graph_sizes"]) <= 8:
        yield f"Both sides captured GPU graphs only for {', '.join(map(str, sizes))} tokens."
    for layer in result.taken:
        yield f"Taken: {_layers(layer)}, at {layer['sizes']} tokens."
    if other == "tuned":
        for layer in result.left:
            yield f"Left: {_layers(layer)}: {layer['why']}."
        yield f"Snapshot {result.snapshot[:12]}." if result.taken and result.snapshot else "No layer was taken."


def _pauses(stock: dict[str, Any], tuned: dict[str, Any], other: str) -> Iterator[str]:
    """The pause is one for a whole process, so it moves the speed-up of every decode.

    Kernels that launch early shorten it at some sizes, so the longest of a side's decodes stands for its process.
    """
    decodes = [[own for name, own in side.items() if not name.startswith(PREFILL)] for side in (stock, tuned)]
    before, after = (max((own.get("pause_us") or 0 for own in side), default=0) for side in decodes)
    if before and after and abs(after - before) >= _NOTABLE_PAUSE_US:
        yield (
            f"The GPU pauses {before:.2f} µs between launches for stock, and {after:.2f} for {other}. That moves a "
            f"decode step by about {abs(after - before) * decodes[1][0]['launches'] / 1e3:.2f} ms."
        )


def _layers(layer: dict[str, Any]) -> str:
    return f"{layer['layers']} x {layer['kind']}" + (f" `{layer['what']}`" if layer["what"] else "")


def _number(value: float | None) -> str:
    return "NaN" if value is None else f"{value:.3f}"


def _share(value: float | None) -> str:
    return "NaN" if value is None else f"{value:.1%}"


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A heading that ends in `>` is of numbers, and is aligned right."""
    columns = []
    for heading, *cells in zip(headings, *rows, strict=True):
        width, right = max(3, *map(len, [heading.rstrip(">"), *cells])), heading.endswith(">")
        column = [heading.rstrip(">"), "-" * (width - right) + ":" * right, *cells]
        columns.append([cell.rjust(width) if right else cell.ljust(width) for cell in column])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))
