"""Few rows and many keys, on the tensor cores of sm_80 and later. Part of the mma family."""
