"""What holds for the plan of any call on any GPU."""

from dataclasses import asdict
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from inputs import meta, plan_of
from routes import ROUTES
from strategies import calls, gpus

import anyhead
from anyhead._planning import fwd_decode, fwd_portable_fitting, fwd_sm80, planner, registry
from anyhead._planning.tables import table
from anyhead._planning.tables.rows import parsed
from anyhead._spec.chunks import even_part
from anyhead._spec.plan import MAX_SPLITS
from anyhead._spec.problem import describe


@given(calls(), gpus)
def test_every_call_has_a_plan_that_its_kernel_accepts(call, target):
    problem = describe(call)
    plan = planner.plan(problem, target)
    kernel = registry.kernel_of(plan)
    assert kernel.claims(problem, target) and kernel.refusal(problem, target) is None
    assert plan.reason and 1 <= plan.splits <= (MAX_SPLITS if not plan.balances else problem.kv_len)


@given(calls(), gpus)
def test_every_plan_fits_shared_memory(call, target):
    """By the planners' estimates, which the compile tests hold against the compiler's figures."""
    problem = describe(call)
    for family in ("mma", "turing", "tile"):
        if not planner.refusal(family, problem, target):
            plan = planner.plan(problem, target, family)
            if plan.kernel == "fwd_decode":
                assert fwd_decode.shared_bytes(plan.config, problem) <= target.shared_bytes
            elif plan.kernel == "fwd_sm80":
                room = target.shared_bytes_of(plan.config.programs_per_processor)
                assert fwd_sm80.shared_bytes(plan.config, problem, plan.multiply.in_fp32) <= room
            else:
                assert (
                    fwd_portable_fitting.shared_bytes(plan.config, problem, plan.multiply)
                    <= target.shared_bytes
                )


@given(calls(), gpus, st.sampled_from(planner.FAMILIES))
def test_a_forced_family_serves_or_says_why_not(call, target, family):
    problem = describe(call)
    if objection := planner.refusal(family, problem, target):
        with pytest.raises(ValueError) as refusal:
            planner.plan(problem, target, family)
        assert objection in str(refusal.value)
    else:
        assert planner.plan(problem, target, family).family == family


@given(
    st.integers(1, 64),
    st.integers(65, 20_000),
    st.integers(1, 20_000),
    st.sampled_from([40, 72, 96, 128, 256]),
    st.booleans(),
)
def test_stream_k_meets_neither_the_dynamic_scheduler_nor_splits(batch, q_len, kv_len, dim, causal):
    for keys in (kv_len, kv_len % 600 + 1):
        plan = plan_of(*meta(dim, q_len, keys, batch), causal=causal, target="sm_90")
        assert not (plan.uses_stream_k and (plan.schedules_dynamically or plan.splits > 1))


@given(calls(), calls(), gpus)
def test_an_invariant_plan_ignores_the_batch_and_the_lengths(call, other, target):
    problem, sizes = describe(call)._replace(batch_invariant=True), describe(other)
    resized = problem._replace(
        **{name: getattr(sizes, name) for name in ("batch", "tokens", "q_len", "kv_len", "capacity")}
    )
    plan, other_plan = planner.plan(problem, target), planner.plan(resized, target)
    if plan.kernel == other_plan.kernel == "fwd_sm90":  # only its steps bear on a row's bits
        assert plan.config.block_k == other_plan.config.block_k
        assert all(x.splits == 1 and not (x.uses_stream_k or x.scratch_keys) for x in (plan, other_plan))
    else:
        assert plan == other_plan


@given(calls(), gpus)
def test_the_tuners_row_is_read_as_it_was_written_and_serves_its_call(call, target):
    plan = planner.plan(describe(call), target)
    if plan.key:
        written = table.row_for(plan, "measured", "a test")
        assert parsed(asdict(written), target) == written and written.serves(written.family, plan.key)


def test_every_registered_kernel_has_a_folder_and_a_route():
    folders = {path.name for path in Path(anyhead.__file__).with_name("_kernels").glob("[fb]wd_*")}
    assert {kernel.name for kernel in (*registry.FORWARD, *registry.BACKWARD)} == folders
    assert {(x.name, x.family) for x in registry.FORWARD} <= {(x.kernel, x.family) for x in ROUTES.values()}


@given(st.integers(1, 5000), st.integers(1, 300))
def test_the_last_section_is_no_smaller_than_if_all_were_full(heads, most):
    size = even_part(heads, most)
    assert 1 <= size <= most
    assert (heads - 1) % size >= (heads - 1) % most


def test_no_head_is_left_to_start_alone():
    assert even_part(16, 3) == 2 and even_part(64, 9) == 8
