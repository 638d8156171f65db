"""The backward pass for every call on every GPU, in plain Triton.

    bwd_preprocess         estimates each row's delta
    bwd_portable_dq        dQ, and the rows' statistics
    bwd_portable_dkv       dK and dV, in one pass or in two
    bwd_portable_dq        again, for the few tiles whose delta or unit proved too far off
    bwd_portable_dmask     an additive mask's gradient
    bwd_portable_dslopes   those of ALiBi's slopes
    bwd_portable_dcaptured those of the tensors that a `score_mod` captures

Where `bwd_sm90` makes a single pass, that and the launches in `finish` replace the second to the fourth.
Each launch reads what the earlier ones wrote; within a launch no program waits for another. Programs that
add to one element add integers, so the result is deterministic. Triton allocates the shared memory.
"""
