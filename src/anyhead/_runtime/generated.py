"""Device functions that are written at run time."""

import hashlib
import linecache
from pkgutil import resolve_name
from textwrap import indent

import triton

from anyhead._runtime import compat


def function_from(parameters: str, body: str, names: str) -> compat.HeldFunction:
    """`names` says where the dict of its globals is, so that another process can make it again."""
    name = f"inlined_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
    source, file = f"def {name}({parameters}):\n{indent(body, '    ')}\n", f"<anyhead {name}>"
    linecache.cache[file] = (len(source), None, source.splitlines(True), file)  # Triton reads the source
    scope = resolve_name(names) | {"__name__": __name__}
    exec(compile(source, file, "exec"), scope)
    function = triton.jit(scope[name])
    compat.hash_callees_first(function)
    return compat.HeldFunction(function, (function_from, (parameters, body, names)))
