"""The backend's names. transformers branches on "flash", "sdpa" and "paged|" within a name."""

from typing import Any

NAME = "anyhead"
PAGED = "paged|anyhead"  # continuous batching, in the releases that look it up so
PACKING = "anyhead_flash"  # for towers alone, which hand packed windows only to such a name
MASKED = "anyhead_masked"  # for models that count on the masks of eager attention
NAMES = (NAME, PAGED, PACKING, MASKED)


def runs_on_anyhead(config: Any) -> bool:
    return config._attn_implementation in NAMES
