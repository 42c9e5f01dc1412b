"""On import, refuse a TVM whose node layout or faults this package was not written for."""

import importlib
import re

_MEND = 'pip install "apache-tvm>=0.27,<0.28" "apache-tvm-ffi>=0.1.14.post0,<0.1.15"'


def _require(module: str, package: str, supported: str, pattern: str) -> None:
    need = f"relax_cse needs {package} {supported}"
    try:
        found = str(getattr(importlib.import_module(module), "__version__", "an unknown version"))
    except (ImportError, OSError, RuntimeError) as error:
        raise ImportError(f"{need}, which failed to load ({error}). Run: {_MEND}") from error
    if not re.match(pattern, found):
        raise ImportError(f"{need}, but found {found}. Run: {_MEND}")


# tvm-ffi goes first, since TVM may crash while it loads against the wrong one.
_require("tvm_ffi", "apache-tvm-ffi", "0.1.14.post0 or a later 0.1.14", r"0\.1\.14\.post\d")
_require("tvm", "apache-tvm", "0.27", r"0\.27(?!\d)")
