"""The ops that tracers and autograd see."""
