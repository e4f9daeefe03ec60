"""The HTTP service. It answers from the live snapshot, and never imports a kernel or torch."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernelpick.service.app import create_app

__all__ = ["create_app"]


def __getattr__(name: str) -> Any:
    # On demand, so that a tuner's machine can write a campaign's report without FastAPI.
    if name not in __all__:
        raise AttributeError(f"kernelpick.service has no {name!r}")
    from kernelpick.service import app

    return getattr(app, name)
