"""Each score option from its definition, in the order in which they apply, and values to test it with."""

import torch

# name: (scores, the option's value, each key's position less its query's) -> scores
DEFINITIONS = {
    "softcap": lambda scores, cap, ahead: cap * torch.tanh(scores / cap),
    "alibi_slopes": lambda scores, slopes, ahead: (
        scores - slopes.to(scores.dtype)[..., None, None] * ahead.abs()
    ),
}
# name: (batch, heads, device) -> a value that changes the result by far more than the tests' bounds
SAMPLES = {
    "softcap": lambda batch, heads, device: 2.0,
    "alibi_slopes": lambda batch, heads, device: 0.1 + torch.rand(batch, heads, device=device) / 4,
}
