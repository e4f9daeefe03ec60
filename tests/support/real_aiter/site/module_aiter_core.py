from kernelpick.engines.aiter.ops.enums import *  # noqa: F403
