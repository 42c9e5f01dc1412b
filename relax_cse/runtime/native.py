"""Loads TVM's runtime library, and nothing of its compiler."""

import ctypes
import functools
import importlib
import importlib.util
import re
import sys
from pathlib import Path

FFI = r"0\.1\.14\.post\d"
TVM = r"0\.27(?!\d)"
LIBRARIES = "libtvm_runtime.so", "libtvm_runtime_extra.so"
VERSION_FILE = "TVM_VERSION"  # beside them, in a bundle

_INSTALL_FFI = 'pip install "apache-tvm-ffi>=0.1.14.post0,<0.1.15"'

try:
    import tvm_ffi
except (ImportError, OSError, RuntimeError) as error:
    raise ImportError(f"apache-tvm-ffi failed to load ({error}). Run: {_INSTALL_FFI}") from error
if not re.match(FFI, tvm_ffi.__version__):
    raise ImportError(
        f"TVM's runtime needs apache-tvm-ffi 0.1.14, but found {tvm_ffi.__version__}. "
        f"Run: {_INSTALL_FFI}"
    )


def installed() -> tuple[Path, str] | None:
    """The folder of an installed TVM's libraries, and its version."""
    spec = importlib.util.find_spec("tvm")
    if spec is None or spec.origin is None:
        return None
    package = Path(spec.origin).parent
    return package / "lib", version_in((package / "_version.py").read_text())


def version_in(source: str) -> str:
    found = re.search(r"__version__ = .*?['\"](.+?)['\"]", source)
    return found[1] if found else "unknown"


@functools.cache
def load() -> str:
    """Gives its version. An installed TVM goes before a bundle's, since a process takes one."""
    if sys.modules.get("tvm"):
        return _checked(str(sys.modules["tvm"].__version__))
    bundled, found = Path(__file__).parents[1] / "lib", installed()
    if bundled.is_dir() and not (found and re.match(TVM, found[1])):
        found = bundled, (bundled / VERSION_FILE).read_text().strip()
    if found is None:
        raise ImportError('TVM is not installed. Run: pip install "apache-tvm>=0.27,<0.28"')
    folder, version = found[0], _checked(found[1])
    for name in LIBRARIES:
        try:
            ctypes.CDLL(str(folder / name), ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise ImportError(f"TVM's runtime does not load on this machine: {error}") from None
    return version


def _checked(version: str) -> str:
    if not re.match(TVM, version):
        raise ImportError(f"the runtime of TVM 0.27 is needed, but that of {version} was found")
    return version


def load_rest() -> bool:
    """Imports all of TVM, if it is installed. Says whether that has added anything."""
    if "tvm.relax" in sys.modules or installed() is None:
        return False
    importlib.import_module("tvm.relax")
    return True


@functools.cache
def function(name: str) -> tvm_ffi.Function:
    load()
    return tvm_ffi.get_global_func(name)
