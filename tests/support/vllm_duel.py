"""vLLM with anyhead beside vLLM with its default backend, on one GPU, with CUDA graphs.

    python tests/support/vllm_duel.py [case ...] [--compile] [--logs FOLDER]

The checks compare each engine's log-probabilities with transformers' in fp32. The timings report tokens a
second and the time to the first token. All weights are random, and nothing is downloaded. The engines start
side by side, and are timed in turns. With no GPU, the CPU engine of `scripts/test-vllm` rehearses the run.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
import vllm_engine
import vllm_models as models

ON_GPU = torch.cuda.device_count() > 0
SHRINK = 1 if ON_GPU else 32  # of the timed sizes
ROUNDS = 5 if ON_GPU else 1
SMALL = {"hidden_size": 256, "num_attention_heads": 8, "head_dim": 128, "max_position_embeddings": 16384}
LLAMA_8B = {
    "hidden_size": 4096 // SHRINK,
    "intermediate_size": 14336 // SHRINK,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_hidden_layers": 8 if ON_GPU else 1,
    "max_position_embeddings": 16384,
}
QWEN3_VL_TOWER = {
    "hidden_size": 1152,
    "num_heads": 16,
    "intermediate_size": 4304,
    "depth": 27 if ON_GPU else 1,
}
IMAGES = {"limit_mm_per_prompt": {"image": 1, "video": 0}, "skip_mm_profiling": True}
DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
CHECKED = {
    "max_model_len": 1024,
    "max_num_batched_tokens": 512,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 2**28,
}
TIMED = {
    "max_model_len": 16384 // SHRINK,
    "max_num_batched_tokens": 8192 // SHRINK,
    "max_num_seqs": 64,
    "kv_cache_memory_bytes": 2**33 // SHRINK,
    "load_format": "dummy",
}
CASES = {
    "check-decoder": (lambda: models.llama(**SMALL), CHECKED),
    "check-fp8": (lambda: models.llama(**SMALL), CHECKED | {"kv_cache_dtype": "fp8"}),
    "check-drafts": (lambda: models.llama(**SMALL), CHECKED | {"speculative_config": DRAFTS}),
    "check-latent": (lambda: models.dense_latent(hidden_size=256), CHECKED),
    "check-vision": (lambda: models.qwen3_vl(SMALL), CHECKED | IMAGES),
    "time-llama": (lambda: models.llama(**LLAMA_8B), TIMED),
    "time-vision": (
        lambda: models.qwen3_vl(SMALL, QWEN3_VL_TOWER),
        TIMED | IMAGES | {"kv_cache_memory_bytes": 2**28},
    ),
}

_llm = None  # in an engine's own process


def start(folder, backend, settings, compiles, log):
    """Returns the classes that attend, and the graphs' mode."""
    global _llm
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1), os.dup2(file.fileno(), 2)
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1")
    os.environ.update(VLLM_USE_FLASHINFER_SAMPLER="0", VLLM_USE_DEEP_GEMM="0")  # both compile as they start
    if ON_GPU:
        drafted = 1 + settings.get("speculative_config", {}).get("num_speculative_tokens", 0)
        graphs = {
            "cudagraph_capture_sizes": [
                n * drafted for n in (1, 4, 8, 32, 64) if n <= settings["max_num_seqs"]
            ]
        }
        graphs |= {} if compiles else {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
        settings = {
            "dtype": "bfloat16",
            "compilation_config": graphs,
            "gpu_memory_utilization": 0.05,
        } | settings
    else:
        settings = vllm_engine.SETTINGS | settings
    from vllm import LLM

    reads_images = "limit_mm_per_prompt" in settings  # vLLM finds an image's place through the tokenizer
    _llm = LLM(folder, attention_backend=backend, skip_tokenizer_init=not reads_images, **settings)
    if settings.get("load_format") == "dummy":
        _llm.apply_model(models.randomize)  # on values near 0, a card draws less power and clocks higher
    (modules,) = _llm.apply_model(lambda model: list(model.modules()))
    names = {type(x.impl).__name__ for x in modules if hasattr(x, "impl")}
    for tower in (x for x in modules if type(x).__name__ == "MMEncoderAttention"):
        names.add(
            f"tower: {'anyhead' if hasattr(tower._forward_method, 'func') else tower.attn_backend.name}"
        )
    return (
        f"{', '.join(sorted(names))}; graphs: {_llm.llm_engine.vllm_config.compilation_config.cudagraph_mode}"
    )


def generate(prompts, counts, **options):
    from vllm import SamplingParams

    greedy = dict(temperature=0, ignore_eos=True, detokenize=False, **options)
    return _llm.generate(prompts, [SamplingParams(max_tokens=n, **greedy) for n in counts], use_tqdm=False)


def text(length, seed=0):
    return {"prompt_token_ids": models.tokens(length, seed)}


def image(height, width, seed=0):
    prompt = f"{models.words(5, seed)} {models.image_marker('qwen3_vl')} {models.words(9, seed)}"
    return {"prompt": prompt, "multi_modal_data": {"image": models.picture(height, width, seed)}}


def answers(prompts):
    """Sequences end at different steps, so graphs are replayed with padding. The last prompt is cached."""
    counts = [(24 + 3 * i) // (1 if ON_GPU else 8) for i in range(len(prompts))]
    results = generate(prompts[:-1], counts[:-1], logprobs=0) + generate(
        prompts[-1:], counts[-1:], logprobs=0
    )
    return [
        (
            x.prompt_token_ids,
            list(new.token_ids),
            [p[t].logprob for p, t in zip(new.logprobs, new.token_ids, strict=True)],
        )
        for x in results
        for new in x.outputs
    ]


@torch.no_grad()
def errors(model, prompts, answered):
    """For each new token: the error of its log-probability, and whether transformers also ranks it first."""
    found = []
    for prompt, (known, new, logprobs) in zip(prompts, answered, strict=True):
        ids, inputs = torch.tensor([known + new[:-1]]), {}
        if "multi_modal_data" in prompt:
            cut = models.processor_for(model.config).image_processor
            inputs = dict(cut(prompt["multi_modal_data"]["image"], return_tensors="pt"))
            inputs["mm_token_type_ids"] = (ids == model.config.image_token_id).int()
        expected = model(ids, **inputs).logits[0, -len(new) :].log_softmax(-1)
        for row, token, logprob in zip(expected, new, logprobs, strict=True):
            found.append((abs(row[token].item() - logprob), row.argmax().item() == token))
    return np.array(found)


def check(case, model, engines):
    prompts = [text(length) for length in (5, 300, 700, 1, 140, 33, 300)]
    if case == "check-vision":
        prompts = [image(448, 320), text(40), image(64, 96), image(512, 512), image(448, 320)]
    means = {}
    for name, pending in {name: engine.submit(answers, prompts) for name, engine in engines.items()}.items():
        error, is_first = errors(model, prompts, pending.result()).T
        means[name] = error.mean()
        print(
            f"{case:14} {name:8} log-probability off by {error.mean():.4f} (at most {error.max():.4f}); "
            f"{is_first.sum():.0f} of {len(error)} tokens are transformers' choice"
        )
    # Both engines share the model's other rounding errors. A scale that is a fifth off gives about 0.3.
    passes = means.get("anyhead", np.inf) <= (1.5 * means["default"] + 0.005 if "default" in means else 0.15)
    print(f"{case:14} {'passes' if passes else 'FAILS'}")
    return passes


def workloads(case):
    """Each has prompts, their counts of new tokens, whether the prompts stay cached, and what is counted."""
    if case == "time-vision":
        one, large = ([image(side // SHRINK, side // SHRINK)] for side in (1024, 2048))
        several = [image(height // SHRINK, 1024 // SHRINK, height) for height in range(512, 1536, 64)]
        return {
            "first token, image of 1024², ms": (one, [1], False, None),
            "first token, image of 2048², ms": (large, [1], False, None),
            "16 images and 16 new tokens each, new tokens/s": (several, [16] * 16, False, 256),
        }
    count, new = max(64 // SHRINK, 2), 128 // SHRINK
    lengths = np.random.default_rng(0).integers(256, 4096, 2 * count) // SHRINK
    mixed, counts = [text(n, i) for i, n in enumerate(lengths)], [int(n) % new + 2 for n in lengths]
    return {
        "first token, prompt of 512, ms": ([text(512 // SHRINK)], [1], False, None),
        "first token, prompt of 8,192, ms": ([text(8192 // SHRINK)], [1], False, None),
        "decoding 1 at 8,192, new tokens/s": ([text(8192 // SHRINK)], [new], True, new),
        "decoding 64 at 2,048, new tokens/s": (
            [text(2048 // SHRINK, i) for i in range(count)],
            [new] * count,
            True,
            count * new,
        ),
        "128 requests of 256 to 4,096, all tokens/s": (
            mixed,
            counts,
            False,
            int(lengths.sum()) + sum(counts),
        ),
    }


_workloads = {}


def measure(case, name):
    if not _workloads:
        _workloads.update(workloads(case))
    prompts, counts, stays_cached, tokens = _workloads[name]
    if not stays_cached:  # an image stays cut into patches, but goes through the tower again
        _llm.reset_prefix_cache()
        _llm.llm_engine.reset_encoder_cache()
    begin = time.perf_counter()
    results = generate(prompts, counts)
    seconds = time.perf_counter() - begin
    assert stays_cached or not any(x.num_cached_tokens for x in results), "the prefix cache was not emptied"
    return tokens / seconds if tokens else 1000 * seconds


def compare(case, engines):
    for name in workloads(case):
        figures = {backend: [] for backend in engines}
        for _ in range(1 + ROUNDS):  # the first round warms up
            for backend, engine in engines.items():
                figures[backend].append(engine.submit(measure, case, name).result())
        medians = {backend: statistics.median(values[1:]) for backend, values in figures.items()}
        row = "  ".join(
            f"{backend} {medians[backend]:.1f} ({min(values[1:]):.1f} to {max(values[1:]):.1f})"
            for backend, values in figures.items()
        )
        if len(medians) == 2:
            ratio = medians["anyhead"] / medians["default"]
            row += f"  speed {1 / ratio if name.endswith('ms') else ratio:.2f}"
        print(f"{case:14} {name:48} {row}")
    return len(engines) == 2


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"names, or their beginnings, among {', '.join(CASES)}")
    parser.add_argument("--compile", action="store_true", help="use torch.compile, as vLLM does by default")
    parser.add_argument("--logs", type=Path, default=Path("build/vllm-logs"))
    arguments = parser.parse_args()
    cases = [case for case in CASES if case.startswith(tuple(arguments.cases or [""]))]
    if not cases:
        parser.error(f"no case begins with any of {arguments.cases}")
    os.environ.update({} if ON_GPU else vllm_engine.ENVIRONMENT)
    arguments.logs.mkdir(parents=True, exist_ok=True)
    sys.stdout.reconfigure(line_buffering=True)
    print(torch.cuda.get_device_name() if ON_GPU else "No GPU: a rehearsal, with anyhead on both sides")

    begin, references, starting, failed = time.perf_counter(), {}, {}, []
    with tempfile.TemporaryDirectory() as root:
        for case in cases:
            config, settings, folder = CASES[case][0](), CASES[case][1], f"{root}/{case}"
            model_class = models.save(config, folder)
            if case.startswith("check"):
                references[case] = model = model_class(config).eval()
                models.randomize(model)
                for weight in model.parameters():  # the engines round them too
                    weight.data = weight.data.bfloat16().float()
                models.save_weights(model, folder)
            for name, backend in {"anyhead": "CUSTOM", "default": None if ON_GPU else "CUSTOM"}.items():
                engine = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
                log = arguments.logs / f"{case}-{name}.log"
                starting[case, name] = (
                    engine,
                    engine.submit(start, folder, backend, settings, arguments.compile, log),
                )

        ready = {case: {} for case in cases}
        for (case, name), (engine, started) in starting.items():
            try:
                print(f"{case:14} {name:8} {started.result()}; up by {time.perf_counter() - begin:.0f} s")
                ready[case][name] = engine
            except Exception:
                print(f"{case:14} {name:8} DID NOT START")
                traceback.print_exc()
        for case, engines in ready.items():
            try:
                if not (
                    check(case, references[case], engines) if case in references else compare(case, engines)
                ):
                    failed.append(case)
            except Exception:  # the other cases are still worth their start
                traceback.print_exc()
                failed.append(case)
    for process in multiprocessing.active_children():
        process.kill()
    print(f"{time.perf_counter() - begin:.0f} s; failed: {', '.join(failed) or 'none'}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
