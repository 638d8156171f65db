"""What a quantised cache costs SmolLM2 in perplexity, on the language reference that ships with Python."""

import math
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import anyhead

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@torch.no_grad()
def perplexities(
    passages: int = 16,
    length: int = 1024,
    prompt: int = 1024,
    formats: tuple[str, ...] = ("f32", "q8_0", "q4_0"),
) -> dict[str, float]:
    """The cache takes its means and scales from the first `prompt` tokens of each passage."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = anyhead.transformers.apply(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32))
    text = " ".join(" ".join(topics.values()).split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False, return_tensors="pt").input_ids[0]
    batches = tokens[: passages * length].view(passages, 1, length).to(device)
    model.to(device)

    def loss(batch: torch.Tensor, format: str) -> float:
        cache = anyhead.transformers.QuantizedCache(model.config, format)
        parts = [part for part in (batch[:, :prompt], batch[:, prompt:]) if part.numel()]
        logits = torch.cat([model(part, past_key_values=cache).logits[0] for part in parts])
        return float(torch.nn.functional.cross_entropy(logits[:-1], batch[0, 1:]))

    return {format: math.exp(sum(loss(batch, format) for batch in batches) / passages) for format in formats}


if __name__ == "__main__":
    for format, perplexity in perplexities().items():
        print(f"{format:5} {perplexity:.4f}", flush=True)
    print(f"q4_0  {perplexities(prompt=32, formats=('q4_0',))['q4_0']:.4f} after a prompt of 32 tokens")
