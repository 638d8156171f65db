"""A batch's cu_seq_lens apply to the tokens that they describe, and to no others."""

import pytest
import torch
import transformers as hf
from architectures import SMALL, decoder, distance
from machine import DEVICE
from sweep import runnable

from anyhead.transformers import apply


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def flattened(*rows):
    batch = hf.DataCollatorWithFlattening(return_flash_attn_kwargs=True)([{"input_ids": x} for x in rows])
    return {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in batch.items() if name != "labels"}


def some_rows(*lengths):
    return [torch.randint(3, 20, (length,)).tolist() for length in lengths]


def one_by_one(model, rows):
    return torch.cat([model(torch.tensor([row], device=DEVICE))[0] for row in rows], 1)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_flattened_sequences_do_not_see_each_other(name, use_cache):
    model, rows = decoder(name), some_rows(4, 9)
    expected = one_by_one(model, rows)
    logits = apply(model)(**flattened(*rows), use_cache=use_cache).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_mask_that_only_repeats_the_boundaries_is_left_out(name, calls):
    apply(decoder(name))(**flattened(*some_rows(4, 29)), use_cache=False)
    assert calls and all(call.mask is None and call.packing is not None for call in calls)


def test_any_other_mask_is_joined_with_them_once_a_pass(calls):
    model, batch = decoder("llama"), flattened(*some_rows(4, 9))
    mask, tokens = torch.ones(1, 1, 13, 13, dtype=torch.bool, device=DEVICE).tril(), batch["input_ids"]
    mask[..., 6:, 5] = False
    for first in (4, 7):
        batch["cu_seq_lens_q"][1] = batch["cu_seq_lens_k"][1] = first
        owners = torch.arange(13, device=DEVICE) < first
        apart = torch.where(mask & (owners[:, None] == owners), 0, -torch.inf)
        model.set_attn_implementation("eager")
        expected = model(tokens, apart, batch["position_ids"]).logits
        calls.clear()
        assert distance(apply(model)(**batch, attention_mask=mask).logits, expected) < 1e-5
        assert len(calls) > 1 == len({call.mask.data_ptr() for call in calls})


@pytest.mark.parametrize("same_model", [True, False])
def test_padding_may_follow_the_last_sequence(same_model):
    model, rows = decoder("llama"), some_rows(4, 9)
    expected, batch = one_by_one(model, rows), flattened(*rows)
    batch |= {name: torch.nn.functional.pad(batch[name], (0, 3)) for name in ("input_ids", "position_ids")}
    assert distance(apply(model)(**batch).logits[:, :13], expected) < 1e-5
    batch["position_ids"] = torch.arange(16, device=DEVICE)[None]  # as after three tokens of a soft prompt
    with pytest.raises(ValueError, match="16 queries and 16 keys, not 13 and 13"):
        (model if same_model else apply(decoder("llama")))(**batch)


@pytest.mark.parametrize("how", ["apply", "by name", "compiled"])
def test_a_tower_keeps_its_own_windows(how):
    model, inputs = runnable(hf.Qwen2VLModel, DEVICE)
    tower, images = model.visual, (inputs["pixel_values"], inputs["image_grid_thw"])
    expected = tower(*images).last_hidden_state
    text = {name: x for name, x in flattened(*some_rows(7, 9)).items() if not name.endswith("_ids")}
    apply(tower)
    if how == "by name":
        tower.set_attn_implementation("anyhead")
    if how == "compiled":
        tower.blocks[0].compile(backend="aot_eager", fullgraph=True)
    assert distance(tower(*images, **text).last_hidden_state, expected) < 1e-5


@pytest.mark.parametrize("how", ["loaded", "switched"])
def test_a_model_that_names_the_backend_packs_as_after_apply(how, calls):
    model, inputs = runnable(hf.Qwen2VLModel, DEVICE)
    if how == "loaded":
        model = hf.AutoModel.from_config(model.config, attn_implementation="anyhead").to(DEVICE)
    else:
        model.set_attn_implementation("anyhead")
    model.visual(inputs["pixel_values"], inputs["image_grid_thw"])
    assert [call.packing is not None for call in calls] == [True] * len(model.visual.blocks)


def test_an_encoders_flattened_sequences():
    model, rows = runnable(hf.BertModel, DEVICE)[0], some_rows(4, 9)
    expected, batch = one_by_one(model, rows), flattened(*rows)
    assert distance(apply(model)(**batch)[0], expected) < 1e-5
    # Given a mask, transformers makes none from the positions, and only the boundaries keep the two apart.
    assert distance(model(**batch, attention_mask=torch.ones_like(batch["input_ids"]))[0], expected) < 1e-5


@pytest.mark.parametrize("lengths", [(20, 20), (16, 18)], ids=["more tokens", "as many tokens as patches"])
def test_the_texts_boundaries_do_not_reach_a_tower(lengths):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = hf.CLIPVisionConfig(**sizes, image_size=32, patch_size=8, initializer_factor=3.0)
    config = hf.LlavaConfig(vision_config=vision, text_config=hf.LlamaConfig(**SMALL), image_token_index=95)
    model, images = hf.LlavaModel(config).eval().to(DEVICE), torch.randn(2, 3, 32, 32, device=DEVICE)
    rows = [[95] * 16 + row[16:] for row in some_rows(*lengths)]
    apart = [
        model(torch.tensor([row], device=DEVICE), x[None])[0] for row, x in zip(rows, images, strict=True)
    ]
    assert distance(apply(model)(**flattened(*rows), pixel_values=images)[0], torch.cat(apart, 1)) < 1e-5


def test_cross_attention_refuses_them_though_the_lengths_agree():
    model, batch = apply(runnable(hf.BartModel, DEVICE)[0]), flattened(*some_rows(4, 9))
    del batch["position_ids"]
    with pytest.raises(ValueError, match=r"cu_seq_lens_q.*BartAttention attends to other tokens"):
        model(**batch, decoder_input_ids=batch["input_ids"])


def test_keys_from_a_cache_are_not_described():
    model, batch = apply(decoder("llama")), flattened(*some_rows(4, 9))
    cache = model(batch["input_ids"][:, :5]).past_key_values
    with pytest.raises(ValueError, match="LlamaAttention has 13 queries and 18 keys, not 13 and 13"):
        model(**batch, past_key_values=cache)


@pytest.mark.parametrize("at_front", [False, True])
def test_a_layer_that_adds_keys_goes_by_a_mask_that_keeps_the_sequences_apart(at_front):
    q, k, v = (torch.randn(1, 2, length, 16, device=DEVICE) for length in (7, 10, 10))
    starts, owners = torch.tensor([0, 3, 7], device=DEVICE), torch.arange(7, device=DEVICE) < 3
    parts = [owners[:, None] == owners, torch.ones(7, 3, dtype=torch.bool, device=DEVICE)]
    mask = torch.cat(parts[::-1] if at_front else parts, 1)[None, None]
    layer = apply(decoder("llama")).model.layers[0].self_attn

    def attend(mask):
        backend = hf.AttentionInterface()["anyhead"]
        return backend(layer, q, k, v, mask, cu_seq_lens_q=starts, cu_seq_lens_k=starts)[0].transpose(1, 2)

    exact = (q.double() @ k.double().mT / 4).where(mask, -torch.inf).softmax(-1) @ v.double()
    assert distance(attend(mask), exact) < 1e-5
    with pytest.raises(ValueError, match="7 queries and 10 keys"):
        attend(torch.ones_like(mask))


def test_compiled_code_gives_nan_for_boundaries_that_do_not_fit():
    torch.compiler.reset()
    model, rows = apply(decoder("llama")), some_rows(4, 9)
    compiled, batch = torch.compile(model, backend="aot_eager", fullgraph=True), flattened(*rows)
    assert distance(compiled(**batch).logits, one_by_one(model, rows)) < 1e-5
    batch["cu_seq_lens_q"][-1] = batch["cu_seq_lens_k"][-1] = 11
    del batch["position_ids"]  # or the last two would be padding
    assert compiled(**batch).logits.isnan().all()
