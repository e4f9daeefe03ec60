"""Has kernelpick take the CPU for the GPU that AITER believes in."""

import os

from kernelpick.core.hardware.target import parse_target


def install(hardware):
    target = parse_target({"gfx950": "mi355x", "gfx942": "mi300x"}[os.environ["STAND_IN_ARCH"]])
    hardware.target_of = lambda index: target
