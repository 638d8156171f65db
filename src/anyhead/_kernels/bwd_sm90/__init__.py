"""The main passes of the backward pass on sm_90, for calls with no mask, bias or dropout."""
