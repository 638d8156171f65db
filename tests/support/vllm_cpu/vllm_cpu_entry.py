"""vLLM calls this before it can import a platform."""


def platform():
    return "vllm_cpu_platform.InterpretedPlatform"
