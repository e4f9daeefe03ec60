import os
from unittest.mock import patch

import torch
from vllm.platforms.cpu import CpuPlatform


class PlainCpuPlatform(CpuPlatform):
    simple_compile_backend = "eager"

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """Keeps the processes that a GPU would get: one rank runs inside the engine core."""
        executor = vllm_config.parallel_config.distributed_executor_backend
        with patch("vllm.triton_utils.HAS_TRITON", True):  # 0.36 insists on a Triton for CPUs.
            super().check_and_update_config(vllm_config)
        vllm_config.compilation_config.custom_ops = ["none"]  # Norms and rotations in their PyTorch forms.
        vllm_config.parallel_config.distributed_executor_backend = executor
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
        os.environ.pop("LD_PRELOAD", None)
        # The sampler has functions of its own to compile, which takes Inductor a minute.
        if vllm_config.model_config is not None and vllm_config.model_config.enforce_eager:
            torch.compiler.set_stance("force_eager")
        else:
            torch.compiler.set_stance("default", force_backend="eager")
        if vllm_config.cache_config.kv_cache_memory_bytes is None:
            vllm_config.cache_config.kv_cache_memory_bytes = 256 << 20
