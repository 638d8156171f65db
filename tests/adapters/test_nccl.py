"""NCCL, with one rank on one card. Its transfers go from that rank to itself."""

import pytest
import torch
import torch.distributed as dist
from inputs import ints, qkv
from reference import assert_gradients_right, assert_right, reference

from anyhead._adapters.distributed import ring
from anyhead._api.dispatch import forward
from anyhead.distributed import ring_attention, sharded_attention, unshard


@pytest.fixture
def nccl(cuda, monkeypatch):
    """The last card, which is not the current one if there are several."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield torch.device("cuda", torch.cuda.device_count() - 1)
    dist.destroy_process_group()


def test_a_ring_of_packed_documents(nccl, monkeypatch):
    monkeypatch.setattr(ring.Ring, "is_alone", lambda self: False)
    spare, usual = [], forward.current_mode
    monkeypatch.setattr(forward, "current_mode", lambda: spare.append(usual().spare_processors) or usual())
    leaves, bounds = (
        dict(zip("qkv", qkv(nccl, 1500, 1500, 64, heads=4, kv_heads=2), strict=True)),
        [0, 400, 1300, 1500],
    )
    document = torch.bucketize(torch.arange(1500), torch.tensor(bounds), right=True).to(nccl)

    def ours(**x):
        return [unshard(ring_attention(**x, causal=True, cu_seqlens=ints(nccl, bounds), spare_sms=20))]

    def plainly(**x):
        return reference(**x, causal=True, mask=document[:, None] == document)

    assert_gradients_right(ours, plainly, leaves, [torch.randn_like(leaves["q"])])
    assert set(spare) == {20}


def test_sharded_decoding_fits_a_graph(nccl):
    q, k, v = qkv(nccl, 2, 1001, 64, heads=4, kv_heads=2)
    with torch.cuda.device(nccl):
        sharded_attention(q, k, v, causal=True)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = sharded_attention(q, k, v, causal=True)
    q.normal_()
    graph.replay()
    assert_right(out, None, q, k, v, causal=True)
