"""Whether this vLLM is one that the plugin knows, and whether its user asked for anyhead."""

from typing import Any

RELEASES = ("0.26", "0.36")
BACKEND_PATH = "anyhead._adapters.vllm.plugin.Backend"


def release() -> str:
    import vllm

    return ".".join(vllm.__version__.split(".")[:2])


def check_release() -> None:
    # Not an ImportError, whose text vLLM would drop.
    if release() not in RELEASES:
        raise RuntimeError(
            f"vLLM is {release()}, but anyhead supports {' and '.join(RELEASES)}; "
            "install one of those, or choose another attention backend"
        )


def is_anyhead(backend: Any) -> bool:
    """`backend` is a member of vLLM's `AttentionBackendEnum`, or None."""
    return backend is not None and backend.is_overridden() and backend.get_path() == BACKEND_PATH
