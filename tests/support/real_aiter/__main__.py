import os
import sys

from tests.support.real_aiter import environment

os.execvpe(sys.argv[2], sys.argv[2:], os.environ | environment(sys.argv[1]))
