"""A recording's layout and how large it may be. The writer keeps to these, and the reader refuses more."""

FORMAT = 1
# Each process's journal, until they are merged into the manifest; and tensors' contents, named by their hash.
PARTS, TENSORS = "parts", "tensors"

MAX_MANIFEST_BYTES = 128 << 20
MAX_KERNELS = 4096
MAX_LAUNCHES = 8192  # Distinct ones.
MAX_ARGUMENTS = 1024
MAX_TENSOR_BYTES = 64 << 20
MAX_KEPT_BYTES = 1 << 30  # Compressed, by one process.
MAX_BUFFER_BYTES = 1 << 40
