"""Prints what the installed vLLM needs on a CPU, and what its tests need."""

import re
from importlib.metadata import requires, version

FOR_GPUS_OR_MEDIA = (
    "apache-tvm|fastsafetensors|flashinfer|humming|instanttensor|nvidia|nvtx|PyNv|quack|tilelang|tokenspeed"
    "|torchaudio|torchcodec"
)

for requirement in requires("vllm"):
    if "extra ==" not in requirement and not re.match(FOR_GPUS_OR_MEDIA, requirement):
        # Any patch of PyTorch will do, since none of vLLM's compiled code runs.
        print(re.sub(r"^(torch(?:vision)?==\d+\.\d+)\.\d+", r"\1.*", requirement))
print("numpy<2.4")  # Triton 3.6's interpreter fails with later releases
print("pytest", "pytest-timeout", sep="\n")
if version("vllm").startswith("0.26."):
    print("transformers==5.17.*")  # 0.26 sets no upper bound, and predates later releases
