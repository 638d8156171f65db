"""A scale that is a tensor, such as a learnt one."""

from torch import Tensor

from anyhead._api import checks
from anyhead._api.checks.options import sum_dtype
from anyhead._spec.options import Options


def with_scale_in_q(q: Tensor, options: Options) -> tuple[Tensor, Options]:
    """The kernels take a number. In Q, the scale gets its gradient and the host need not read it."""
    scale = options.scale
    if not isinstance(scale, Tensor):
        return q, options
    checks.tensor("q", q, dtypes=checks.FLOATS)
    checks.tensor("scale", scale, dtypes=checks.FLOATS, device=None if scale.is_cpu else q.device)
    if scale.numel() != 1:
        raise ValueError(f"scale has shape {tuple(scale.shape)}; give it one element, or multiply q by it")
    # With an axis it makes the product wide, so neither it nor its gradient is rounded to q's dtype.
    factor = scale.to(q.device, sum_dtype(q)).reshape(1)
    return (q * factor).to(q.dtype), options._replace(scale=1.0)
