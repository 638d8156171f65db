"""Each argument of each public function, replaced in turn by things of the wrong kind."""

import re
from functools import partial

import numpy as np
import pytest
import torch
from inputs import ints
from score_options import SAMPLES

import anyhead
from anyhead import flash_attn, ggml

JUNK = [
    "x",
    b"x",
    object(),
    {"a": 1},
    [[1]],
    1j,
    np.zeros((2, 2)),
    torch.zeros(1, 1, 1, 1, 1, 7, dtype=torch.int8),
]


x, heads = torch.ones(1, 2, 2, 32), torch.ones(2)
SCORES = {
    "scale": 1.0,
    "causal": True,
    "window": (1, 1),
    "q_offset": 0,
    **{name: sample(1, 2, "cpu") for name, sample in SAMPLES.items()},
}
OTHERS = {
    "sinks": heads,
    "kv_lens": ints("cpu", [2]),
    "kv_indices": ints("cpu", [[[0]]]),
    "dropout": 0.0,
    "return_lse": False,
}
QKV, PACKED = dict.fromkeys("qkv", x), dict.fromkeys("qkv", x[0])
STARTS = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], ints("cpu", [0, 2]))
FLASH = {"softmax_scale": 1.0, "causal": True, "window_size": (1, 1), "softcap": 1.0, "alibi_slopes": heads}
TRAINING = {"dropout_p": 0.0, "deterministic": False, "return_attn_probs": False}
CALLS = {
    anyhead.attention: QKV | SCORES | OTHERS | {"mask": heads, "out": x.clone()},
    anyhead.explain: QKV | SCORES | OTHERS | {"mask": heads, "target": "sm_90"},
    anyhead.varlen_attention: PACKED
    | STARTS
    | SCORES
    | OTHERS
    | {"max_q_len": 2, "max_kv_len": 2, "mask": heads, "out": x[0].clone()},
    anyhead.merge: {"outs": [x], "lses": [x[..., 0]]},
    anyhead.quantize: {"x": x, "format": "f8_e4m3", "scale": 1.0},
    anyhead.Quantized: {"data": x.byte(), "format": "f8_e4m3", "scale": 1.0},
    anyhead.Quantized.empty: {"shape": (2, 32), "format": "f8_e4m3", "device": "cpu", "scale": 1.0},
    anyhead.quantize(x, "q8_0").dequantize: {"dtype": torch.float16},
    anyhead.quantize(x, "q8_0").to: {"device": "cpu"},
    anyhead.Paged: {"pages": x, "table": ints("cpu", [[0]])},
    anyhead.write_cache: {"cache": x.clone(), "new": x[0], "slots": ints("cpu", [0, 1])}
    | dict.fromkeys(["rotary_cos", "rotary_sin"], x[0, 0, :, :4])
    | {"positions": ints("cpu", [0, 1]), "rotary_interleaved": True, "saturate": False},
    anyhead.scaled_dot_product_attention: dict.fromkeys(["query", "key", "value"], x)
    | {"attn_mask": heads, "dropout_p": 0.0, "is_causal": False, "scale": 1.0, "enable_gqa": False},
    ggml.flash_attn_ext: QKV
    | {"mask": x[..., :2], "scale": 1.0, "max_bias": 1.0, "logit_softcap": 1.0, "sinks": heads, "n_kv_max": 0}
    | {"kv_rows": ints("cpu", [[0, 1]])},
    flash_attn.flash_attn_func: QKV | FLASH | TRAINING,
    flash_attn.flash_attn_qkvpacked_func: {"qkv": torch.stack([x] * 3, 2)} | FLASH | TRAINING,
    flash_attn.flash_attn_varlen_func: PACKED
    | STARTS
    | FLASH
    | TRAINING
    | {"max_seqlen_q": 2, "max_seqlen_k": 2},
    partial(flash_attn.flash_attn_varlen_func, max_seqlen_q=2, max_seqlen_k=2): QKV
    | STARTS
    | {"q": x[0], "block_table": ints("cpu", [[0]])},
    flash_attn.flash_attn_varlen_qkvpacked_func: {
        "qkv": torch.stack([x[0]] * 3, 1),
        "cu_seqlens": ints("cpu", [0, 2]),
        "max_seqlen": 2,
    },
    flash_attn.flash_attn_with_kvcache: QKV
    | FLASH
    | dict.fromkeys(["k_cache", "v_cache"], x.clone())
    | dict.fromkeys(["rotary_cos", "rotary_sin"], x[0, 0, :, :4])
    | dict.fromkeys(["cache_seqlens", "cache_leftpad"], ints("cpu", [0]))
    | {
        "block_table": ints("cpu", [[0]]),
        "rotary_interleaved": True,
        "num_splits": 0,
        "return_softmax_lse": False,
    },
}


def name_of(function):
    return getattr(function, "func", function).__qualname__


@pytest.mark.parametrize("function", CALLS, ids=name_of)
def test_the_refusal_names_the_argument_and_a_fix(function):
    given, unclear = CALLS[function], []
    function(**given)
    for name in given:
        for junk in JUNK:
            try:
                function(**given | {name: junk})
                unclear.append(f"{name}={type(junk).__name__} is taken")
            except Exception as refusal:
                if not (
                    isinstance(refusal, TypeError | ValueError)
                    and re.search(rf"(?s)\b{name}\b.*; ", str(refusal))
                ):
                    unclear.append(f"{name}={type(junk).__name__}: {refusal!r:.150}")
    assert not unclear, "\n".join(unclear)
