"""Every field of `ScoreOptions`: on each kernel, forward and backward, packed, and through the torch ops."""

import pytest
import torch
from inputs import ints, qkv
from machine import DEVICE
from reference import assert_right, check_gradients, reference
from score_options import DEFINITIONS, SAMPLES

import anyhead
from anyhead._spec.score_options import ScoreOptions

OPTIONS = pytest.mark.parametrize("name", ScoreOptions._fields)


def test_each_has_a_definition_and_a_sample():
    assert ScoreOptions._fields == (*DEFINITIONS,) == (*SAMPLES,)


@OPTIONS
def test_on_each_forward_kernel(route, name):
    q, k, v = route.inputs(144, batch=2)
    option = {name: SAMPLES[name](2, route.heads, q.device)}
    assert (reference(q, k, v, **option)[0] - reference(q, k, v)[0]).abs().max() > 0.1
    route.check(q, k, v, **option)


@OPTIONS
def test_gradients(general_device, name):
    check_gradients(*qkv(general_device, 20, 70, 16, batch=2), **{name: SAMPLES[name](2, 2, general_device)})


@OPTIONS
def test_packed_and_compiled(name):
    q, k, v = qkv(DEVICE, 9, 9, 16, batch=2)
    option = {name: SAMPLES[name](2, 2, DEVICE)}
    packed = [x.flatten(0, 1) for x in (q, k, v)]
    compiled = torch.compile(anyhead.varlen_attention, backend="aot_eager", fullgraph=True)
    out = compiled(*packed, ints(DEVICE, [0, 9, 18]), **option)
    assert_right(out.view_as(q), None, q, k, v, **option)


def test_the_ops_keep_the_arguments_that_exported_programs_hold():
    shared = (
        "q k k_format k_scale k_table v v_format v_scale v_table shares_table cu_seqlens_q cu_seqlens_k "
        "max_q_len max_kv_len return_lse scale causal left right q_offset q_offsets mask softcap "
        "alibi_slopes sinks kv_lens kv_indices dropout seed"
    )
    released = {
        "attention": f"{shared} family batch_invariant",
        "attention_backward": f"out lse out_grad lse_grad is_part of_mask family batch_invariant {shared}",
    }
    for name, arguments in released.items():
        schema = getattr(torch.ops.anyhead, name).default._schema
        assert [x.name for x in schema.arguments if not x.has_default_value()] == arguments.split()
