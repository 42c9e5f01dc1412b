"""Python's cycle collector."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused_collector(is_wanted: bool = True) -> Iterator[None]:
    """Hold off Python's cycle collector, which would scan a growing graph again and again.

    Only a thread that finds it on turns it off, and each that does turns it on again. So it ends
    as it began however threads overlap, and no run holds it off for longer than itself.
    """
    if not is_wanted or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        # All that the block made is still in the youngest generation, and little of it is left.
        # A cycle among that may hold gigabytes of constants, which the collector does not weigh.
        gc.collect(0)
