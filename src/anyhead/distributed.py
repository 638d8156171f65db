"""Sequences that are spread over the ranks of a `torch.distributed` process group."""

from anyhead._adapters.distributed.decoding import sharded_attention
from anyhead._adapters.distributed.layout import shard, unshard
from anyhead._adapters.distributed.ring import ring_attention

__all__ = ["ring_attention", "shard", "sharded_attention", "unshard"]
