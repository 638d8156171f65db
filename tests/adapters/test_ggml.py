"""llama.cpp's operator. ANYHEAD_GGML_CASES names a case list to sample from, beside the cases made here."""

import math
import os
import random

import pytest
import torch
from ggml_cases import LIMIT, error_of, make_arguments, read_cases
from ggml_inputs import USUAL, arguments
from inputs import FORMATS

from anyhead import ggml


@pytest.mark.parametrize(
    "changes",
    [
        {"mask": 0, "permute": 1, "q_pad": 4},
        {"max_bias": 8, "sinks": 1, "softcap": 10},
        {"mask_fill": "per_head", "mask_heads": 2, "mask_batch": 2, "batch": 4, "max_bias": 8},
        {"mask_fill": "per_head", "mask_heads": 3, "q_len": 70, "max_bias": 8, "sinks": 1},
        {"mask_fill": "sparse", "n_kv_max": 40, "mask_batch": 2},
        {"mask_fill": "sparse", "n_kv_max": 40, "mask_heads": 2},
        {"mask_fill": "sparse", "n_kv_max": 40, "kv_len": 4500, "mask_batch": 2},
        {"mask_fill": "rows", "kv_rows": 1, "pool_rows": 300, "mask_batch": 2, "k_type": "q8_0"},
        {"head_dim": 576, "v_dim": 512, "v_in_k": 1, "kv_heads": 1, "gqa": 20, "q_range": 5},
        {"head_dim": 65, "v_dim": 67},
    ],
    ids=str,
)
def test_kinds_of_case(general_device, changes):
    assert error_of(arguments(general_device, **changes)) <= LIMIT


def test_many_queries_on_every_family(device):
    assert (
        error_of(arguments(device, q_len=70, mask_fill="per_head", mask_heads=2, max_bias=8, sinks=1))
        <= LIMIT
    )


@pytest.mark.parametrize("format", FORMATS)
def test_storage_types(general_device, format):
    case = {"head_dim": 128, "v_dim": 128, "k_type": format, "v_type": format, "batch": 1, "q_range": 5}
    assert error_of(arguments(general_device, **case)) <= LIMIT


def test_a_causal_mask_with_an_empty_row(general_device):
    given = arguments(general_device, sinks=1)
    given["mask"] = torch.full_like(given["mask"], -math.inf).triu(99)
    given["mask"][..., 0, :] = -math.inf
    assert error_of(given) <= LIMIT
    assert not ggml.flash_attn_ext(**given)[:, 0].any()


def test_a_broken_promise_drops_no_key(general_device):
    given = arguments(general_device, mask_fill="sparse", n_kv_max=40)
    given["mask"][..., 1, :] = 0
    assert error_of(given) <= LIMIT
    assert error_of(given | {"n_kv_max": 1}) <= LIMIT


def test_only_the_promised_keys_are_read(general_device):
    given = arguments(general_device, mask_fill="sparse", n_kv_max=40)
    expected, unseen = ggml.flash_attn_ext(**given), given["mask"][0, 0].isneginf().all(0)
    given["k"][:, :, unseen] = given["v"][:, :, unseen] = math.nan
    assert torch.equal(ggml.flash_attn_ext(**given), expected)


def test_a_case_list_is_read_or_refused_by_line(tmp_path):
    path, header, row = tmp_path / "cases.csv", ",".join(USUAL), ", ".join(map(str, USUAL.values()))
    path.write_text(f"{header}\n{row}\n")
    assert list(map(vars, read_cases(path))) == [USUAL]
    for text, message in [("", "no cases"), (f"{row}\nn/a{row[2:]}", "line 3: column head_dim is 'n/a'")]:
        path.write_text(f"{header}\n{text}")
        with pytest.raises(SystemExit, match=message):
            read_cases(path)


@pytest.mark.skipif("ANYHEAD_GGML_CASES" not in os.environ, reason="no case list is named")
def test_a_seeded_sample_of_a_case_list():
    random.seed(0)
    for case in random.sample(read_cases(os.environ["ANYHEAD_GGML_CASES"]), 120):
        assert error_of(make_arguments(case, "cpu")) <= LIMIT, case
