"""Fine-tunes a small pretrained model twice, with SDPA and with anyhead, and prints both losses and times.

The tasks are made up here, from four modules of Python's library. An encoder learns from padded batches which
module a line comes from. With --packed, a decoder learns their text, with its paragraphs packed into one row.
"""

import argparse
import inspect
import random
import statistics
import textwrap
import time
from collections.abc import Iterator

import torch
import transformers as hf

import anyhead

ENCODER, DECODER = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M"
SOURCES = [inspect.getsource(module) for module in (argparse, inspect, random, textwrap)]


def padded_batches(tokenizer, length: int) -> Iterator[dict]:
    sampler = random.Random(0)
    examples = [(x.strip(), n) for n, text in enumerate(SOURCES) for x in text.splitlines() if len(x) > 50]
    while True:
        lines, labels = zip(*sampler.sample(examples, 32), strict=True)
        batch = tokenizer(
            list(lines), padding="max_length", truncation=True, max_length=length, return_tensors="pt"
        )
        yield {**batch, "labels": torch.tensor(labels)}


def packed_batches(tokenizer, length: int) -> Iterator[dict]:
    sampler, pack = random.Random(0), hf.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    paragraphs = tokenizer([x for text in SOURCES for x in text.split("\n\n") if len(x) > 100]).input_ids
    while True:
        documents, room = [], length
        while room:
            documents.append({"input_ids": sampler.choice(paragraphs)[:room]})
            room -= len(documents[-1]["input_ids"])
        yield pack(documents) | {"use_cache": False}  # with a cache, SDPA's mask would join the documents


def train(attention: str, args: argparse.Namespace) -> tuple[list[float], float]:
    """Each step's loss, and the median seconds of a step."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    name = args.model or (DECODER if args.packed else ENCODER)
    tokenizer, settings = hf.AutoTokenizer.from_pretrained(name), {"attn_implementation": attention}
    if args.packed:
        model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **settings)
        batches = packed_batches(tokenizer, args.length or 2048)
    else:
        model = hf.AutoModelForSequenceClassification.from_pretrained(
            name, num_labels=len(SOURCES), dtype=torch.float32, **settings
        )
        batches = padded_batches(tokenizer, args.length or 32)
    model.to(device).train(args.dropout)
    optimiser, scaler = torch.optim.AdamW(model.parameters(), 5e-5), torch.GradScaler(device)
    losses, seconds = [], []
    for _ in range(args.steps):
        batch, start = hf.BatchEncoding(next(batches)).to(device), time.perf_counter()
        with torch.autocast(device, torch.float16, enabled=device == "cuda"):
            loss = model(**batch).loss
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return losses, statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--packed", action="store_true", help="train a decoder on packed documents")
    parser.add_argument("--dropout", action="store_true", help="the model's own; the two runs' masks differ")
    parser.add_argument("--model", help=f"by default {ENCODER}, or {DECODER}")
    parser.add_argument("--length", type=int, help="tokens in a row; by default 32, or 2048 if packed")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    anyhead.transformers.register()
    (theirs, their_seconds), (ours, seconds) = (train(attention, args) for attention in ("sdpa", "anyhead"))
    for step in sorted({*range(0, args.steps, 10), args.steps - 1}):
        print(f"step {step:3}: {theirs[step]:.4f} with SDPA, {ours[step]:.4f} with anyhead")
    print(f"largest difference: {max(abs(a - b) for a, b in zip(theirs, ours, strict=True)):.1e}")
    print(f"a step: {1e3 * their_seconds:.1f} ms with SDPA, {1e3 * seconds:.1f} ms with anyhead")


if __name__ == "__main__":
    main()
