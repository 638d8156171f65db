"""A ComfyUI node that runs a model's attention on anyhead. Copy this folder to custom_nodes/anyhead_node."""

from functools import partial

import torch

import anyhead

PRECISIONS = {"as the model": None, "8bit": "8bit"}


def attend(
    precision, usual, q, k, v, heads, mask=None, attn_precision=None, skip_reshape=False,
    skip_output_reshape=False, **others,
):  # fmt: skip
    """ComfyUI's convention: (batch, seq, heads × dim), or with `skip_reshape` (batch, heads, seq, dim).

    `attn_precision` asks for scores in fp32, which they always are. `others` is what the model hands down.
    """
    if not (q.is_cuda or q.is_cpu):
        raise ValueError(f"the model is on {q.device}, where anyhead has no kernel; bypass the anyhead node")
    if skip_reshape:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    else:
        q = q.unflatten(2, (heads, -1))
        k = k.unflatten(2, (-1, q.shape[3]))
        v = v.unflatten(2, (k.shape[2], -1))
    k, v = (x.expand(len(q), -1, -1, -1) for x in (k, v))
    if mask is not None and mask.ndim == 3:  # its first axis is the batch
        mask = mask[:, None]
    learns = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    is_exact = learns or not others.get("low_precision_attention", True)  # some layers cannot bear 8 bits
    out = anyhead.attention(
        q, k, v, mask=mask, scale=others.get("scale"), precision=None if is_exact else precision
    )
    return out.transpose(1, 2) if skip_output_reshape else out.flatten(2)


class AnyheadAttention:
    CATEGORY = "model_patches"
    DESCRIPTION = "Runs the model's attention on anyhead. 8bit is faster for video, with about 4% of error."
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "precision": (list(PRECISIONS),)}}

    def patch(self, model, precision):
        patched = model.clone()
        options = patched.model_options.setdefault("transformer_options", {})
        options["optimized_attention_override"] = partial(attend, PRECISIONS[precision])
        return (patched,)


NODE_CLASS_MAPPINGS = {"AnyheadAttention": AnyheadAttention}
NODE_DISPLAY_NAME_MAPPINGS = {"AnyheadAttention": "anyhead attention"}
