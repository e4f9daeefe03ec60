"""What each process that runs vLLM's files does first."""

import atexit
import gc
import sys

# The checkout is on the path, and transformers would take its `kernels` for Hugging Face's package of that name.
sys.modules["kernels"] = None

# A full collection walks all that vLLM imported, for half a second, and vLLM asks for two with every model it loads.
# So what outlives one is left out of the later ones, and of the last, at exit.
gc.set_threshold(100_000)
gc.callbacks.append(lambda phase, collection: (phase, collection["generation"]) == ("stop", 2) and gc.freeze())
atexit.register(gc.freeze)
