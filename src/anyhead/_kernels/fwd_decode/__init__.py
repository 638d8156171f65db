"""The forward pass for few rows and many keys, on the tensor cores of sm_80 and later. Family: mma."""
