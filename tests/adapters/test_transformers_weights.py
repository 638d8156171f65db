"""output_attentions gives the weights of eager attention."""

import pytest
import torch
import transformers as hf
from architectures import DECODERS, LATENT_DECODERS, decoder, distance, prompts
from machine import DEVICE

import anyhead
from anyhead.transformers import QuantizedCache, apply


def gpt2(**settings):
    config = hf.GPT2Config(
        vocab_size=96, n_embd=64, n_layer=2, n_head=2, initializer_range=0.2, bos_token_id=1, eos_token_id=2,
        **{"attn_implementation": "eager"} | settings,
    )  # fmt: skip
    return hf.GPT2Model(config).eval().to(DEVICE)


def weights_of(model, inputs, **settings):
    """Of the queries that are not padding."""
    weights = torch.stack(model(**inputs, **settings).attentions)
    return weights.permute(1, 3, 0, 2, 4)[inputs["attention_mask"].bool()]


@torch.no_grad()
@pytest.mark.parametrize("batch", [1, 2], ids=["no mask", "padded"])
@pytest.mark.parametrize("name", ["gpt2", *DECODERS])
def test_weights_by_argument(name, batch):
    model, inputs = gpt2() if name == "gpt2" else decoder(name), {k: x[:batch] for k, x in prompts().items()}
    expected = weights_of(model, inputs, output_attentions=True)
    apply(model, latent=name in LATENT_DECODERS)
    assert distance(weights_of(model, inputs, output_attentions=True), expected) < 1e-4
    assert torch.equal(model(**inputs, output_attentions=True)[0], model(**inputs)[0])


@torch.no_grad()
@pytest.mark.parametrize("when", ["before apply", "after apply", "as it loads"])
def test_weights_by_config(when, tmp_path):
    anyhead.transformers.register()
    model, inputs = gpt2(output_attentions=when == "before apply"), prompts()
    expected = weights_of(model, inputs, output_attentions=True)
    apply(model).save_pretrained(tmp_path)
    if when == "after apply":
        model.config.output_attentions = True
    if when == "as it loads":
        model = hf.AutoModel.from_pretrained(tmp_path, attn_implementation="anyhead", output_attentions=True)
    assert distance(weights_of(model.to(DEVICE), inputs), expected) < 1e-4


@torch.no_grad()
def test_weights_from_a_quantised_cache_and_of_packed_sequences():
    model, tokens = decoder("llama"), prompts()["input_ids"][:1]
    apart = [model(x, output_attentions=True).attentions[1][0, 0] for x in tokens.split([4, 7], 1)]
    starts, cache = torch.tensor([0, 4, 11], device=DEVICE), QuantizedCache(apply(model).config, "q8_0")
    output = model(tokens, past_key_values=cache, cu_seq_lens_q=starts, output_attentions=True)
    assert distance(output.attentions[1][0, 0], torch.block_diag(*apart)) < 0.02


@pytest.mark.parametrize("checkpointed", [False, True])
def test_gradients_pass_through_the_weights_and_their_dropout(checkpointed):
    model, tokens = gpt2(attn_pdrop=0.3).train(), prompts()["input_ids"]
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def gradients():
        torch.manual_seed(1)
        output = model(tokens, output_attentions=True, use_cache=False)
        loss = output[0][..., 0].sum() + output.attentions[1].square().sum()
        return torch.autograd.grad(loss, [output.attentions[0], model.h[0].attn.c_attn.weight])

    expected = gradients()
    apply(model)
    assert max(map(distance, gradients(), expected)) < 1e-4
