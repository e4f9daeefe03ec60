"""The checkout is on the path, and transformers would take its `kernels` for Hugging Face's package of that name."""

import sys

sys.modules["kernels"] = None
