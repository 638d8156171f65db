"""Arguments for llama.cpp's operator."""

import random
from types import SimpleNamespace

from ggml_cases import make_arguments

USUAL = {
    "head_dim": 64, "v_dim": 64, "kv_heads": 2, "gqa": 3, "batch": 2, "kv_len": 200, "q_len": 3, "mask": 1,
    "sinks": 0, "max_bias": 0, "softcap": 0, "k_type": "f16", "v_type": "f16", "permute": 0, "v_in_k": 0,
    "n_kv_max": 0, "kv_rows": 0, "pool_rows": 0, "kv_view": 1, "scale_dim": 64, "q_pad": 0, "q_range": 20,
    "mask_heads": 1, "mask_batch": 1, "mask_fill": "random",
}  # fmt: skip


def arguments(device, **changes):
    random.seed(0)
    return make_arguments(SimpleNamespace(**USUAL | changes), device)
