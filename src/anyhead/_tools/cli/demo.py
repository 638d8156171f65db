"""`anyhead demo`."""

import statistics
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import torch
from torch.nn.functional import scaled_dot_product_attention
from typer import Argument, Option

import anyhead
from anyhead._spec.target import best_device
from anyhead._tools.bench.timing import device_name, microseconds, wall_microseconds
from anyhead._tools.cli.terminal import as_text, console, errors, fail

if TYPE_CHECKING:
    from PIL.Image import Image

    from anyhead._tools.cli.tower import Tower

DEFAULT_MODEL = "google/siglip-so400m-patch14-384"


def demo(
    image: Annotated[
        Path | None, Argument(help="A photograph; by default matplotlib's of Grace Hopper.")
    ] = None,
    model: Annotated[
        str, Option(help="A vision model's name on the Hugging Face Hub, or a folder.")
    ] = DEFAULT_MODEL,
    caption: Annotated[list[str] | None, Option(help="A caption to choose from; repeat it for more.")] = None,
) -> None:
    """Run a pretrained vision tower on a photograph, through anyhead and through PyTorch."""
    if missing := [name for name in ("transformers", "PIL", "matplotlib") if not find_spec(name)]:
        fail(f"the demo needs {', '.join(missing)}; install anyhead with its 'demo' extra")
    import transformers
    from matplotlib.cbook import get_sample_data

    from anyhead._tools.cli.tower import Tower

    path = image or Path(get_sample_data("grace_hopper.jpg", asfileobj=False))
    photograph, device = _open(path), best_device()
    if errors.is_terminal:
        errors.print(f"Loading {as_text(model)}; the first time, it is downloaded.")
    else:
        transformers.logging.disable_progress_bar()
    try:
        tower = Tower(model, photograph, device)
    except Exception as problem:  # the hub, each file's reader and each model have errors of their own
        fail(f"--model {model}: {problem}")
    try:
        with torch.inference_mode():
            console.print(f"Image       {as_text(path.name)}")
            console.print(f"Model       {as_text(model)} on {device_name(device)}, {tower.dtype}")
            _compare(tower, caption, device)
    except (OSError, ValueError, ImportError, NotImplementedError, torch.OutOfMemoryError) as problem:
        fail(f"--model {model}: {problem}")


def _open(path: Path) -> "Image":
    from PIL import Image

    from anyhead._tools.cli.photographs import opened

    try:
        return opened(path)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as problem:
        fail(f"cannot read the image {path}: {getattr(problem, 'strerror', None) or problem}")


def _compare(tower: "Tower", captions: list[str] | None, device: torch.device) -> None:
    tower.use("eager")
    eager = tower.look()  # first, so that no timed run pays for bringing the weights into memory
    ours, our_us = _timed(tower, "anyhead", device)
    console.print(f"Answer      {tower.answer(ours, captions)}")
    (q, k, v), calls = tower.first_attention_inputs()
    console.print(f"Attention   {q.shape[2]} heads × {q.shape[3]}, {q.shape[1]} tokens, {calls} calls")
    plan = anyhead.explain(q, k, v)
    console.print(f"Kernel      {plan.family}: {plan.reason}")

    sdpa, sdpa_us = _timed(tower, "sdpa", device)
    differences = (float((ours - other).norm() / other.norm()) for other in (sdpa, eager))
    console.print(
        "Difference  {:.1e} from PyTorch's SDPA, {:.1e} from eager attention (relative)".format(*differences)
    )
    attention_us = microseconds([partial(anyhead.attention, q, k, v)], device)
    heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    peer_us = microseconds([partial(scaled_dot_product_attention, *heads_first)], device)
    console.print(f"One call    {attention_us:,.1f} µs with anyhead, {peer_us:,.1f} µs with SDPA")
    console.print(f"Whole tower {our_us / 1e3:,.1f} ms with anyhead, {sdpa_us / 1e3:,.1f} ms with SDPA")


def _timed(tower: "Tower", implementation: str, device: torch.device) -> tuple[torch.Tensor, float]:
    tower.use(implementation)
    outputs: list[torch.Tensor] = []
    runs = 7 if device.type == "cuda" else 1  # the median passes over the run that compiles
    times = [wall_microseconds(lambda: outputs.append(tower.look()), device) for _ in range(runs)]
    return outputs[-1], statistics.median(times)
