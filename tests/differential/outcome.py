"""What can be seen of a run from outside, and the host that programs run against."""

from typing import NamedTuple

import numpy as np

_NUMBERS = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, -2.5, 3.0, -7.0, 1.5, 4.0]
_SPECIAL = [np.nan, np.inf, -np.inf, 0.1]


class Trial(NamedTuple):
    """One way to call `main`."""

    flags: tuple
    sizes: tuple  # of the symbols
    aliased: bool = False  # the last two arguments are one tensor
    special: bool = False  # some elements are not finite, or have every digit
    calls: int = 1  # a second call shows what the first did to constants and hidden state


TRIALS = [
    Trial((True, False), (3, 2), special=True, calls=2),
    Trial((False, True), (2, 2), aliased=True),
]


def arguments(function, trial):
    rng, flags, sizes, arrays = np.random.default_rng(0), iter(trial.flags), {}, []
    for ty in (param.ty for param in function.params):
        dtype = np.dtype(str(ty.dtype.dtype))
        shape = [
            size.value
            if hasattr(size, "value")
            else sizes.setdefault(size, trial.sizes[len(sizes) % 2])
            for size in ty.shape.values
        ]
        numbers = np.array(_NUMBERS + _SPECIAL * (trial.special and dtype.kind == "f"))
        data = numbers[rng.integers(len(numbers), size=shape)]
        data = data if dtype.kind == "f" else (40 * data).astype("int64")
        arrays.append(np.array(next(flags) if dtype.kind == "b" else data).astype(dtype))
    if trial.aliased and len({(each.shape, each.dtype) for each in arrays[-2:]}) == 1:
        arrays[-1] = arrays[-2:][0]
    return arrays


class Host:
    """The packed functions. Each takes NumPy views of its arguments, and notes its call."""

    def __init__(self):
        self.events = []
        self._kept = []

    def print(self, x):
        self.events.append(("print", x.copy()))

    def keep(self, x):
        self.events.append(("keep", x.copy()))
        self._kept.append(x)

    def poke(self):
        self.events.append(("poke", np.zeros(0)))
        for x in self._kept:
            x += x.dtype.type(1)

    def draw(self, x):
        self.events.append(("draw", x.copy()))
        return np.full_like(x, len(self.events) % 100)


class Outcome(NamedTuple):
    values: list  # labelled arrays: the effects in order, the results, and the arguments after
    shared: set  # the pairs of positions, among arguments and results, that share storage
    failed: bool  # whether a check did


class CheckFailed(Exception):
    pass


def observe(call, arrays, host, calls):
    """`call` runs `main` on `arrays`, and returns views of its results or raises `CheckFailed`."""
    exposed, failed = list(arrays), False
    for _ in range(calls):
        try:
            results = call()
        except CheckFailed:
            results, failed = [], True
            host.events.append(("failure", np.zeros(0)))
        exposed += results
        host.events += [("result", each.copy()) for each in results]
        host.events += [("argument", each.copy()) for each in arrays]
    places = {}
    for index, array in enumerate(exposed):
        places.setdefault(array.ctypes.data, []).append(index)
    shared = {(i, j) for group in places.values() for i in group for j in group if i < j}
    return Outcome(host.events, shared, failed)


def same_bits(one, other):
    """All NaNs count as one, since no pass promises to keep their payloads."""
    if one.tobytes() == other.tobytes():
        return True
    nans = one != one
    return (nans == (other != other)).all() and one[~nans].tobytes() == other[~nans].tobytes()


def difference(expected, got, agree=same_bits):
    """The first thing that differs between two outcomes, or None."""
    for index, ((label, one), (other_label, other)) in enumerate(
        zip(expected.values, got.values, strict=False)
    ):
        is_alike = (label, one.shape, one.dtype) == (other_label, other.shape, other.dtype)
        if not (is_alike and agree(one, other)):
            return f"event {index} was {label} {one!r}, and is {other_label} {other!r}"
    if len(expected.values) != len(got.values):
        return f"there were {len(expected.values)} events, and are {len(got.values)}"
    return None
