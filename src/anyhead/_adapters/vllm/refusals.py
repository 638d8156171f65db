"""What no layer of anyhead's serves. vLLM keeps a backend's own verdict from one engine to the next."""

from typing import Any

from vllm.config import get_current_vllm_config


def check_layer(unknown_options: dict[str, Any]) -> None:
    for name, value in unknown_options.items():
        if value is not None:
            raise ValueError(
                f"this model's attention has {name}={value!r}, which anyhead does not serve; "
                "choose another attention backend"
            )
    config = get_current_vllm_config()
    for name in ("decode_context_parallel_size", "prefill_context_parallel_size"):
        if (size := getattr(config.parallel_config, name)) > 1:
            raise ValueError(f"{name} is {size}, but anyhead has no context parallelism in vLLM; use 1")
    if config.model_config is not None and (window := config.model_config.rswa_window) is not None:
        raise ValueError(
            f"rswa_window is {window}, but anyhead's windows do not keep the prompt in view; "
            "choose another attention backend"
        )
