"""The `kernelpick` command."""

from kernelpick.cli.app import main

__all__ = ["main"]
