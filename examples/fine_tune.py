"""Fine-tunes a small pretrained encoder twice, with SDPA and with anyhead, and prints both loss curves.

The task is made up here: to tell which of four modules of Python's library a line of code comes from.
"""

import argparse
import inspect
import random
import textwrap

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import anyhead


def labelled_lines() -> list[tuple[str, int]]:
    sources = [inspect.getsource(module).splitlines() for module in (argparse, inspect, random, textwrap)]
    return [(line.strip(), label) for label, lines in enumerate(sources) for line in lines if len(line) > 50]


def losses(name: str, attention: str, steps: int, device: str) -> list[float]:
    """Without dropout, whose masks would differ."""
    torch.manual_seed(0)
    tokenizer, examples, sampler = AutoTokenizer.from_pretrained(name), labelled_lines(), random.Random(0)
    model = AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=4, attn_implementation=attention, dtype=torch.float32
    ).to(device)
    optimiser, scaler = torch.optim.AdamW(model.parameters(), 5e-5), torch.GradScaler(device)
    curve = []
    for _ in range(steps):
        lines, labels = zip(*sampler.sample(examples, 32), strict=True)
        batch = tokenizer(
            list(lines), padding="max_length", truncation=True, max_length=32, return_tensors="pt"
        )
        with torch.autocast(device, torch.float16, enabled=device == "cuda"):
            loss = model(**batch.to(device), labels=torch.tensor(labels, device=device)).loss
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad()
        curve.append(loss.item())
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    anyhead.transformers.register()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    theirs, ours = (losses(args.model, attention, args.steps, device) for attention in ("sdpa", "anyhead"))
    for step in sorted({*range(0, args.steps, 10), args.steps - 1}):
        print(f"step {step:3}: {theirs[step]:.4f} with SDPA, {ours[step]:.4f} with anyhead")
    print(f"largest difference: {max(abs(a - b) for a, b in zip(theirs, ours, strict=True)):.1e}")


if __name__ == "__main__":
    main()
