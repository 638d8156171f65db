from dataclasses import replace
from functools import cache


@cache
def speed_up_the_interpreter():
    """Halves its time: it patches the language anew at each helper's call, and checks each sum twice."""
    from triton.runtime import interpreter

    def call(self, *args, patching=interpreter.InterpretedFunction.__call__, **kwargs):
        ours = self.fn.__module__.startswith("anyhead")
        return self.rewrite()(*args, **kwargs) if ours else patching(self, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
