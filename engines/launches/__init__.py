"""Another program's Triton kernels: recording their launches, replaying those as ops, and overriding them."""

# The variables that make a Python process record: the folder, and the arguments whose contents are kept as well.
FOLDER, KEEP = "KERNELPICK_RECORD", "KERNELPICK_RECORD_KEEP"
