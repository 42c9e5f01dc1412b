"""Checks and times each library of a bundle on this machine's GPU. The bundle has it as run.py.

It needs only Python and NVIDIA's driver. `--emulator PLUGIN.py` rehearses it without a GPU.
"""

import argparse
import ctypes
import hashlib
import runpy
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent


def prepare(emulator):
    """TVM must be imported after this."""
    if (needed := (HERE / "python").read_text()) != "{}.{}".format(*sys.version_info):
        raise SystemExit(f"this bundle needs Python {needed}")
    sys.path.insert(0, str(HERE / "packages"))
    if emulator:
        runpy.run_path(emulator)
    elif (HERE / "libcudart.so.13").exists():
        ctypes.CDLL(str(HERE / "libcudart.so.13"))
    import tvm

    for part in "extra", "cuda":  # without its compiler, TVM does not load them itself
        try:
            ctypes.CDLL(
                str(HERE / f"packages/tvm/lib/libtvm_runtime_{part}.so"), ctypes.RTLD_GLOBAL
            )
        except OSError as error:
            raise SystemExit(f"CUDA cannot be loaded: {error}") from None

    def compiled(source, *_):
        return (HERE / "code" / hashlib.sha256(source.encode()).hexdigest()).read_bytes()

    if not emulator and any((HERE / "code").iterdir()):
        tvm.register_global_func("tvm_callback_cuda_compile", compiled, override=True)


def trial(library, seconds):
    """The largest error over each result's largest magnitude, and the fastest call."""
    import numpy as np
    import tvm
    import tvm.runtime.vm

    def leaves(value):
        if hasattr(value, "numpy"):
            return [value.numpy()]
        is_tuple = hasattr(value, "__len__") and type(value).__name__ != "Shape"
        return [x for item in value for x in leaves(item)] if is_tuple else [np.array(value)]

    inputs, wanted = ([*np.load(library.with_suffix(f".{n}.npz")).values()] for n in ("in", "out"))
    device = tvm.cuda()
    main = tvm.runtime.vm.VirtualMachine(tvm.runtime.load_module(str(library)), device)["main"]
    tensors = [tvm.runtime.tensor(each, device) for each in inputs]
    error, limit = 0.0, 1e-4
    for got, want in zip(leaves([main(*tensors), *tensors]), wanted, strict=True):
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return np.inf, limit, np.nan
        limit = 2e-2 if want.dtype == "float16" else limit
        got, want = got.astype("float64"), want.astype("float64")
        differs = (got != want) & ~(np.isnan(got) & np.isnan(want))
        scale = np.abs(want[np.isfinite(want)]).max(initial=0) or 1
        error = np.max([error, *np.abs(got[differs] - want[differs]) / scale])
    times, end = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        main(*tensors)
        device.sync()
        times.append(time.perf_counter() - start)
    return error, limit, min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulator", help="tests/cuda_emulator/plugin.py of a checkout")
    options = parser.parse_args()
    prepare(options.emulator)
    import tvm

    if not tvm.cuda().exist:
        raise SystemExit("no CUDA device was found")
    print(f"Device: {tvm.cuda().device_name}\n\n| Case | Error | Time (ms) |\n|---|---|---|")
    libraries, failed = sorted((HERE / "cases").glob("*.so")), 0
    for library in libraries:
        try:
            error, limit, seconds = trial(library, 0 if options.emulator else 0.2)
            is_right, cells = error < limit, f"{error:.0e} | {seconds * 1e3:.3f}"
        except Exception as cause:
            is_right, cells = False, f"{str(cause).strip()[:200]} |"
        failed += not is_right
        print(f"| {library.stem}{'' if is_right else ' FAILED'} | {cells} |", flush=True)
    print(f"\n{len(libraries) - failed} of {len(libraries)} right")
    raise SystemExit(failed > 0 or not libraries)


if __name__ == "__main__":
    main()
