"""Measurements as a table, a JSON file and a chart."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.table import Table

import anyhead
from anyhead._tools.bench.eager import EagerMeasurement
from anyhead._tools.bench.measure import Measurement

FORMAT_VERSION = 1
_GAIN = "speed-up over the fastest peer"


def table(measurements: list[Measurement]) -> Table:
    """Times are in microseconds."""
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    result.add_column("row", no_wrap=True)
    result.add_column("family", no_wrap=True)
    for heading in ("µs", "rate", "of floor", "speed-up", "target"):
        result.add_column(heading, justify="right", no_wrap=True)
    result.add_column("peers, µs")
    for m in measurements:
        rate = (
            f"{m.bytes_moved / m.us / 1e3:.0f} GB/s"
            if m.memory_bound
            else f"{m.row.flops / m.us / 1e6:.3g} TFLOP/s"
        )
        peers = ", ".join(
            f"{name} {us:.1f}" for name, us in sorted(m.peers_us.items(), key=lambda peer: peer[1])
        )
        cells = (f"{m.us:.1f}", rate, f"{m.floor_us / m.us:.0%}", _ratio(m.speed_up), _ratio(m.row.target))
        result.add_row(m.row.name, m.family, *cells, peers or "all refuse")
    return result


def eager_table(measurements: list[EagerMeasurement]) -> Table:
    result = Table("eager row", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("µs", "with SDPA, µs", "speed-up"):
        result.add_column(heading, justify="right")
    for m in measurements:
        result.add_row(m.name, f"{m.us:,.1f}", f"{m.sdpa_us:,.1f}" if m.sdpa_us else "", _ratio(m.speed_up))
    return result


def versions(on_gpu: bool) -> dict[str, str]:
    found = {"anyhead": anyhead.__version__, "torch": str(torch.__version__)}
    if on_gpu:
        import triton

        found |= {"triton": triton.__version__, "cudnn": str(torch.backends.cudnn.version())}
    return found


def as_record(m: Measurement) -> dict[str, Any]:
    return asdict(m) | {"fastest_peer": m.fastest_peer, "speed_up": m.speed_up}


def save_json(
    path: Path, measurements: list[Measurement], eager: list[EagerMeasurement], device: str, dtype: str
) -> None:
    results = [as_record(m) for m in measurements]
    document = {
        "format_version": FORMAT_VERSION,
        "device": device,
        "dtype": dtype,
        "versions": versions(device != "CPU"),
    }
    lists = {"results": results, "eager_results": [asdict(m) | {"speed_up": m.speed_up} for m in eager]}
    path.write_text(json.dumps(document | lists, indent=1) + "\n", encoding="utf-8")


def save_chart(
    path: Path, measurements: list[Measurement], eager: list[EagerMeasurement], device: str, dtype: str
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    if len({m.row.head_dim for m in measurements if m.row.group == "custom"}) > 1:
        _draw_against_head_size(axes, measurements)
    else:
        _draw_bars(axes, measurements, eager)
    axes.set_title(f"anyhead on {device}, {dtype}")
    figure.savefig(path, dpi=110)


def _draw_against_head_size(axes: Any, measurements: list[Measurement]) -> None:
    for q_len in dict.fromkeys(m.row.q_len for m in measurements):
        points = sorted(
            (m.row.head_dim, m.speed_up) for m in measurements if m.row.q_len == q_len and m.speed_up
        )
        axes.plot(*zip(*points, strict=True), marker=".", label=f"{q_len:,} queries")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xlabel="head size", ylabel=_GAIN)
    axes.legend()


def _draw_bars(axes: Any, measurements: list[Measurement], eager: list[EagerMeasurement]) -> None:
    compared = [(m.row.name, m.speed_up, m.fastest_peer) for m in measurements if m.speed_up]
    compared += [(m.name, m.speed_up, "SDPA") for m in eager if m.speed_up]
    axes.figure.set_figheight(1.2 + 0.28 * len(compared))
    bars = axes.barh([name for name, _, _ in compared], [gain for _, gain, _ in compared], color="#3b74b5")
    axes.bar_label(bars, [f"{_ratio(gain)} {peer}" for _, gain, peer in compared], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.25, y=0.01)
    axes.invert_yaxis()
    axes.set_xlabel(_GAIN)


def _ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}×"
