"""Writes a folder that runs a library where only NumPy and `tvm_ffi` are installed."""

import platform
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from relax_cse.artifact import description, weights
from relax_cse.runtime import library, native
from relax_cse.runtime.tensors import CPU
from relax_cse.support.errors import InputError
from relax_cse_launch.supervisor import announce

PACKAGE = "relax_cse_runtime"
_SOURCE = Path(__file__).parents[1]
_PARTS = (
    "artifact/*.py",
    "runtime/*.py",
    "support/__init__.py",
    "support/arguments.py",
    "support/errors.py",
)
_INIT = '''"""Runs a library that relax_cse has built."""

from .runtime.model import Model

__all__ = ["Model"]
'''
# As on a machine that has no TVM, and without the wait for torch that `tvm_ffi` would add.
_TRIAL = f"""import sys
sys.modules["tvm"] = sys.modules["torch"] = None
sys.path.insert(0, sys.argv[1])
from {PACKAGE}.runtime.library import opened
try:
    opened(sys.argv[2])
except ValueError as error:
    sys.exit(str(error))
"""


def write(source: Path, folder: Path, wheel: str | None) -> list[str]:
    """Gives the names of its files. An earlier bundle in `folder` is replaced, and nothing else."""
    built_for, folder = library.architecture(source), folder.resolve()
    if built_for is None:
        raise InputError(f"{source} is no shared library for Linux. Build one with -o model.so")
    if not folder.parent.is_dir():
        raise InputError(f"cannot write {folder}: there is no folder {folder.parent}")
    with tempfile.TemporaryDirectory(prefix=".relax-cse-", dir=folder.parent) as scratch:
        announce("scratch", scratch)
        new = Path(scratch, "bundle")
        _copy_loader(new / PACKAGE)
        shutil.copyfile(source, new / source.name)
        if (beside := weights.file_beside(str(source))).is_file():
            shutil.copyfile(beside, new / f"{source.name}{weights.SUFFIX}")
        is_native = built_for == platform.machine()
        if wheel is None and is_native:
            _copy_installed_runtime(new / PACKAGE / "lib")
        else:
            found = Path(wheel) if wheel else _downloaded(built_for, Path(scratch))
            _extract_runtime(found, built_for, new / PACKAGE / "lib")
        if is_native:
            _describe(source, new)
        names = sorted(str(each.relative_to(new)) for each in new.rglob("*") if each.is_file())
        _put_in_place(new, folder, source.name)
    return names


def _copy_loader(package: Path) -> None:
    for path in (each for pattern in _PARTS for each in _SOURCE.glob(pattern)):
        (copy := package / path.relative_to(_SOURCE)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    (package / "__init__.py").write_text(_INIT)
    (package / "lib").mkdir()


def _copy_installed_runtime(lib: Path) -> None:
    version, (home, _) = native.load(), native.installed() or (Path(), "")
    for name in native.LIBRARIES:
        shutil.copyfile(home / name, lib / name)
    for licence in home.parents[1].glob("apache_tvm-*.dist-info/licenses/*"):
        shutil.copyfile(licence, lib / licence.name)
    (lib / native.VERSION_FILE).write_text(f"{version}\n")


def _downloaded(architecture: str, folder: Path) -> Path:
    wanted = f"apache-tvm=={native.load()}"
    options = (
        "--quiet",
        "--no-deps",
        "--only-binary=:all:",
        f"--platform=manylinux_2_28_{architecture}",
    )
    command = [sys.executable, "-m", "pip", "download", *options, "--dest", str(folder), wanted]
    if subprocess.run(command, capture_output=True).returncode:
        raise InputError(f"pip cannot download {wanted} for {architecture}. Give it with --wheel")
    return next(folder.glob("*.whl"))


def _extract_runtime(wheel: Path, architecture: str, lib: Path) -> None:
    if not zipfile.is_zipfile(wheel):
        raise InputError(f"{wheel} is no wheel")
    with zipfile.ZipFile(wheel) as archive:
        wanted = [f"tvm/lib/{name}" for name in native.LIBRARIES]
        if not {*wanted, "tvm/_version.py"} <= {*archive.namelist()}:
            raise InputError(f"{wheel} is no wheel of apache-tvm")
        version = native.version_in(archive.read("tvm/_version.py").decode())
        for name in wanted + [
            x for x in archive.namelist() if re.search("-info/licenses/[^/]+$", x)
        ]:
            (lib / Path(name).name).write_bytes(archive.read(name))
    own = library.architecture(lib / native.LIBRARIES[0])
    if own != architecture or not re.match(native.TVM, version):
        raise InputError(
            f"{wheel} is TVM {version} for {own}, where 0.27 for {architecture} is needed"
        )
    (lib / native.VERSION_FILE).write_text(f"{version}\n")


def _describe(source: Path, new: Path) -> None:
    """Also tries the bundle, since a library may call what TVM has only in its Python package."""
    found = library.opened(source)
    if found.description.device not in (None, "cpu"):
        raise InputError(
            f"{source} is for the device {found.description.device}, and a bundle is for a CPU"
        )
    if found.description.device is not None:
        (new / f"{source.name}.json").write_text(found.machine(CPU)[description.FUNCTION]())
    command = [sys.executable, "-B", "-c", _TRIAL, str(new), source.name]
    trial = subprocess.run(command, cwd=new, capture_output=True, text=True)
    if trial.returncode:
        raise InputError(f"with TVM's runtime alone, {trial.stderr.strip()[-500:]}")


def _put_in_place(new: Path, folder: Path, name: str) -> None:
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        new.replace(folder)
        return
    own = {PACKAGE, name, f"{name}.json", f"{name}{weights.SUFFIX}"}
    if not (folder / PACKAGE).is_dir() or {each.name for each in folder.iterdir()} - own:
        raise InputError(f"{folder} exists, and holds more than a bundle of {name}")
    # Not in the scratch folder, which is removed even if this process is killed.
    parked = folder.replace(f"{folder}.{new.parent.name[-8:]}.old")
    try:
        new.replace(folder)
    except OSError:
        parked.replace(folder)
        raise
    shutil.rmtree(parked)
