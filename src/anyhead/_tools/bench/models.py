"""Whole models at their real sizes, with random weights. On a CPU they have one layer and short inputs."""

from collections.abc import Callable
from itertools import count
from typing import Any

import torch
import transformers
from torch import Tensor

import anyhead.transformers

Step = Callable[[], Tensor]
Workload = Callable[[str], Step]  # from "anyhead" or "sdpa" to a step that starts afresh on that backend

_TOWER = {"hidden_size": 1152, "intermediate_size": 4304}
_CONTEXT = 32768
_MOST_STEPS_IN_A_TURN = 8


def gemma3_tower(dtype: torch.dtype, device: torch.device) -> Workload:
    """One image of 4,096 patches."""
    side, layers = (896, 27) if device.type == "cuda" else (112, 1)
    config = transformers.SiglipVisionConfig(
        **_TOWER,
        num_hidden_layers=layers,
        num_attention_heads=16,
        image_size=side,
        patch_size=14,
        vision_use_head=False,
    )
    model = _built(transformers.SiglipVisionModel, config, dtype, device)
    pixels = torch.randn(1, 3, side, side, dtype=dtype, device=device)
    return _workload(model, lambda turn: lambda: model(pixels).last_hidden_state)


def qwen3_vl_tower(dtype: torch.dtype, device: torch.device) -> Workload:
    """Four packed images of unlike sizes, 12,800 patches in all."""
    from transformers.models.qwen3_vl.configuration_qwen3_vl import Qwen3VLVisionConfig

    shrink, layers = (1, 27) if device.type == "cuda" else (8, 1)
    config = Qwen3VLVisionConfig(**_TOWER, depth=layers, num_heads=16)
    model = _built(transformers.Qwen3VLVisionModel, config, dtype, device)
    sides = [(64, 64), (48, 80), (80, 48), (32, 32)]
    grids = torch.tensor([(1, rows // shrink, columns // shrink) for rows, columns in sides], device=device)
    width = 3 * config.temporal_patch_size * config.patch_size**2
    patches = torch.randn(int(grids.prod(1).sum()), width, dtype=dtype, device=device)
    return _workload(model, lambda turn: lambda: model(patches, grids).last_hidden_state)


def llama_decoding(dtype: torch.dtype, device: torch.device) -> Workload:
    """As in generating text, each step meets a length of the cache that no earlier one had."""
    return _llama(dtype, device, fewer_keys_each_turn=_MOST_STEPS_IN_A_TURN)


def llama_repeated(dtype: torch.dtype, device: torch.device) -> Workload:
    """Every turn has the same lengths, so both backends have their plans ready."""
    return _llama(dtype, device, fewer_keys_each_turn=0)


def _llama(dtype: torch.dtype, device: torch.device, fewer_keys_each_turn: int) -> Workload:
    """One more token of a model shaped like Llama 3 8B, after about 32,768."""
    context, layers, inner = (_CONTEXT, 32, 14336) if device.type == "cuda" else (512, 1, 256)
    config = transformers.LlamaConfig(
        vocab_size=1024, intermediate_size=inner, num_hidden_layers=layers, num_key_value_heads=8,
        max_position_embeddings=2 * _CONTEXT,
    )  # fmt: skip
    model = _built(transformers.LlamaModel, config, dtype, device)
    keys, values = torch.randn(2, 1, 8, context, 128, dtype=dtype, device=device)
    keys *= 2  # so that some keys stand out, and attention bears on the result
    token = torch.ones(1, 1, dtype=torch.int64, device=device)

    def start(turn: int) -> Step:
        cache, first = transformers.DynamicCache(config=config), turn * fewer_keys_each_turn
        for layer in range(layers):
            cache.update(keys[:, :, first:], values[:, :, first:], layer)
        return lambda: model(token, None, None, cache).last_hidden_state  # its keyword differs by release

    return _workload(model, start)


def _built(kind: Any, config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    torch.manual_seed(0)
    with device:
        return kind._from_config(config, dtype=dtype).eval()


def _workload(model: Any, start: Callable[[int], Step]) -> Workload:
    turns = {"anyhead": count(), "sdpa": count()}

    def on(backend: str) -> Step:
        if backend == "anyhead":
            anyhead.transformers.apply(model)
        else:
            model.set_attn_implementation(backend)
        return start(next(turns[backend]))

    return on
