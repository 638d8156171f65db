"""Paints a picture with a diffusers pipeline whose attention runs on anyhead.

python diffusion.py "a lighthouse at dusk" out.png --model NAME_OR_FOLDER
"""

import argparse

import torch
from diffusers import DiffusionPipeline

import anyhead


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("picture")
    parser.add_argument("--model", default="stable-diffusion-v1-5/stable-diffusion-v1-5")
    parser.add_argument("--steps", type=int, default=25)
    given = parser.parse_args(arguments)

    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    pipeline = DiffusionPipeline.from_pretrained(given.model, torch_dtype=dtype).to(device)
    with anyhead.override_sdpa():  # the text encoder, the denoiser and the decoder alike
        pipeline(given.prompt, num_inference_steps=given.steps).images[0].save(given.picture)


if __name__ == "__main__":
    main()
