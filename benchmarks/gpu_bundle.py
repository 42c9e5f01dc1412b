"""Packs CUDA builds for a machine with no network: python -m benchmarks.gpu_bundle OUT.tar.xz

There, with the same version of Python: tar xf OUT.tar.xz && python3 bundle/run.py

The bundle has the libraries, their inputs, the results of plain CPU builds, and what runs them:
TVM without its compiler, NumPy, and if CUDA is installed here, machine code and CUDA's runtime.
"""

import argparse
import hashlib
import importlib.metadata
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tvm
import tvm.support.nvcc
from tvm.target import Target

import relax_cse
from tests.backend.programs import CONTROL, KERNELS, arguments, expression, run
from tests.backend.test_gpu import program

LIMIT = 60e6
_PACKAGES = "apache-tvm", "apache-tvm-ffi", "ml_dtypes", "numpy", "typing_extensions"
_UNNEEDED = {"3rdparty", "__pycache__", "include", "libtvm_compiler.so", "src", "tests", "web"}
_TIMED = {
    "large matmul": ("R.matmul(a, b)", "768 768", "768 768"),
    "large softmax": ("R.nn.softmax(a)", "512 1024"),
    "large convolution": ("R.nn.conv2d(a, b, padding=1)", "1 64 56 56", "64 64 3 3"),
    "long batch": ("R.matmul(a, b)", "70000 4 4", "70000 4 4"),
    "scan": ("R.cumsum(a, 1)", "8 5000 int32"),
}


def cases(pattern: str) -> Iterator[tuple[str, tvm.IRModule]]:
    for name in filter(
        lambda name: pattern in name, [*KERNELS, *CONTROL, "training step", *_TIMED]
    ):
        yield name, expression(*_TIMED[name]) if name in _TIMED else program(name)


def add_case(folder: Path, name: str, mod: tvm.IRModule, target: Target) -> None:
    stem = folder / "cases" / name.replace(" ", "_")
    built, inputs = relax_cse.build(mod, target), arguments(mod, n=37, m=70)
    built.export_library(f"{stem}.so")
    np.savez(f"{stem}.in.npz", *inputs)
    np.savez(f"{stem}.out.npz", *run(relax_cse.build(mod, optimize=False, schedule=False), inputs))
    for part in built.mod.imports[0].imports if shutil.which("nvcc") else ():
        source = part.inspect_source()
        with target:
            code = tvm.support.nvcc.compile_cuda(source, target_format="fatbin", compiler="nvcc")
        (folder / "code" / hashlib.sha256(source.encode()).hexdigest()).write_bytes(code)


def add_runtime(folder: Path) -> None:
    for file in (file for name in _PACKAGES for file in importlib.metadata.files(name) or ()):
        if _UNNEEDED.isdisjoint(file.parts) and ".." not in file.parts:
            (copy := folder / "packages" / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file.locate(), copy)
    for library in sorted(Path("/usr/local").glob("cuda*/lib*/libcudart.so.13"))[-1:]:
        shutil.copy(library, folder)
    shutil.copy(Path(__file__).with_name("gpu_run.py"), folder / "run.py")
    (folder / "python").write_text("{}.{}".format(*sys.version_info))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("output", type=Path)
    parser.add_argument("--arch", default="sm_90")
    parser.add_argument("--only", default="", help="the cases whose names have this in them")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "bundle")
        for part in "cases", "code":
            (folder / part).mkdir(parents=True)
        for name, mod in cases(options.only):
            add_case(folder, name, mod, Target({"kind": "cuda", "arch": options.arch}))
        add_runtime(folder)
        with tarfile.open(packed := Path(scratch, "packed"), "w:xz", preset=1) as archive:
            archive.add(folder, "bundle")
        if (size := packed.stat().st_size) >= LIMIT:
            raise SystemExit(f"the bundle has {size / 1e6:.0f} MB, which is too many")
        shutil.move(packed, options.output)
    print(f"Wrote {options.output}, of {size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
