"""`anyhead run` and `adopt`, each in processes of its own."""

import json
import os
import re
import signal
import subprocess
import sys
from textwrap import dedent

import pytest

from anyhead._adapters.adoption.start import settings_for

RUN = [sys.executable, "-m", "anyhead", "run"]


def written(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(dedent(text), "utf-8")
    return path


def finished(command, folder, **options):
    return subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", timeout=200, **options)


def adopted(text, folder, report=False, without=(), **environment):
    """As `anyhead run` starts it, without that command's own seconds."""
    environment = os.environ | environment
    environment |= settings_for(report, without, environment)
    result = finished([sys.executable, written(folder / "program.py", text)], folder, env=environment)
    assert result.returncode == 0, result.stderr
    return result


def table_in(text):
    heading, *rows = (re.split(r"\s{2,}", x) for x in text.partition("program's attention\n")[2].splitlines())
    return [dict(zip(heading, row, strict=True)) for row in rows]


@pytest.mark.parametrize("program", [["my script.py"], ["-m", "my script"], ["python", "my script.py"]])
def test_arguments_input_and_status_pass_through(program, tmp_path):
    text = "import sys; print(__name__, sys.argv[1:], input(), 'torch' in sys.modules); sys.exit(7)"
    written(tmp_path / "my script.py", text)
    arguments = ["--help", "-m", "--report", "--", "a b", ""]
    result = finished([*RUN, *program, *arguments], tmp_path, input="typed")
    assert (result.returncode, result.stdout, result.stderr) == (7, f"__main__ {arguments} typed False\n", "")


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such signals")
def test_signals_pass_through(tmp_path):
    text = """
        import signal, time
        signal.signal(signal.SIGUSR1, lambda *_: print("caught", flush=True))
        print("ready", flush=True)
        time.sleep(100)
    """
    command = [*RUN, written(tmp_path / "program.py", text)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line, number in (("ready\n", signal.SIGUSR1), ("caught\n", signal.SIGTERM)):
            assert process.stdout.readline() == line
            process.send_signal(number)
    assert process.returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["missing.py"], "missing.py is no file"), (["--without", "flash", "x.py"], "--without has 'flash'")],
)
def test_mistakes(arguments, message, tmp_path):
    result = finished([*RUN, *arguments], tmp_path)
    assert result.returncode and message in result.stderr and "Traceback" not in result.stderr


def test_the_report_counts_children_and_what_pytorch_took(tmp_path):
    text = """
        import subprocess, sys
        import torch
        from torch.nn.functional import scaled_dot_product_attention as sdpa

        def attend(keys, dim=40):
            k = torch.randn(1, 2, keys, dim, requires_grad=keys == 9)
            return sdpa(torch.randn(1, 2, 3, dim), k, k)

        def size(keys):
            return attend(keys).numel()

        if sys.argv[1:]:
            attend(7)
        elif __name__ == "__main__":
            list(torch.utils.data.DataLoader([5, 5, 5], None, num_workers=1, collate_fn=size))
            subprocess.run([sys.executable, __file__, "child"], check=True)
            attend(9).sum().backward()
            attend(4, 1100)
            raise SystemExit(3)
    """
    environment = os.environ | {"TMPDIR": str(folder := tmp_path / "temporary")}
    folder.mkdir()
    result = finished([*RUN, "--report", written(tmp_path / "program.py", text)], tmp_path, env=environment)
    assert result.returncode == 3, result.stderr
    assert {(x["calls"], x["keys"], x["heads × size"], x["kernel"]) for x in table_in(result.stderr)} == {
        ("5", "5 to 9", "2/2 × 40, float32", "cpu"),
        ("1", "9", "2/2 × 40, float32", "cpu, backward"),
        ("1", "4", "2/2 × 1100, float32", "PyTorch: anyhead's head sizes end at 1024"),
    }
    assert not [*folder.glob("anyhead-*")]


def test_each_package_imports_and_has_metadata(tmp_path):
    text = """
        import sys
        from importlib import metadata, util

        names = {"flash_attn": "flash-attn", "flash_attn_interface": "flash_attn_3", "xformers": "xformers"}
        for module, name in names.items():
            assert util.find_spec(module) and metadata.version(name)[0].isdigit()
        assert metadata.packages_distributions()["sageattention"] == ["sageattention"]
        assert "torch" not in sys.modules

        import flash_attn, flash_attn_interface, sageattention, torch, xformers.ops
        from flash_attn.bert_padding import pad_input, unpad_input
        from flash_attn.layers.rotary import apply_rotary_emb
        from flash_attn.ops.triton.rotary import apply_rotary
        from torch.nn.attention.flex_attention import flex_attention

        assert flash_attn.__version__ == metadata.version("flash_attn")
        assert not util.find_spec("flash_attn.cute")
        x = torch.randn(1, 6, 2, 32)
        y, bias = x.transpose(1, 2), xformers.ops.fmha.attn_bias.LowerTriangularMask()
        wanted = (y.double() @ y.mT.double() / 2 + torch.full((6, 6), -1e9).triu(1)).softmax(-1) @ y.double()
        for out in (
            flash_attn.flash_attn_interface.flash_attn_func(x, x, x, 0.0, 0.5, True),
            flash_attn_interface.flash_attn_func(x, x, x, 0.5, True),
            sageattention.sageattn(x, x, x, "NHD", True, 0.5),
            xformers.ops.memory_efficient_attention(x, x, x, bias, 0.0, 0.5),
            flex_attention(y, y, y, lambda s, b, h, i, j: s - 1e9 * (j > i), scale=0.5).transpose(1, 2),
        ):
            torch.testing.assert_close(out.transpose(1, 2), wanted.float())
        torch.testing.assert_close(flex_attention(y, y, y, lambda s, *_: s.lgamma() * 0)[:, :, 0], y.mean(2))
    """
    rows = table_in(adopted(text, tmp_path, report=True).stderr)
    assert sorted((x["kernel"][:7], x["calls"]) for x in rows) == [
        ("PyTorch", "1"),
        ("cpu", "1"),
        ("cpu", "4"),
    ]


def test_an_installed_package_keeps_all_but_its_attention(tmp_path):
    site = tmp_path / "site"
    written(site / "xformers/__init__.py", "__version__ = '9.9'")
    written(site / "xformers/ops/__init__.py", "SwiGLU = memory_efficient_attention = 'theirs'")
    written(site / "flash_attn/__init__.py", "import flash_attn_2_cuda")
    written(site / "flash_attn/losses.py", "cross_entropy = 'theirs'")
    written(site / "flash_attn-2.5.0.dist-info/METADATA", "Name: flash_attn\nVersion: 2.5.0")
    written(site / "sageattention.py", "sageattn = 'theirs'")
    written(site / "sitecustomize.py", "mark = 'theirs'")
    text = """
        import json, sitecustomize, sageattention, xformers.ops as ops, flash_attn.losses
        from importlib.metadata import version

        kept = [sitecustomize.mark, sageattention.sageattn, ops.SwiGLU, flash_attn.losses.cross_entropy]
        functions = ops.memory_efficient_attention, flash_attn.flash_attn_func
        owners = [x.__module__.split(".")[0] for x in functions]
        print(json.dumps([kept, owners, version("flash-attn")]))
    """
    path = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    result = adopted(text, tmp_path, without=["SageAttention"], PYTHONPATH=path)
    assert json.loads(result.stdout) == [["theirs"] * 4, ["anyhead"] * 2, "2.5.0"]


def test_importing_anyhead_shadows_nothing_until_the_program_adopts_it(tmp_path):
    text = """
        import subprocess, sys, torch, anyhead
        from importlib.util import find_spec

        def is_adopted():
            is_overridden = torch.nn.functional.scaled_dot_product_attention.__module__.startswith("anyhead")
            child = subprocess.run([sys.executable, "-c", "import xformers"], capture_output=True)
            return [is_overridden, bool(find_spec("sageattention")), child.returncode == 0]

        assert is_adopted() == [False] * 3
        anyhead.adopt(), anyhead.adopt(report=True)
        assert is_adopted() == [True] * 3
    """
    result = finished([sys.executable, written(tmp_path / "program.py", text)], tmp_path)
    assert (result.returncode, result.stderr) == (0, "anyhead: no call reached attention\n")


def test_transformers_and_diffusers_take_their_usual_names(tmp_path):
    text = """
        import transformers, diffusers, torch

        sizes = dict(vocab_size=99, hidden_size=64, intermediate_size=8, num_hidden_layers=1, head_dim=32)
        sizes |= dict(num_attention_heads=2, num_key_value_heads=1, initializer_range=0.3)
        ids, mask = torch.randint(99, (2, 6)), (torch.arange(6) >= torch.tensor([[0], [2]])).long()

        def states(kind, name, **more):
            torch.manual_seed(0)
            config = transformers.AutoConfig.for_model(kind, **sizes, **more)
            model = transformers.AutoModel.from_config(config, attn_implementation=name).eval()
            return model(ids, mask).last_hidden_state[mask.bool()]

        for name in ("anyhead", "flash_attention_2", "flash_attention_3"):
            torch.testing.assert_close(states("llama", name), states("llama", "eager"), atol=1e-4, rtol=1e-4)
        sinks = [states("gpt_oss", x, num_local_experts=4) for x in ("flash_attention_2", "eager")]
        torch.testing.assert_close(*sinks, atol=1e-4, rtol=1e-4)

        from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn

        x, outs = torch.randn(1, 6, 2, 16), []
        for name in ("native", "anyhead", "flash", "_flash_varlen_3", "sage", "xformers"):
            with attention_backend(name):
                outs.append(dispatch_attention_fn(x, x, x, is_causal=True, scale=0.3))
        torch.testing.assert_close(outs, outs[:1] * 6)
    """
    rows = table_in(adopted(text, tmp_path, report=True).stderr)
    assert {x["kernel"] for x in rows} == {"cpu"}
    assert sum(int(x["calls"]) for x in rows) == 4 + 6


def test_the_ranks_of_torchrun(tmp_path):
    text = "import flash_attn, torch; x = torch.ones(1, 3, 2, 8); flash_attn.flash_attn_func(x, x, x)"
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    result = finished([*RUN, "--report", *launcher, written(tmp_path / "rank.py", text)], tmp_path)
    assert [x["calls"] for x in table_in(result.stderr)] == ["2"], result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_program_has_the_cores_and_signals_of_the_shell(tmp_path):
    command, bound = ["grep", "-E", "Cpus_allowed:|SigIgn", "/proc/self/status"], {"OMP_PROC_BIND": "true"}
    states = [finished([*start, *command], tmp_path, env=os.environ | bound).stdout for start in ([], RUN)]
    assert states[0] == states[1] != ""


def test_a_programs_own_modules_are_not_hidden(tmp_path):
    """But for those that Python has imported already, as another package's .pth file may."""
    names = ("csv", "calendar", "json", "random")
    for name in names:
        written(tmp_path / f"{name}.py", "is_own = True")
    said = adopted(f"print([x for x in {names} if hasattr(__import__(x), 'is_own')])", tmp_path).stdout
    assert "calendar" in said
    assert said == finished([sys.executable, "program.py"], tmp_path).stdout
