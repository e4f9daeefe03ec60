"""What the fork server imports. It must not touch a GPU."""

import atexit
import gc
import os
import sys

import kernelpick.tuner.child.main  # noqa: F401

if any("multiprocessing.forkserver" in argument for argument in sys.orig_argv):
    # A full collection would walk all of torch's objects in every child, and copy each page that they are on.
    gc.freeze()
    # The server holds the caller's output open, and has nothing to save. Taking torch apart takes most of a second.
    atexit.register(os._exit, 0)
