"""The benchmark's peers that may not be installed."""

import sys
from dataclasses import replace

import pytest
import torch
from inputs import qkv
from reference import reference

from anyhead._tools.bench.peers import peers_for
from anyhead._tools.bench.rows import scoreboard

ROWS = {row.name: row for row in scoreboard()}
FORWARD_ONLY = """
import torch

def flash_attn_func(q, k, v, softmax_scale, causal, num_splits, qv=None):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if qv is not None:
        q, k = torch.cat([q, qv.transpose(1, 2)], 3), torch.cat([k, v], 3)
    options = {"is_causal": causal, "scale": softmax_scale, "enable_gqa": True}
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)
"""


@pytest.fixture
def fa3_for(tmp_path, monkeypatch):
    (tmp_path / "fa3_fwd_interface.py").write_text(FORWARD_ONLY)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "fa3_fwd_interface", raising=False)  # a real one may have been imported
    monkeypatch.setattr("anyhead._tools.bench.peers._FA3_BUILDS", ("no_such_build", "fa3_fwd_interface"))
    yield lambda row: [x for x in peers_for(row, None, torch.half, torch.device("cuda")) if x.name == "FA3"]
    sys.modules.pop("fa3_fwd_interface", None)


@pytest.mark.parametrize("name", ["encoder-d40", "prefill-d128", "mla-gqa20-q32"])
def test_flash_attention_3_gets_the_rows_work(fa3_for, name):
    row = ROWS[name]
    (peer,) = fa3_for(row)
    q, k, v = qkv("cpu", 9, 9, row.head_dim, row.v_dim, kv_heads=1, dtype=torch.float64)
    v = k[..., : row.v_dim] if row.v_in_k else v
    torch.testing.assert_close(peer.attend(q, k, v), reference(q, k, v, causal=peer.causal)[0])


def test_a_forward_only_build_is_no_peer_in_training(fa3_for):
    assert not fa3_for(replace(ROWS["encoder-d40"], backward=True))
