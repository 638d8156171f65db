"""The command line."""

import json
import re
import sys

import numpy as np
import pytest
import torch
import transformers
from machine import SMALL_TOWER
from PIL import ExifTags, Image
from programs import run

import anyhead
from anyhead._kernels.cpu import attend as cpu
from anyhead._tools.bench.rows import scoreboard
from anyhead._tools.bench.timing import _H100
from anyhead._tools.cli import demo
from anyhead._tools.cli.app import main

SMALL_SHAPE = ["--head-dim", "72", "--q-len", "128", "--q-heads", "4"]
UNPARSABLE = [["frob"], ["bench", "--nope"], ["bench", "--head-dim", "x"]]
no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the CPU's path")


def test_demo_on_a_pretrained_tower():
    result = run("demo", "--model", SMALL_TOWER)
    assert result.exit_code == 0, result.output
    assert "an embedding of 384 numbers" in result.output
    assert "6 heads × 64, 257 tokens, 12 calls" in result.output
    assert re.search(r"Kernel +(cpu|hopper|mma|turing|tile): ", result.output)
    assert float(re.search(r"(\S+) from eager", result.output)[1]) < 2e-2
    assert len(re.findall(r"[\d.,]+ .s with anyhead, [\d.,]+ .s with SDPA", result.output)) == 2


def test_demo_on_a_classifier_in_a_folder(tmp_path):
    sizes = {"hidden_size": 80, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 16}
    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(id2label={0: "cat", 1: "ship"}, **sizes)
    )
    model.classifier.bias.data[1] = 50
    model.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor"}')
    Image.new("LA", (40, 30)).save(path := tmp_path / "[bold]grey:smile:\x1b[31m.png")
    result = run("demo", path, "--model", tmp_path)
    assert "ship (100%)" in result.output
    assert r"[bold]grey:smile:\x1b[31m.png" in result.output
    assert "2 heads × 40" in result.output
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    assert run("demo", "--model", tmp_path).output.startswith("anyhead: --model")


def test_photographs_are_opened_as_they_look(tmp_path):
    def opened(image, name, **options):
        image.save(tmp_path / name, **options)
        return demo._open(tmp_path / name)

    assert opened(Image.new("L", (4, 2), 90), "grey.png").getpixel((0, 0)) == (90, 90, 90)
    assert opened(Image.fromarray(np.full((2, 4), 90 * 257, np.uint16)), "deep.png").getpixel((0, 0)) == (
        90,
        90,
        90,
    )
    assert opened(Image.new("RGBA", (4, 2), (9, 9, 9, 0)), "clear.png").getpixel((0, 0)) == (255, 255, 255)
    assert opened(Image.new("CMYK", (4, 2), (0, 255, 255, 0)), "print.tif").getpixel((0, 0)) == (255, 0, 0)
    on_its_side = Image.Exif()
    on_its_side[ExifTags.Base.Orientation] = 6
    assert opened(Image.new("RGB", (4, 2)), "turned.jpg", exif=on_its_side).size == (2, 4)


GREYS = np.arange(256).reshape(8, 32)
DEEP_IMAGES = {
    **{f"16 bits.{kind}": (GREYS * 257).astype(np.uint16) for kind in ("pgm", "png", "tif")},
    "big-endian.tif": (GREYS * 257).astype(">u2"),
    "12 bits in 16.png": (GREYS * 4095 / 255).round().astype(np.uint16),
    "8 bits in 32.tif": GREYS.astype(np.int32),
    "16 bits in 32.tif": (GREYS * 257).astype(np.int32),
    "31 bits.tif": (GREYS * (2**31 // 255)).astype(np.int32),
    "signed.tif": (GREYS * 16 - 1024).astype(np.int32),
    **{f"float to 1.{kind}": (GREYS / 255).astype(np.float32) for kind in ("tif", "pfm")},
    "float to 255.tif": GREYS.astype(np.float32),
    "float past 1, with holes.tif": np.where(GREYS, GREYS / 200, np.nan).astype(np.float32),
}


@pytest.mark.parametrize("name", DEEP_IMAGES)
def test_a_deep_grey_image_looks_like_its_8_bits(tmp_path, name):
    Image.fromarray(DEEP_IMAGES[name]).save(tmp_path / name)
    assert (np.asarray(demo._open(tmp_path / name)) == GREYS[..., None]).all()


def test_deep_images_that_are_dark_transparent_or_inverted(tmp_path):
    (path := tmp_path / "dark.pgm").write_bytes(b"P5 2 1 65535 " + bytes([0, 0, 3, 3]))
    assert np.asarray(demo._open(path))[0, :, 0].tolist() == [0, 3]
    image = Image.fromarray(np.array([[0, 90 * 257]], np.uint16))
    image.save(path := tmp_path / "clear.png", transparency=0)
    assert np.asarray(demo._open(path))[0, :, 0].tolist() == [255, 90]
    image.save(path := tmp_path / "negative.tif", tiffinfo={ExifTags.Base.PhotometricInterpretation: 0})
    assert np.asarray(demo._open(path))[0, :, 0].tolist() == [255, 165]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "no such.jpg"], "cannot read the image no such.jpg"),
        (["demo", "[red]\udcff\n.jpg"], r"[red]\udcff .jpg"),
        *zip(UNPARSABLE, ["'frob'", "--nope", "--head-dim"], strict=True),
        (["bench", "training", "--against-invariant"], "forward kernels alone"),
        (["demo", __file__], "cannot read the image"),
        (["demo", "--model", "./no/such/folder"], "--model ./no/such/folder"),
        (["bench", "encoder-d73"], "'encoder-d73' is no row"),
        (["bench", "--causal"], "--causal describes a shape"),
        (["bench", "encoder", "--head-dim", "8"], "not both"),
        (["bench", *SMALL_SHAPE, "--kv-format", "q8_0"], "multiple of 32"),
        (["bench", *SMALL_SHAPE, "--kv-format", "q9"], "--kv-format='q9'"),
        (["bench", *SMALL_SHAPE, "--kv-heads", "3"], "q has 4 heads and k 3"),
        (["bench", "--json", "no/such/folder.json"], "does not exist"),
        (["bench", "--json", "a.png", "--chart", "./a.png"], "both name a.png"),
        (["bench", "--head-dim", "2000"], "--head-dim is 2000"),
        (["bench", *SMALL_SHAPE, "--batch", str(10**12)], "--batch × --q-len × --q-heads is"),
        (["explain", "--head-dim", "64", "--kv-len", str(10**20)], "--kv-len is"),
        (["explain", "--head-dim", "64", "--backward", "--kv-format", "q8_0"], "has no gradients"),
    ],
)
def test_mistakes_get_one_line(arguments, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["anyhead", *arguments])
    with pytest.raises(SystemExit) as ended:
        main()
    (line,) = capsys.readouterr().err.splitlines()
    assert ended.value.code == (2 if arguments in UNPARSABLE else 1)
    assert line.startswith("anyhead: ") and message in line


@pytest.mark.parametrize(("target", "kernels"), [("sm_90", "bwd_sm90"), ("gfx942", "bwd_portable")])
def test_explain_shows_the_backward_pass_if_asked(target, kernels):
    shape = ["explain", "--head-dim", 72, "--target", target]
    assert "Backward" not in run(*shape).output
    assert f"Backward on {kernels}" in run(*shape, "--backward").output


def test_version(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["anyhead", "--version"])
    with pytest.raises(SystemExit) as ended:
        main()
    assert (ended.value.code, capsys.readouterr().out) == (0, f"anyhead {anyhead.__version__}\n")


def test_bench_times_what_batch_invariance_costs():
    assert re.search(r"× +invariant [\d.]+", run("bench", *SMALL_SHAPE, "--against-invariant").output)


def test_bench_saves_json_and_a_chart(tmp_path):
    result = run(
        "bench", *SMALL_SHAPE, "--causal", "--json", tmp_path / "a.json", "--chart", tmp_path / "a.png"
    )
    assert result.exit_code == 0, result.output
    saved = json.loads((tmp_path / "a.json").read_text())
    (measured,) = saved["results"]
    assert saved["format_version"] == 1
    assert measured["row"]["causal"]
    assert measured["speed_up"] == min(measured["peers_us"].values()) / measured["us"]
    assert f"{measured['speed_up']:.2f}×" in result.output
    assert Image.open(tmp_path / "a.png").format == "PNG"


def test_bench_charts_several_head_sizes_as_a_curve(tmp_path):
    result = run("bench", *SMALL_SHAPE, "--head-dim", 40, "--heads-first", "--chart", tmp_path / "a.svg")
    assert result.exit_code == 0, result.output
    assert "128 queries" in (tmp_path / "a.svg").read_text()


@no_gpu
def test_bench_runs_every_row_on_the_cpu_and_says_so(monkeypatch):
    """Each call runs once. Its timed repeats are left to the tests of single shapes."""
    monkeypatch.setattr("anyhead._tools.bench.timing.wall_microseconds", lambda *_: 1.0)
    result = run("bench")
    assert "No GPU found" in result.output
    assert all(row.name in result.output for row in scoreboard())


def test_bench_times_whole_models_and_the_host(tmp_path):
    rows = ["qwen3-vl-tower", "host-drop-in"] if torch.cuda.is_available() else ["models", "host"]
    result = run("bench", *rows, "--json", tmp_path / "a.json", "--chart", tmp_path / "a.png")
    assert result.exit_code == 0, result.output
    saved = json.loads((tmp_path / "a.json").read_text())["eager_results"]
    assert len(saved) == (2 if torch.cuda.is_available() else 8)
    for measured in saved:
        assert re.search(rf"{measured['name']} +{measured['us']:,.1f}", result.output)


@no_gpu
@pytest.mark.parametrize("row", ["gemma3-tower", "llama-decoding", "host-decode"])
def test_bench_does_not_time_a_model_that_goes_wrong(row, monkeypatch):
    def slightly_wrong(call, out, lse, right=cpu.result_of):
        return right(call, out, lse) * 1.01

    monkeypatch.setattr(cpu, "result_of", slightly_wrong)
    assert re.search(f"{row}: .*not timed", run("bench", row).output)


def test_bench_does_not_time_a_wrong_result(monkeypatch):
    monkeypatch.setattr(anyhead, "attention", lambda *a, right=anyhead.attention, **k: right(*a, **k) * 1.01)
    result = run("bench", *SMALL_SHAPE)
    assert result.exit_code == 1
    assert "not timed" in result.output


def test_bench_does_not_time_a_wrong_gradient(monkeypatch):
    def wrong(q, *others, right=anyhead.attention, **options):
        return right(q + (q - q.detach()) / 100, *others, **options)

    assert run("bench", *SMALL_SHAPE, "--backward").exit_code == 0
    monkeypatch.setattr(anyhead, "attention", wrong)
    assert "not timed" in run("bench", *SMALL_SHAPE, "--backward").output


def test_floors_on_an_h100():
    floors = {r.name: _H100.floor_us(r.flops, r.scores, r.bytes_moved(torch.float16)) for r in scoreboard()}
    expected = {
        "encoder-d40": 128,
        "encoder-d72": 193,
        "prefill-d128": 689,
        "decode-d128-q4": 12.6,
        "mla-gqa20-b32": 101,
    }
    assert {name: floors[name] for name in expected} == pytest.approx(expected, rel=0.01)


def test_check_tests_each_family_that_can_run():
    result = run("check")
    assert result.exit_code == 0, result.output
    assert f"torch {torch.__version__}" in result.output
    assert result.output.count("ok, error") >= 4


def test_check_reports_versions_results_and_times_in_one_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("anyhead._tools.cli.check._TIMED", {"decode-d128", "train-encoder-d72"})
    assert run("check", "--report").exit_code == 0
    (path,) = tmp_path.iterdir()
    report = json.loads(path.read_text())
    assert report["versions"]["torch"] == torch.__version__ and report["target"]["name"]
    assert sum(check["result"].startswith("ok") for check in report["checks"]) >= 4
    assert [time["row"]["name"] for time in report["times"]] == ["decode-d128", "train-encoder-d72"]
    assert all(time["us"] > 0 and time["family"] in time["plan"] for time in report["times"])


def test_a_report_is_written_when_checks_fail(tmp_path, monkeypatch):
    monkeypatch.setattr("anyhead._tools.cli.check._TIMED", {"decode-d128"})
    monkeypatch.setattr(anyhead, "attention", lambda *inputs, **options: 1 / 0)
    assert run("check", "--report", tmp_path / "card.json").exit_code == 1
    report = json.loads((tmp_path / "card.json").read_text())
    assert "ZeroDivisionError" in report["checks"][-1]["result"] and report["times"][0]["failed"]


@pytest.mark.parametrize(
    ("arguments", "fix"), [("a.json", "add --report"), ("--report no/a.json", "create it")]
)
def test_a_report_with_no_place_is_refused_before_any_work(arguments, fix):
    result = run("check", *arguments.split())
    assert result.exit_code == 1 and fix in result.output and "family" not in result.output


def test_check_fails_on_a_wrong_result(monkeypatch):
    monkeypatch.setattr(anyhead, "attention", lambda q, k, v, **options: q.new_ones(*q.shape[:3], v.shape[3]))
    result = run("check")
    assert result.exit_code == 1
    assert "FAILED" in result.output
