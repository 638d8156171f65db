"""Compiles a model's kernels as the engine starts, so that no request waits for a compiler."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig

from anyhead._adapters.vllm.batches import in_vllms_mode, rounded
from anyhead._adapters.vllm.caches import Pages
from anyhead._api.paged import Paged
from anyhead._api.precompiling import precompile
from anyhead._api.quantized import Quantized
from anyhead._spec.chunks import cdiv

Arguments = dict[str, Any]

_waiting: list[Arguments] = []
_compiled: set[Any] = set()


def compile_with_the_next(call: Arguments) -> None:
    _waiting.append(call)


def compile_layers(builder: Any, names: list[str]) -> None:
    """Most layers are alike, and vLLM makes its metadata builders more than once."""
    layers = builder.vllm_config.compilation_config.static_forward_context
    calls = (call for name in names for call in layers[name].impl.calls(layers[name], builder))
    new = {look: call for call in (*_waiting, *calls) if (look := _look(call)) not in _compiled}
    _waiting.clear()
    if new:
        in_vllms_mode(precompile)(*new.values())
    _compiled.update(new)


def decoding_len(config: VllmConfig) -> int:
    """The most queries of a sequence that is past its prompt. Some drafters add a second query a draft."""
    return 1 + 2 * config.num_speculative_tokens


def pages(config: VllmConfig, spec: Any, kv_heads: int, row: int) -> Tensor:
    count = cdiv(config.model_config.max_model_len, spec.block_size)
    return _meta(count, spec.block_size, kv_heads, row, dtype=spec.dtype)


def cached(
    config: VllmConfig, dtype: torch.dtype, heads: int, k: Pages, v: Pages, options: Arguments
) -> list[Arguments]:
    """A mixed step, a decoding step, one sequence's prefill, and perhaps a step with images."""
    tokens, batch = _limits(config)

    def over_cache(count: int, *q_shape: int) -> Arguments:
        table = _meta(count, k.shape[0])
        q = _meta(*q_shape, heads, k.shape[-1], dtype=dtype)
        return dict(q=q, k=Paged(k, table), v=Paged(v, table), kv_lens=_meta(count), **_on_meta(options))

    longest = {"max_q_len": rounded(tokens), "max_kv_len": rounded(config.model_config.max_model_len)}
    mixed = over_cache(batch, tokens) | {"cu_seqlens_q": _meta(batch + 1), **longest}
    calls = [mixed, over_cache(batch, batch, 1 + config.num_speculative_tokens), over_cache(1, 1, tokens)]
    if config.model_config.is_mm_prefix_lm:
        calls.append(mixed | {"causal": _meta(batch, dtype=torch.bool)})
    return calls


def packed(
    config: VllmConfig,
    dtype: torch.dtype,
    heads: int,
    kv_heads: int,
    dim: int,
    v_dim: int,
    options: Arguments,
) -> Arguments:
    tokens, batch = _limits(config)
    return dict(
        q=_meta(tokens, heads, dim, dtype=dtype), k=_meta(tokens, kv_heads, dim, dtype=dtype),
        v=_meta(tokens, kv_heads, v_dim, dtype=dtype), cu_seqlens_q=_meta(batch + 1),
        max_q_len=rounded(tokens), max_kv_len=rounded(tokens), **_on_meta(options),
    )  # fmt: skip


def _limits(config: VllmConfig) -> tuple[int, int]:
    return config.scheduler_config.max_num_batched_tokens, config.scheduler_config.max_num_seqs


def _meta(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _on_meta(options: Arguments) -> Arguments:
    return {name: x.to("meta") if isinstance(x, Tensor) else x for name, x in options.items()}


def _look(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, Paged | Quantized):
        return _look(vars(value))
    return tuple((name, _look(x)) for name, x in value.items()) if isinstance(value, dict) else value
