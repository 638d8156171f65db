"""The main passes of the backward pass on mma.sync, for sm_75 to sm_89 and sm_12x."""
