"""Opens an image as it looks, in 8-bit RGB."""

from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

_WHITES = (2**8 - 1, 2**10 - 1, 2**12 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1)


def opened(path: Path) -> Image.Image:
    with Image.open(path) as stored:
        tags = dict(getattr(stored, "tag_v2", {}))  # a TIFF's
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):  # converting would clip it to white, or round it to black
        image = _in_8_bits(image, tags)
    paper = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(paper, image.convert("RGBA")).convert("RGB")


def _in_8_bits(image: Image.Image, tags: dict[int, object]) -> Image.Image:
    stored = np.asarray(image)
    if image.mode == "I" and tags and tags.get(ExifTags.Base.SampleFormat, (1,)) == (1,):
        stored = stored.view(np.uint32)  # Pillow takes these as signed
    black, white = _range_of(stored[np.isfinite(stored)], image.mode == "F")
    share = np.nan_to_num((stored.astype(np.float64) - black) / (white - black)).clip(0, 1)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # 0 is white
        share = 1 - share
    if "transparency" in image.info:
        share[stored == image.info["transparency"]] = 1
    return Image.fromarray((share * 255).round().astype(np.uint8))


def _range_of(values: np.ndarray, is_float: bool) -> tuple[float, float]:
    """Cameras leave a word's top bits empty, so white is the least usual one that holds the values.

    Values that fit none are stretched.
    """
    low, top = float(values.min(initial=0)), float(values.max(initial=0))
    if low < 0:
        return low, top
    if is_float and top <= 1:
        return 0, 1
    if top < 2**16 and not (values % 257).any():  # 8 bits that were widened, however dark
        return 0, 2**16 - 1
    return 0, next((white for white in _WHITES if white // 16 < top <= white), top)
