"""Makes Triton's interpreter quicker, and its products alike on every CPU."""

from dataclasses import replace
from functools import cache


@cache
def prepare_the_interpreter():
    _speed_up()
    _make_products_symmetric()


def _make_products_symmetric():
    """On a GPU a·bᵀ and b·aᵀ have the same bits, as the backward pass needs. In a BLAS they may not."""
    import numpy as np
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def create_dot(self, a, b, acc, *precision):
        product = np.matmul(a.data, b.data, dtype=np.float64).astype(acc.data.dtype)
        return TensorHandle(product + acc.data, acc.dtype.scalar)

    InterpreterBuilder.create_dot = create_dot


def _speed_up():
    """At each operation it would patch the language, build its types anew, and check for overflow."""
    import triton.language as tl
    from triton.runtime import interpreter

    patched_for = set()
    numpy_dtypes, attributes = {}, {}

    def call(self, *args, patching=interpreter.InterpretedFunction.__call__, **kwargs):
        module = self.fn.__module__
        if module.startswith("anyhead") or module in patched_for:
            return self.rewrite()(*args, **kwargs)
        patched_for.add(module)
        return patching(self, *args, **kwargs)

    def numpy_dtype(dtype, look_up=interpreter._get_np_dtype):
        name = dtype.scalar.name
        if name not in numpy_dtypes:
            numpy_dtypes[name] = look_up(dtype)
        return numpy_dtypes[name]

    def make_block_type(self, element_ty, shape, usual=tl.block_type.__init__):
        if (key := (element_ty.name, *map(int, shape))) not in attributes:
            usual(self, element_ty, shape)
            attributes[key] = vars(self).copy()
        vars(self).update(attributes[key])

    def make_tensor(self, handle, type, usual=tl.tensor.__init__):
        if type.name not in attributes:
            usual(self, None, type)
            attributes[type.name] = vars(self).copy()
        vars(self).update(attributes[type.name], handle=handle, type=type)

    tl.block_type.__init__, tl.tensor.__init__ = make_block_type, make_tensor
    interpreter.InterpretedFunction.__call__ = call
    interpreter._get_np_dtype = numpy_dtype
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
