"""Small random-weight models, at their real head sizes, and how they are compared with eager attention."""

from unittest.mock import patch

import torch
import transformers as hf
from machine import DEVICE

import anyhead

SMALL = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
WINDOWED = SMALL | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = SMALL | {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 16,
    "moe_intermediate_size": 8,
    "n_routed_experts": 4,
    "num_experts_per_tok": 4,  # so that rounding cannot change which experts are chosen
    "n_group": 1,
    "topk_group": 1,
}

DECODERS = {
    "llama": lambda: hf.LlamaConfig(**SMALL, head_dim=128),
    "mistral": lambda: hf.MistralConfig(**SMALL, head_dim=128, sliding_window=6),
    "gemma2": lambda: hf.Gemma2Config(**WINDOWED, head_dim=256, attn_logit_softcapping=1.0),
    "gemma3": lambda: hf.Gemma3TextConfig(**WINDOWED, head_dim=256),
    "gemma4": lambda: hf.Gemma4TextConfig(
        **WINDOWED | {"num_hidden_layers": 4, "layer_types": WINDOWED["layer_types"] * 2},
        head_dim=256,
        global_head_dim=512,
        num_kv_shared_layers=2,
        vocab_size_per_layer_input=96,
        hidden_size_per_layer_input=8,
    ),
    "gpt-oss": lambda: hf.GptOssConfig(**WINDOWED, head_dim=64, num_local_experts=2, num_experts_per_tok=2),
    "glm-4.7-flash": lambda: hf.Glm4MoeLiteConfig(
        **LATENT | {"num_attention_heads": 20, "num_key_value_heads": 20},
        qk_nope_head_dim=192,
        v_head_dim=256,
    ),
    "deepseek-v2": lambda: hf.DeepseekV2Config(**LATENT | {"num_key_value_heads": 4, "q_lora_rank": None}),
    "deepseek-v3": lambda: hf.DeepseekV3Config(**LATENT | {"num_key_value_heads": 4}),
    "deepseek-v3.2": lambda: hf.DeepseekV32Config(**LATENT | {"num_key_value_heads": 4}, index_topk=5),
}
LATENT_DECODERS = [name for name in DECODERS if name.startswith(("glm", "deepseek"))]


def decoder(name, **changes):
    config = DECODERS[name]()
    config.update(changes)
    model = hf.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    for weight_name, weight in model.named_parameters():
        if name == "gemma4" and "q_norm" in weight_name:
            weight.data /= 8  # it has no other scale for its scores
    return model.to(DEVICE).eval()


def prompts(side="left", length=11):
    """Two, of which the second is padded."""
    mask = torch.arange(length, device=DEVICE) < torch.tensor([[length], [length - 4]], device=DEVICE)
    mask = mask.flip(1) if side == "left" else mask
    return {
        "input_ids": torch.randint(2, 96, (2, length), device=DEVICE) * mask,
        "attention_mask": mask.long(),
    }


def logits_in_steps(model, cache, input_ids, attention_mask):
    """A prefill, a second chunk, and single tokens; at the positions that are not padding."""
    positions, steps = (attention_mask.cumsum(1) - 1).clamp(min=0), []
    for start, end in [(0, 5), (5, 9), (9, 10), (10, 11)]:
        given = {"attention_mask": attention_mask[:, :end], "position_ids": positions[:, start:end]}
        steps.append(model(input_ids[:, start:end], past_key_values=cache, use_cache=True, **given).logits)
    return torch.cat(steps, 1)[attention_mask.bool()]


def distance(found, expected):
    return float((found.double() - expected).norm() / expected.double().norm())


def assert_matches_eager(model, run, dtype=torch.float32, **how):
    """`run(dtype)` is at most twice as far from float64 as with eager attention in the same dtype."""

    def result(dtype):
        model.to(DEVICE, dtype)
        return run(dtype).double()

    model.to(dtype)  # all three start from the same rounded weights
    anyhead.transformers.apply(model, **how)
    ours = result(dtype)
    for part in model.modules():
        if isinstance(part, hf.PreTrainedModel):
            part.set_attn_implementation("eager")
    eager = result(dtype)
    with patch.object(
        torch.nn.functional, "softmax", lambda x, dim, dtype=None: x.softmax(dim)
    ):  # not in fp32
        exact = result(torch.float64)
    errors = [float((x - exact).norm() / exact.norm()) for x in (ours, eager)]
    print(f"{dtype}: {errors[0]:.1e} from float64 with anyhead, {errors[1]:.1e} with eager attention")
    assert errors[0] <= 2 * errors[1], errors
