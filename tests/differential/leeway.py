"""How closely results must agree where bits may change. Each class watches a run of the oracle."""

import numpy as np

_REGROUPED = {"multiply", "square", "sum", "mean", "matmul"}
_JUMPS = """astype ceil divide equal floor greater greater_equal less less_equal not_equal sqrt
trunc""".split()


def value(one, other):
    return np.array_equal(one, other, equal_nan=one.dtype.kind == "f")


def tolerance(one, other):
    if one.dtype.kind != "f":
        return value(one, other)
    scale = np.abs(one[np.isfinite(one)]).max(initial=1).astype(float)
    return np.allclose(one, other, 0, 256 * np.finfo(one.dtype).eps * scale, equal_nan=True)


def shape(_one, _other):
    return True


class FastMath:
    """It may flip the sign of a zero, and swap the operands of `maximum` and `minimum`.

    Where it regroups, it also rounds otherwise, and takes all values to be finite.
    """

    def __init__(self):
        self.agree, self.if_regrouped = value, tolerance

    def __call__(self, name, _function, operands):
        floats = [x for x in operands if isinstance(x, np.ndarray) and x.dtype.kind == "f"]
        is_steep = name in ("divide", "sqrt") and floats and not (abs(floats[-1]) > 0.01).all()
        jumps = floats and name in _JUMPS and name not in ("divide", "sqrt")
        if is_steep or jumps or not all((abs(each) < 1000).all() for each in floats):
            self.if_regrouped = shape
        if (name == "divide" and not operands[1].all()) or (
            name in ("maximum", "minimum") and any((each != each).any() for each in operands)
        ):
            self.agree = self.if_regrouped = shape


class Schedules:
    """They regroup sums and skip the rounding of products, which shows only if those do round."""

    def __init__(self):
        self.agree = value

    def __call__(self, name, function, operands):
        if self.agree is tolerance and name in _JUMPS:
            self.agree = shape
        elif self.agree is value and name in _REGROUPED and operands[0].dtype.kind == "f":
            sizes = [np.where(np.isfinite(each), abs(each), 0) for each in operands]
            if not value(function(*sizes), function(*(each.astype("g") for each in sizes))):
                self.agree = tolerance
