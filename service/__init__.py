"""The HTTP service. It answers from the live snapshot, and never imports a kernel or torch."""

from kernelpick.service.app import create_app

__all__ = ["create_app"]
