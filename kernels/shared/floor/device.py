"""Reads every word once and writes nothing."""

from __future__ import annotations

from kernelpick.kernels.authoring.launch import kernel, tl


@kernel()
def read_words(Words, Sink, count, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(Words + offsets, mask=offsets < count, other=0)
    # No word is negative, but the compiler cannot know that, and so keeps the loads.
    tl.store(Sink + offsets * 0, words, mask=words < 0)
