"""llama.cpp's attention operator, in its own shapes."""

from anyhead._adapters.ggml.operator import flash_attn_ext

__all__ = ["flash_attn_ext"]
