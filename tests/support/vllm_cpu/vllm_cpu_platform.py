"""A CPU on which vLLM runs the scheduler and model runners of its GPU engine, with no compiled code.

Their Triton kernels run in Triton's interpreter, and the models' other operations in PyTorch.
"""

import numpy as np
import triton.language as tl
import vllm_cpu_operations  # noqa: F401
from triton.runtime import interpreter
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability


def _converted(argument, usual=interpreter._implicit_cvt):
    """Triton 3.6's interpreter fails on a bool."""
    if isinstance(argument, bool):
        return tl.tensor(interpreter.TensorHandle(np.array([argument]), tl.int1), tl.int1)
    return usual(argument)


class InterpretedPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(0, 0)

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """A GPU's platform checks the backend that the user chose, where the CPU's would replace it."""
        backend = selected_backend.get_class()
        layer = attn_selector_config._asdict()
        if reasons := backend.validate_configuration(device_capability=cls.get_device_capability(), **layer):
            raise ValueError(f"{selected_backend} cannot serve this model: {reasons}")
        return ".".join(backend.full_cls_name())

    @classmethod
    def update_block_size_for_backend(cls, vllm_config):
        """Each worker calls this before it first samples."""
        from vllm.v1.sample.ops import topk_topp_sampler

        topk_topp_sampler.HAS_TRITON = False  # the interpreter cannot run that kernel
        interpreter._implicit_cvt = _converted
        super().update_block_size_for_backend(vllm_config)

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config):
        from vllm.config import get_current_vllm_config

        return get_current_vllm_config().attention_config.mla_prefill_backend.get_class()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        # The limits that the CPU's platform sets for latent attention are those of its own backend.
        scheduler, cache = vllm_config.scheduler_config, vllm_config.cache_config
        asked = (
            scheduler.enable_chunked_prefill,
            scheduler.max_num_batched_tokens,
            cache.enable_prefix_caching,
        )
        super().check_and_update_config(vllm_config)
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching = (
            asked
        )
