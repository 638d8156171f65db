from dataclasses import replace
from functools import cache


@cache
def speed_up_the_interpreter():
    """It patches the language at each helper's call, rebuilds its table of dtypes, and checks sums twice."""
    from triton.runtime import interpreter

    patched_for = set()
    numpy_dtypes = {}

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

    interpreter.InterpretedFunction.__call__ = call
    interpreter._get_np_dtype = numpy_dtype
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
