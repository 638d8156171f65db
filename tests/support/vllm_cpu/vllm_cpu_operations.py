"""The few compiled operations that vLLM's CPU worker cannot do without, in PyTorch. None is attention."""

import torch
from torch.nn.functional import linear, silu

_library = torch.library.Library("_C", "FRAGMENT")


def _define(schema, function):
    _library.impl(_library.define(schema), function, "CompositeExplicitAutograd")


def _prepack(weight, out, isa):
    out.copy_(weight)


def _experts(out, x, gate_up, down, gate_up_bias, down_bias, shares, chosen, is_weighted, activation, isa):
    assert not is_weighted and activation in ("silu", "swigluoai")
    total = torch.zeros_like(out)
    for i in range(len(gate_up)):
        both = linear(x, gate_up[i], None if gate_up_bias is None else gate_up_bias[i])
        if activation == "silu":
            gate, up = both.chunk(2, -1)
            hidden = silu(gate) * up
        else:  # gpt-oss
            gate, up = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
            hidden = silu(1.702 * gate) / 1.702 * (up + 1)
        share = (shares * (chosen == i)).sum(1, keepdim=True)
        total += share * linear(hidden, down[i], None if down_bias is None else down_bias[i])
    out.copy_(total)


_define("init_cpu_memory_env(int[] nodes) -> ()", lambda nodes: None)
_define("prepack_moe_weight(Tensor weight, Tensor(a!) out, str isa) -> ()", _prepack)
_define(
    "cpu_fused_moe(Tensor(a!) out, Tensor x, Tensor gate_up, Tensor down, Tensor? gate_up_bias, "
    "Tensor? down_bias, Tensor shares, Tensor chosen, bool is_weighted, str activation, str isa) -> ()",
    _experts,
)
# Layers look these up as they are built, and then run in PyTorch.
for _name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "gelu_new", "gelu_fast", "gelu_quick"):
    _library.define(f"{_name}(Tensor(a!) out, Tensor x) -> ()")


def _unpinned(make):
    return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)


# Pinning needs a GPU, and some of vLLM asks for it on any platform.
torch.empty, torch.zeros = _unpinned(torch.empty), _unpinned(torch.zeros)
