"""The backward pass through selected keys, in plain Triton.

    bwd_selected_rows   each row's statistics, from a pass of its own over the list; and the bounds
    bwd_selected        dQ; and the terms of dK and dV, which it adds to their sums
    bwd_selected_round  dK and dV from those sums

Many programs add to one key, in any order. So the sums are 64-bit integers, whose order does not show. Their
unit follows from a bound on the terms of that sequence and KV head.
"""
