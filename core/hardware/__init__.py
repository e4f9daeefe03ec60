"""Naming devices and toolchains."""
