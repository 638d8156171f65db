"""Sequences that are spread over the ranks of a `torch.distributed` process group."""

from anyhead._distributed.decoding import sharded_attention
from anyhead._distributed.layout import shard, unshard
from anyhead._distributed.ring import ring_attention

__all__ = ["ring_attention", "shard", "sharded_attention", "unshard"]
