"""Runs many random calls against float64, in several processes: python tests/support/differential.py COUNT

On a GPU, the families take turns with the planner. With TRITON_INTERPRET=1 and a --family, every access to
memory is checked too.
"""

import argparse
import multiprocessing
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext
from functools import partial
from unittest.mock import patch

import torch
from bounds import checked_accesses, poisoned_allocations
from interpreting import prepare_the_interpreter
from random_calls import CASES_OF_A_KIND, Case, check_case

import anyhead
from anyhead._api.dispatch import fallback, forward

MOST_SCORES = {"cuda": 2**24, "cpu": 2**19, "interpreter": 2**15}  # bounds the reference's time and memory
TURNS = [None, "hopper", None, "hopper", "turing", "hopper", None, "hopper", "tile", "hopper"]  # of the kinds


def check_on(case, family):
    """On the family if it can serve the case, and otherwise as planned."""
    with anyhead.use_kernel(family) if family else nullcontext():
        try:
            return check_case(case)
        except ValueError as refusal:
            if "cannot serve this call" not in str(refusal):
                raise
    check_case(case)


def give_up_nothing(target, plain, failure):
    raise failure


def failures_of(numbers, family=None):
    """What went wrong with each case that failed, by its number, and how many calls each kernel served."""
    is_interpreted = family in ("mma", "tile") and os.environ.get("TRITON_INTERPRET") == "1"
    device = "cuda" if torch.cuda.is_available() and family != "cpu" and not is_interpreted else "cpu"
    failures, kernels = {}, Counter()

    def counting(call, before, overwritten, plan, usual=forward._execute):
        kernels[f"{plan.family} {type(plan.config).__name__}" if plan.config else plan.family] += 1
        return usual(call, before, overwritten, plan)

    with ExitStack() as stack:
        stack.enter_context(patch.object(forward, "_execute", counting))
        stack.enter_context(patch.object(fallback, "_give_up", give_up_nothing))
        stack.enter_context(poisoned_allocations())
        if family:
            stack.enter_context(anyhead.use_kernel(family))
        if is_interpreted:
            prepare_the_interpreter()
            stack.enter_context(checked_accesses())
        for number in numbers:
            case = Case(number, device, MOST_SCORES["interpreter" if is_interpreted else device])
            turn = TURNS[number // CASES_OF_A_KIND % len(TURNS)]
            try:
                check_on(case, turn if device == "cuda" and not family else None)
            except Exception as failure:
                failures[number] = (
                    f"case {number}: {case}\n    {type(failure).__name__}: {str(failure)[-300:]}"
                )
    if device == "cuda":
        torch.cuda.empty_cache()  # the processes share the card
    return failures, kernels


def report(failures):
    """Prints them at once, since a long run may be cut short, and gives their count."""
    for failure in failures:
        print(failure, flush=True)
    return len(failures)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first case's number")
    parser.add_argument("--step", type=int, default=1, help=f"{CASES_OF_A_KIND} gives each case a new kind")
    parser.add_argument("--family", choices=["mma", "tile", "cpu"])
    args = parser.parse_args()
    numbers = range(args.first, args.first + args.count * args.step, args.step)
    groups = [numbers[first : first + CASES_OF_A_KIND] for first in range(0, args.count, CASES_OF_A_KIND)]
    failed, kernels, crowded = 0, Counter(), []
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(os.cpu_count(), 16), spawn, torch.set_num_threads, (1,)) as pool:
        for failures, used in pool.map(partial(failures_of, family=args.family), groups):
            kernels += used
            # Several large references at once can fill the card, so those cases run again alone.
            crowded += [number for number, failure in failures.items() if "OutOfMemoryError" in failure]
            failed += report([failure for number, failure in failures.items() if number not in crowded])
    failed += report(failures_of(crowded, args.family)[0].values())
    print(f"{args.count - failed} passed, {failed} failed; calls that were planned: {dict(kernels)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
