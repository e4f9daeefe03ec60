"""Cutting a matrix with strided rows into blocks of elements."""

from __future__ import annotations

from kernelpick.kernels.authoring.launch import device_function, tl


@device_function
def await_inputs(EARLY: tl.constexpr) -> None:
    if EARLY:
        tl.extra.cuda.gdc_wait()


@device_function
def own_block(rows, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """This program's elements, as 64-bit rows, columns and a mask. Only the first needs a 64-bit division."""
    start = tl.program_id(0).to(tl.int64) * BLOCK
    # Triton loses track of this through the remainder, and would load one element at a time.
    ALIGNED: tl.constexpr = min(WIDTH & -WIDTH, BLOCK)
    places = (start % WIDTH // ALIGNED).to(tl.int32) * ALIGNED + tl.arange(0, BLOCK)
    row = start // WIDTH + places // WIDTH
    return row, places % WIDTH, row < rows
