"""Small models for vLLM, with the files that it reads beside their weights. Nothing is downloaded."""

import re
from functools import partial

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

VOCABULARY = 256
FIRST_WORD = 16  # the special tokens come first
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GEMMA_TOKENS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
QWEN_TOKENS = {
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
}


def llama(**changes):
    return transformers.LlamaConfig(**TEXT | {"head_dim": 40} | changes)


def gemma2():
    """A window on every other layer, a softcap, and a scale that is not the usual one."""
    return transformers.Gemma2Config(
        **TEXT, head_dim=32, sliding_window=20, attn_logit_softcapping=2.0, query_pre_attn_scalar=12
    )


def bloom():
    """ALiBi, on a count of heads that is no power of two."""
    return transformers.BloomConfig(vocab_size=VOCABULARY, hidden_size=96, n_layer=2, n_head=6)


def gpt_oss():
    """Sinks."""
    return transformers.GptOssConfig(
        **TEXT | {"max_position_embeddings": 131072}, head_dim=64, sliding_window=20, num_local_experts=2,
        num_experts_per_tok=2,
    )  # fmt: skip


LATENT = {
    "num_attention_heads": 20,
    "num_key_value_heads": 20,
    "q_lora_rank": 32,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
}


def glm_flash():
    """GLM 4.7 Flash's attention. Every token takes both experts, so no rounding changes its route."""
    return transformers.Glm4MoeLiteConfig(
        **TEXT | LATENT, n_routed_experts=2, num_experts_per_tok=2, moe_intermediate_size=32,
        first_k_dense_replace=1,
    )  # fmt: skip


def dense_latent(**changes):
    """The same attention, in a model that needs no experts."""
    sizes = TEXT | LATENT | changes
    return transformers.DeepseekV3Config(**sizes, first_k_dense_replace=sizes["num_hidden_layers"])


def bert():
    return transformers.ModernBertConfig(
        **TEXT | {"num_key_value_heads": 4}, local_attention=16, cls_token_id=1, sep_token_id=2
    )


def gemma3():
    """A tower of head 72 over whole images, whose 16 tokens see one another in the decoder."""
    tower = {
        "hidden_size": 144,
        "num_attention_heads": 2,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "image_size": 64,
        "patch_size": 8,
        "vision_use_head": False,
    }
    text = TEXT | {
        "head_dim": 32,
        "sliding_window": 20,
        "layer_types": ["sliding_attention", "full_attention"],
    }
    return transformers.Gemma3Config(
        text_config=text | {"query_pre_attn_scalar": 32}, vision_config=tower, mm_tokens_per_image=16,
        boi_token_index=4, eoi_token_index=5, image_token_index=6,
    )  # fmt: skip


def qwen3_vl(text=None, tower=None):
    """A tower of head 72 over packed images."""
    text = TEXT | {"head_dim": 64} | (text or {})
    pairs = text["head_dim"] // 2
    sections = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections, "mrope_interleaved": True}
    tower = {"hidden_size": 144, "num_heads": 2, "intermediate_size": 64, "depth": 2} | (tower or {})
    return transformers.Qwen3VLConfig(
        text_config=text | {"rope_parameters": rope},
        vision_config=tower | {"out_hidden_size": text["hidden_size"], "deepstack_visual_indexes": [0]},
        vision_start_token_id=4, vision_end_token_id=5, image_token_id=6, video_token_id=7,
    )  # fmt: skip


def processor_for(config):
    if config.model_type == "gemma3":
        images = transformers.Gemma3ImageProcessor(size={"height": 64, "width": 64})
        return transformers.Gemma3Processor(images, _tokenizer(GEMMA_TOKENS), image_seq_length=16)
    if config.model_type == "qwen3_vl":
        cuts = {"patch_size": 16, "size": {"shortest_edge": 32**2, "longest_edge": 2048**2}}
        images, videos = (
            transformers.Qwen2VLImageProcessor(**cuts),
            transformers.Qwen3VLVideoProcessor(**cuts),
        )
        return transformers.Qwen3VLProcessor(images, _tokenizer(QWEN_TOKENS), videos)
    return _tokenizer({})


def _tokenizer(special):
    """Token n is the word `wn`."""
    names = ["<pad>", "<bos>", "<eos>", "<unk>", *special.values(), *("\n" * n for n in range(1, 5))]
    names += [f"w{n}" for n in range(len(names), VOCABULARY)]
    words = Tokenizer(models.WordLevel({name: n for n, name in enumerate(names)}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Split(" ", "removed")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", bos_token="<bos>", eos_token="<eos>", unk_token="<unk>",
        extra_special_tokens=special,
    )  # fmt: skip


def save(config, folder):
    """Saves all but the weights, and returns the model's class."""
    kinds = ("MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING", "MODEL_FOR_CAUSAL_LM_MAPPING", "MODEL_MAPPING")
    mappings = [getattr(transformers, kind) for kind in kinds]
    model_class = next(mapping[type(config)] for mapping in mappings if type(config) in mapping)
    config.architectures = [model_class.__name__]
    config.save_pretrained(folder)
    processor_for(config).save_pretrained(folder)
    return model_class


def save_weights(model, folder):
    model.save_pretrained(folder)
    # vLLM knows Gemma 3's tower by the names in the published checkpoints.
    file = f"{folder}/model.safetensors"
    rename = partial(re.sub, r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.")
    save_file({rename(name): x.clone() for name, x in load_file(file).items()}, file)


@torch.no_grad()
def randomize(model):
    """The usual small weights make attention a plain mean, which hides a wrong mask or scale."""
    for name, weight in sorted(model.named_parameters()):
        generator = torch.Generator(weight.device).manual_seed(sum(name.encode()))
        values = torch.randn(weight.shape, generator=generator, device=weight.device)
        if "sinks" in name:
            weight.copy_(3 + values)
        elif weight.ndim > 1:
            inputs = weight.shape[1] if "experts" in name else weight[0].numel()
            weight.copy_(values * 1.3 * inputs**-0.5)
            if "lm_head" in name:  # an answer that held an image's token would be read as having an image
                weight[:FIRST_WORD] = 0
        else:
            weight.copy_(0.1 * values + ("norm" in name and name.endswith("weight")))


def tokens(length, seed=0):
    return np.random.default_rng((length, seed)).integers(FIRST_WORD, VOCABULARY, length).tolist()


def picture(height, width, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def image_marker(model_type):
    """What stands for an image in a prompt."""
    if model_type == "gemma3":
        return GEMMA_TOKENS["boi_token"]
    return "".join(QWEN_TOKENS[name] for name in ("vision_start_token", "image_token", "vision_end_token"))


def words(length, seed=0):
    return " ".join(f"w{token}" for token in tokens(length, seed))
