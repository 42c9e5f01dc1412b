"""`Model`: a library that is called with arrays, by name."""

import copy
import os
import threading
from collections.abc import Mapping
from typing import Any

from tvm_ffi import Tensor

from ..artifact.description import Port
from ..support.arguments import flag
from . import native
from . import threads as pools
from .calls import Caller
from .library import Source, opened
from .tensors import CPU


class _Turns(dict[int, threading.Lock]):
    """A lock for each process, since a fork may leave the parent's held."""

    def lock(self) -> threading.Lock:
        return self.get(process := os.getpid()) or self.setdefault(process, threading.Lock())


class Model:
    """A built library, ready to run. Threads may call it at once, and it works on after a fork.

    Args:
        path_or_executable: A library that was exported, or what `build` returns.
        device: `"cpu"`, `"cuda"`, or one such as `"cuda:1"`.
        threads: How many cores each call uses. The default is all that this process may use.
        weights: By name, for a library that was built with `prepare_weights`.

    Attributes:
        inputs, outputs: Each has a `name`, a `dtype` and a `shape`, in which a string is a symbol.
        state: The same, for the tensors that the model keeps from one call to the next.
    """

    def __init__(
        self,
        path_or_executable: Source,
        device: str = "cpu",
        threads: int | None = None,
        *,
        weights: Mapping[str, Any] | None = None,
    ) -> None:
        pools.check(threads)
        library = opened(path_or_executable)
        self._device = library.device_named(device)
        self._library = library.given(weights, self._device)
        self._count = threads or pools.default_count()
        self._callers: dict[str | None, Caller] = {}
        self._state: list[Tensor] = []  # which the next call fills, if it is empty
        # Each machine on a GPU would have a copy of the weights, so there one serves all.
        self._may_overlap = library.description.is_reentrant and self._device == CPU
        self._turns = _Turns()
        self.inputs: tuple[Port, ...] = library.model.inputs
        self.outputs: tuple[Port, ...] = library.model.outputs
        self.state: tuple[Port, ...] = library.model.state

    def run(
        self, inputs: Mapping[str, Any], *, numpy: bool = True, function: str | None = None
    ) -> dict[str, Any]:
        """The outputs as NumPy arrays. An input is anything with DLPack, and is not changed.

        Args:
            numpy: Without it, the outputs are TVM's tensors, and stay on the device.
            function: A public function to run in place of the model's own.
        """
        if numpy is not True:
            flag("numpy", numpy)
            native.load_rest()  # for the methods of its tensors
        caller = self._callers.get(function) or self._caller(function)
        if self._may_overlap and not caller.signature.state:
            return caller.call(inputs, self._state, numpy)
        with self._turns.lock():
            return caller.call(inputs, self._state, numpy)

    def reset(self) -> None:
        """Put the state back as it was in the model's file."""
        self._state = []

    def new_sequence(self) -> "Model":
        """A model with these very weights, and with state of its own, as it was in the file."""
        other = copy.copy(self)
        other.reset()
        other._turns = _Turns() if self._may_overlap else self._turns
        return other

    def _caller(self, function: str | None) -> Caller:
        if not isinstance(function, str | None):
            raise TypeError(f"function must be a name, not {function!r}")
        name = self._library.description.function if function is None else function
        caller = Caller(self._library, name, self._device, self._count)
        return self._callers.setdefault(function, caller)
