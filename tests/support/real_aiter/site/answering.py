"""The child's side of `real_aiter.call`."""

import pickle
import sys
from pathlib import Path

function, arguments = pickle.load(sys.stdin.buffer)
Path(sys.argv[1]).write_bytes(pickle.dumps(function(*arguments)))
