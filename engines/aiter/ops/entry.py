"""The entry point of the tables' ops. It defines none where AITER is absent, and never imports it."""

from __future__ import annotations

from kernelpick.engines.aiter.installed import package

if package():
    from kernelpick.engines.aiter.ops import dense, experts, scaled

    BF16, FMOE = dense.make_op(), experts.make_op()
    A8W8, BPRESHUFFLE, BLOCKSCALE, BLOCKSCALE_BPRESHUFFLE, A4W4 = map(scaled.make_op, scaled.TABLES)
