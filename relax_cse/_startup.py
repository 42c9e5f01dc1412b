"""Tells the command from a program that imports the package."""

import os
import sys


def is_command() -> bool:
    """Whether this process is `relax-cse` or `python -m relax_cse`, and has not yet loaded TVM.

    The command must answer `--help` at once, and report a broken TVM in its own words. Any other
    import has to load TVM, since that is what registers the passes and the pipeline.
    """
    if "tvm" in sys.modules or not sys.argv:
        return False
    if sys.argv[0] == "-m":  # so it stays until Python has found the module
        return sys.orig_argv[-len(sys.argv)] in ("relax_cse", "-mrelax_cse")
    return os.path.splitext(os.path.basename(sys.argv[0]))[0] == "relax-cse"
