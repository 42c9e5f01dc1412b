"""Small changes to the floats that a source is given, which show how far each result follows."""

from typing import Any, NamedTuple

import numpy as np

from relax_cse.check.outcomes import is_float

# Larger weights are costly to copy. Smaller ones are apt to be bounds, factors of sizes and such.
WEIGHT_SIZES = range(9, 1 << 16)
COARSE = 2.0**-4  # relative, and far above any rounding
_LAST_BITS = {"float16": 2.0**-9, "bfloat16": 2.0**-6}  # a few units in the last place
_LAST_BITS_OF_WIDER = 2.0**-20
_ROUND_BITS = 6  # a number of so few significant bits is no result of rounding


def is_round(values: Any) -> Any:
    return np.ldexp(np.frexp(values.astype(np.float64))[0], _ROUND_BITS) % 1 == 0


class Jitter(NamedTuple):
    seed: int
    is_coarse: bool = False  # or else it changes only the last bits
    # Inputs that a change of last bits leaves alone, beside the round ones. If it moved a tie, it
    # would excuse `>=` for `>`. None stands for no input at all, and then ties are broken.
    exact: tuple[float, ...] | None = ()
    moves_zeros: bool = False  # as if they were ones

    def of_argument(self, value: Any, position: int) -> Any:
        if type(value) is tuple:
            return tuple(self.of_argument(each, position) for each in value)
        if not is_float(value):
            return value
        wide = value.astype(np.float64)
        moved = self._moved(
            value, position, (self.moves_zeros and not wide.any()) or self.exact is None
        )
        if self.is_coarse or self.exact is None:
            return moved
        is_kept = (is_round(wide) & bool(wide.any())) | np.isin(wide, self.exact)
        return np.where(is_kept, value, moved)

    def of_weight(self, weight: Any, position: int) -> Any:
        return self._moved(weight, -1 - position, False)

    def _moved(self, array: Any, stream: int, moves_zeros: bool) -> Any:
        rng = np.random.default_rng([self.seed, stream % 2**32])
        size = COARSE if self.is_coarse else _LAST_BITS.get(array.dtype.name, _LAST_BITS_OF_WIDER)
        noise, wide = size * rng.standard_normal(array.shape, np.float32), array.astype(np.float64)
        with np.errstate(all="ignore"):
            moved = np.where(moves_zeros & (wide == 0), noise, wide + wide * noise)
            narrow = moved.astype(array.dtype)
        return np.where(np.isfinite(narrow.astype(np.float64)), narrow, array)
