"""What the kernels that multiply with mma.sync share: those for sm_75 to sm_89, and for sm_12x."""
