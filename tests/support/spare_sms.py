"""Times a ring's step beside a stand-in for its transfers: python tests/support/spare_sms.py

That kernel occupies some SMs, and spins for half the step's time. It starts with the step, or just after it.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from inputs import qkv
from triton.language.extra.cuda import globaltimer

import anyhead
from anyhead._api.dispatch import backward
from anyhead._api.dispatch.modes import Mode, in_mode
from anyhead._api.explanation import call_of
from anyhead._spec.gradients import Upstream
from anyhead._tools.bench.timing import device_name, microseconds

GPU, OCCUPIED, LAG_US = torch.device("cuda"), 8, 100


@triton.jit(do_not_specialize=["nanoseconds"])
def spin(nanoseconds):
    end = globaltimer() + nanoseconds.to(tl.int64)
    while globaltimer() < end:
        pass


def beside_a_transfer(step, us, is_late, side):
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        if is_late:
            spin[(1,)](1000 * LAG_US, num_warps=1)
        spin[(OCCUPIED,)](int(1000 * us), num_warps=32)
    step()
    torch.cuda.current_stream().wait_stream(side)


def main():
    q, k, v = qkv(GPU, 8192, 8192, 128, heads=32, kv_heads=8, dtype=torch.bfloat16, peak=1)
    out, lse = anyhead.attention(q, k, v, return_lse=True)
    call, upstream = (
        call_of(q, k, v, False, return_lse=True),
        Upstream(out, lse, out.clone().normal_(), None, False),
    )
    steps = {
        "forward": partial(anyhead.attention, q, k, v, return_lse=True),
        "backward": partial(backward.differentiate, call, upstream, None, False),
    }
    print(f"{device_name(GPU)}. Microseconds alone, and beside a transfer that starts first or second:")
    side = torch.cuda.Stream(priority=-1)
    for name, step in steps.items():
        half = microseconds([step], GPU, 2) / 2
        for spare in (0, OCCUPIED):
            ways = [step, *(partial(beside_a_transfer, step, half, late, side) for late in (False, True))]
            with in_mode(Mode(spare_processors=spare)):
                times = [microseconds([way], GPU, 2) for way in ways]
            print(f"{name:9} {spare} spare SMs", *(f"{us:7.0f}" for us in times), flush=True)


if __name__ == "__main__":
    main()
