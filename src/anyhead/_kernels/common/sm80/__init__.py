"""The products and loads of `fwd_sm80` and `bwd_sm80`."""
