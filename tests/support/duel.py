"""Times versions of anyhead or of Triton in turns: python tests/support/duel.py PATH PATH... [--rows NAME...]

Each PATH is a PYTHONPATH, such as `src` or `other/src:.venv/tritons/3.9.0`. A process for each checks a row's
result against float64, and holds its CUDA graph. The figures are speeds, as median shares of the first's.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from importlib.util import find_spec

TURNS = 9
# Kinds that the benchmark lacks: batch, query and KV heads, queries, keys, head size, and whether causal.
MORE_ROWS = {
    "cross-d40": (8, 8, 8, 4096, 77, 40, False),
    "short-d160": (8, 8, 8, 1024, 1024, 160, False),
    "causal-d64": (2, 14, 2, 3001, 3001, 64, True),
}


def serve():
    """Answers each line of input with one of output."""
    import torch

    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    bench = "anyhead._tools.bench" if find_spec("anyhead._tools") else "anyhead._bench"  # as in 0.1.0
    rows, inputs, training = (import_module(f"{bench}.{name}") for name in ("rows", "inputs", "training"))
    known = {row.name: row for row in rows.scoreboard()}
    for name, (*sizes, dim, causal) in MORE_ROWS.items():
        known[name] = rows.Row(name, "more", *sizes, dim, dim, causal=causal)

    def checked_calls(row):
        if not row.backward:
            made = inputs.make_inputs(row, torch.float16, torch.device("cuda"))
            made.exact().checked_error(made.attend(*made.stored[0]))
            return [partial(made.attend, *made.stored[i % len(made.stored)]) for i in range(16)]
        step = training.step_of(row, torch.float16, torch.device("cuda"))
        assert step.error_of(step.ours(0.0)) <= training.LIMITS[torch.float16], f"{row.name} is wrong"
        return step.calls(step.ours(row.dropout))[:1] * 4

    print(json.dumps([*known]), file=answers)
    for name in map(str.strip, sys.stdin):
        if name:
            calls = graph = None
            torch.cuda.empty_cache()
            calls, graph = checked_calls(known[name]), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                for call in calls:
                    call()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # another process has had the GPU
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        print(start.elapsed_time(end) * 1e3 / len(calls), file=answers)


class Rival:
    def __init__(self, path):
        self.path, pipe = path, subprocess.PIPE
        self.process = subprocess.Popen(
            [sys.executable, __file__],
            stdin=pipe,
            stdout=pipe,
            text=True,
            env=os.environ | {"PYTHONPATH": path},
        )
        self.rows = self.answer()

    def answer(self):
        return json.loads(self.process.stdout.readline() or sys.exit(f"{self.path} failed; see above"))

    def microseconds(self, new_row=""):
        print(new_row, file=self.process.stdin, flush=True)
        return self.answer()


def compile_ahead(path, names):
    rival = Rival(path)
    for name in names:
        rival.microseconds(name)
    rival.process.communicate()


def main(paths, names):
    with ThreadPoolExecutor(max(os.cpu_count(), len(paths))) as threads:
        rivals = [*threads.map(Rival, paths)]
        names, shares = names or rivals[0].rows, -(-os.cpu_count() // len(paths))
        lists = [(path, names[i::shares]) for path in paths for i in range(min(shares, len(names)))]
        for task in [threads.submit(compile_ahead, *given) for given in lists]:
            task.result()
    for name in names:
        times = {rival: [] for rival in rivals}
        for rival in rivals:
            rival.microseconds(name)
        for turn in range(TURNS):
            for rival in rivals[:: 1 if turn % 2 else -1]:
                times[rival].append(rival.microseconds())
        first, *others = times.values()
        speeds = [statistics.median(a / b for a, b in zip(first, other, strict=True)) for other in others]
        print(f"{name:24}{statistics.median(first):9.1f} µs", *(f"{x:.3f}" for x in speeds), flush=True)


if __name__ == "__main__" and sys.argv[1:]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+")
    parser.add_argument("--rows", nargs="+", dest="names")
    main(**vars(parser.parse_args()))
elif __name__ == "__main__":
    serve()
