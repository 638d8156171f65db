"""A folder for each kernel. Its `launch` module gives a call's launches, and its `config` needs no Triton."""
