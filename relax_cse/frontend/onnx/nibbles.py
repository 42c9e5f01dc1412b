"""Numbers of fewer than 8 bits, which stay packed until a kernel reads them."""

import math
from typing import Any, NamedTuple

import numpy as np

from relax_cse.frontend.tensors import layout
from relax_cse.frontend.tensors.tensor import Tensor, compute, constant


class Nibbles(NamedTuple):
    """A weight of int4 or uint4. It is no `Tensor`, since only dequantising ops take it."""

    values: Any  # an array with a byte for each

    def as_bytes(self) -> Tensor:
        return constant(self.values)

    @property
    def offset(self) -> int:
        """What `packed` has added to each."""
        return 8 if self.values.dtype == "int8" else 0

    def packed(self) -> Tensor:
        """Two to a byte along the last axis, which is filled up to an even length."""
        widths = [(0, 0)] * (self.values.ndim - 1) + [(0, self.values.shape[-1] % 2)]
        natural = np.pad(self.values + self.offset, widths).astype("uint8")
        return constant(natural[..., ::2] | natural[..., 1::2] << 4)

    def numbers(self) -> Tensor:
        """As int32."""
        if math.prod(self.values.shape) < 2:
            return self.as_bytes()
        return layout.narrow(unpacked(self.packed(), 4), -1, 0, self.values.shape[-1]) - self.offset


def unpacked(x: Tensor, bits: int) -> Tensor:
    """The numbers in each row of bytes, as int32. A byte's low bits come first."""
    count, mask = 8 // bits, (1 << bits) - 1

    def element(at: Any, data: Any) -> Any:
        shift = (at[-1] % count * bits).astype("int32")
        return data(*at[:-1], at[-1] // count).astype("int32") >> shift & mask

    return compute("unpack", (*x.shape[:-1], x.shape[-1] * count), element, x)
