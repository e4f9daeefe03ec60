"""Python imports this when it starts. It costs a process nothing more until that imports Triton."""

import contextlib
import importlib
import os
import sys

_here = os.path.dirname(__file__)  # noqa: PTH120 - pathlib would slow every start.
if __name__ == "sitecustomize":
    sys.path[:] = [folder for folder in sys.path if folder != _here]
    with contextlib.suppress(ImportError):  # Another Python than ours, which the program may start.
        from kernelpick.engines.launches.importing import when_imported

        when_imported("triton", lambda _: importlib.import_module("kernelpick.engines.launches.recorder").start())
    # The one that this hides runs too.
    _this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError:
        sys.modules[__name__] = _this
