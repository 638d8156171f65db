"""The programs in examples/, and the code in the README and the docs."""

import re

import pytest
import torch
from machine import DEVICE
from programs import ROOT, example
from reference import assert_right

import anyhead

CODE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if CODE.search(page.read_text("utf-8"))
]


def test_continuous_batching():
    program = example("continuous_batching")
    served = program.serve(DEVICE)
    assert {request: len(out) for request, (_, out) in served.items()} == {
        "a": 36,
        "b": 27,
        "c": 49,
        "d": 25,
        "e": 4,
    }
    for projections, out in served.values():
        q, k, v = projections[None].split([program.Q_HEADS, program.KV_HEADS, program.KV_HEADS], 2)
        assert_right(
            out[None], None, q, anyhead.quantize(k, "q8_0"), anyhead.quantize(v, "q8_0"), causal=True
        )


def test_tree_decoding_equals_decoding_each_path():
    program = example("tree_decoding")
    prompts, q, drafts, out = program.speculate(DEVICE)
    for sequence, prompt in enumerate(prompts):
        for node in range(len(program.PARENTS)):
            path = [node]
            while (parent := program.PARENTS[path[0]]) is not None:
                path.insert(0, parent)
            k = torch.cat([prompt, drafts[sequence, path]])[None]
            assert_right(
                out[None, None, sequence, node], None, q[None, None, sequence, node], k, k[..., :512]
            )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_in_the_docs_runs(page):
    """A page's blocks share their names, and carry their own assertions."""
    with torch.device(DEVICE):
        exec(compile("\n".join(CODE.findall(page.read_text("utf-8"))), str(page), "exec"), {})
