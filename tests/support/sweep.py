"""Holds each transformers architecture against eager attention: python tests/support/sweep.py [FAMILY ...]

Each case must match or be refused by name. The exit status is 1 if any does neither.
"""

import inspect
import sys
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from unittest.mock import patch

import torch
import transformers as hf
from small_models import classes_of, families, possible_inputs, small_models

import anyhead
from anyhead._adapters.transformers import running

MATCHES, REFUSED, NOT_BUILT, NO_ATTENTION = "matches", "refused", "not built", "no attention"
TOLERANCE = 2e-4
ROUNDED_TOLERANCE = 1e-2  # for a cache in fp16
# They take eager attention's additive mask for a boolean one, and so hide what should be seen.
EAGER_IS_WRONG = ("gemma4_audio", "nemotron_asr_streaming", "nemotron3_5_asr")


def results(model, inputs, real=None, of_weights=False):
    """The output's numbers. `real` marks the tokens that are not padding."""
    torch.manual_seed(0)
    output = model(**inputs)
    if isinstance(output, dict):
        # Eager attention may give weights unasked.
        output = [x for name, x in output.items() if ("attentions" in name) == of_weights]
    found = [
        x
        for item in (output if isinstance(output, list | tuple) else [output])
        for x in (item if isinstance(item, list | tuple) else [item])
        if x is None or (torch.is_tensor(x) and x.is_floating_point())
    ]
    return [x[real] if x is not None and real is not None and x.shape[:2] == real.shape else x for x in found]


def plain(model, inputs):
    return results(model, inputs)


def padded(model, inputs, side):
    tokens = next(inputs[name] for name in ("input_ids", *inputs) if name in inputs)
    if "attention_mask" not in inspect.signature(model.forward).parameters or tokens.ndim > 3:
        raise LookupError("it takes no padding")
    real = torch.ones(2, tokens.shape[1], dtype=torch.bool, device=tokens.device)
    real[1, : max(real.shape[1] // 4 if tokens.is_floating_point() else 3, 1)] = False
    real = real if side == "left" else real.flip(1)
    return results(model, inputs | {"attention_mask": real.long()}, real)


def packed(model, inputs):
    """Both rows as one, as DataCollatorWithFlattening gives them."""
    tokens = inputs["input_ids"]
    length = tokens.shape[1]
    starts = torch.tensor([0, length, 2 * length], dtype=torch.int32, device=tokens.device)
    flat = {name: x.view(1, -1) for name, x in inputs.items() if name.endswith("_ids")}
    flat |= {"position_ids": torch.arange(length, device=tokens.device).repeat(1, 2), "use_cache": False}
    flat |= {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "max_length_q": length, "max_length_k": length}
    with eager_kept_apart(model, length):
        return results(model, inputs | flat)


@contextmanager
def eager_kept_apart(model, length):
    """Eager attention ignores cu_seq_lens. Here a mask parts the two rows, in layers that hold just them."""

    def parted(eager, module, query, key, value, attention_mask=None, **extras):
        if "cu_seq_lens_q" in extras and query.shape[2] == key.shape[2] == 2 * length:
            second = torch.arange(2 * length, device=query.device) >= length
            hidden = torch.zeros_like(query[:1, :1, :, :1]).where(second[:, None] == second, -1e30)
            attention_mask = hidden if attention_mask is None else attention_mask + hidden
        return eager(module, query, key, value, attention_mask, **extras)

    with ExitStack() as patches:
        for source in {sys.modules[type(module).__module__] for module in model.modules()}:
            for name, function in list(vars(source).items()):
                if name.endswith("eager_attention_forward"):
                    patches.enter_context(patch.object(source, name, partial(parted, function)))
        yield


def weights(model, inputs):
    return results(model, inputs | {"output_attentions": True}, of_weights=True)


def decoding(model, inputs):
    """In steps. anyhead gets a QuantizedCache, and latent attention where there is any."""
    name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    takes = inspect.signature(model.forward).parameters
    argument = next(argument for argument in ("cache", "past_key_values") if argument in takes)
    new = partial(hf.DynamicCache, config=model.config)
    if model.config._attn_implementation.startswith("anyhead"):
        new = partial(anyhead.transformers.QuantizedCache, model.config, "f16")
        anyhead.transformers.apply(model, latent=any(hasattr(x, "expand_kv") for x in model.modules()))
    cache = hf.EncoderDecoderCache(new(), new()) if model.config.is_encoder_decoder else new()
    others = (inputs if model.config.is_encoder_decoder else {}) | {argument: cache, "use_cache": True}
    tokens = torch.arange(3, 19, device=inputs[name].device).view(2, 8)
    return [results(model, others | {name: step})[0] for step in tokens.split([5, 2, 1], 1)]


CASES = {
    "plain": plain,
    "left-padded": partial(padded, side="left"),
    "right-padded": partial(padded, side="right"),
    "packed": packed,
    "weights": weights,
    "decoding": decoding,
}


def distance(found, expected):
    """The largest relative error. A missing tensor is infinitely far."""
    if [getattr(x, "shape", None) for x in found] != [getattr(x, "shape", None) for x in expected]:
        return float("inf")
    errors = [0.0]
    for ours, theirs in zip(found, expected, strict=True):
        if theirs is not None:
            usable = theirs.abs() < 1e20
            error = (ours - theirs)[usable].norm() / theirs[usable].norm().clamp(min=1e-20)
            errors.append(float(error.nan_to_num(float("inf"))))
    return max(errors)


def failure(error, names):
    is_refusal = isinstance(error, ValueError | NotImplementedError | TypeError)
    named = is_refusal and any(name in str(error) for name in names) and "anyhead" in str(error)
    return REFUSED if named else f"{type(error).__name__}: {str(error)[:160]!r}"


def runnable(kind, device):
    for model in small_models(kind):
        for inputs in possible_inputs(model):
            with suppress(Exception):
                if plain(model, inputs):
                    return model.to(device), {name: x.to(device) for name, x in inputs.items()}
    return None, None


@torch.no_grad()
def verdicts(kind, device="cpu"):
    """For each case that eager attention can run; or one verdict on the whole architecture."""
    anyhead.transformers.register()
    if "attention" not in inspect.getsource(sys.modules[kind.__module__]).lower():
        return {"whole": NO_ATTENTION}
    try:
        with torch.device("meta"):
            hf.PreTrainedModel.__init__(kind.__new__(kind), kind.config_class(attn_implementation="anyhead"))
    except Exception as error:
        if failure(error, [kind.__name__]) == REFUSED:
            return {"whole": REFUSED}
    model, inputs = runnable(kind, device)
    if model is None:
        return {"whole": NOT_BUILT}
    if model.config.model_type.startswith(EAGER_IS_WRONG) and model._supports_sdpa:
        model.set_attn_implementation("sdpa")
    expected = {}
    for name, case in CASES.items():
        with suppress(Exception):
            if reference := case(model, inputs):
                expected[name] = reference
    names = {type(module).__name__ for module in model.modules()}
    try:
        anyhead.transformers.apply(model)
    except Exception as error:
        return {"whole": failure(error, names)}
    with patch.object(running, "attend", wraps=running.attend) as calls:
        found = {name: verdict(name, model, inputs, expected, names) for name in expected}
    return found if calls.called or set(found.values()) != {MATCHES} else {"whole": NO_ATTENTION}


def verdict(name, model, inputs, expected, names):
    try:
        found = CASES[name](model, inputs)
    except Exception as error:
        return failure(error, names)
    error = distance(found, expected[name])
    return (
        MATCHES if error < (ROUNDED_TOLERANCE if name == "decoding" else TOLERANCE) else f"off by {error:.1e}"
    )


def main(chosen):
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    counts = {name: Counter() for name in ("whole", *CASES)}
    for family in chosen or families():
        try:
            kinds = classes_of(family)
        except ImportError:  # it needs a package that is not installed
            counts["whole"][NOT_BUILT] += 1
            continue
        for kind in kinds:
            found = verdicts(kind, "cuda" if torch.cuda.is_available() else "cpu")
            for name, word in ({"whole": "run"} | found).items():
                counts[name][
                    word if word in (MATCHES, REFUSED, NOT_BUILT, NO_ATTENTION, "run") else "WRONG"
                ] += 1
            notes = "; ".join(f"{name}: {word}" for name, word in found.items() if word != MATCHES)
            print(f"{family} {kind.__name__}: {notes or MATCHES}", flush=True)
    for name, count in counts.items():
        print(f"{name:13}", ", ".join(f"{number} {word}" for word, number in count.most_common()))
    return any(count["WRONG"] for count in counts.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
