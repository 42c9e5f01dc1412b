"""What can be known of an op or a packed function."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from relax_cse.ops.reasons import Reason


class Work(enum.Enum):
    """How an op goes over its data, which decides what it costs and what it fuses with."""

    RESHAPE = enum.auto()  # the same elements in the same order
    MOVE = enum.auto()  # each element of the result is one of an operand's, or is made up
    ELEMENTWISE = enum.auto()
    REDUCE = enum.auto()
    OTHER = enum.auto()


class Axes(NamedTuple):
    """The attribute in which an op names an axis, or several."""

    field: str = "axis"
    is_set: bool = False  # their order means nothing
    of_result: bool = False  # counted in the result, not in the first operand
    default_step: int = 0  # None means every axis: in order if this is 1, and reversed if -1


@dataclass(frozen=True)
class Facts:
    """Integers index the arguments of a call."""

    # What a call does beyond computing a new value. `declare` sets these.
    barrier: Reason | None = None  # why two equal calls must both run
    writes: tuple[int, ...] = ()
    aliases: tuple[int, ...] = ()  # the result may share storage with these
    has_state: bool = False  # it may change state of its own, and return a part of it
    kills: bool = False  # the write also ends the variable's life, even that of a shape
    writes_inside: tuple[int, ...] = ()  # objects, whose insides no tensor from the host can show
    mirror: str | None = None  # gives the same result with the two operands swapped
    mirror_needs_integers: bool = False

    # What it reads, and how it can fail.
    reads_elements: bool = True  # or only shapes and dtypes
    reads_first: bool = True  # or only the shape and dtype of its first argument
    takes_shape: bool = False  # as an argument, of which the type says all
    axes: Axes | None = None
    divides: bool = False  # by its second argument
    indexes: bool = False  # some argument's values pick addresses, and are not checked
    asserts: bool = False  # it makes a check that may fail

    # Its algebra.
    neutral: int | None = None  # f(x, this) is x
    is_involution: bool = False  # f(f(x)) is x
    is_idempotent: bool = False  # f(f(x)) is f(x)
    keeps_integers: bool = False  # f(x) is x, if that is an integer
    keeps_equals: bool = False  # f(x, x) is x
    broadcasts: bool = True  # if it is elementwise, its operands do so as NumPy's do
    mixes_rows: bool = False  # it keeps the shape, and mixes elements only along its axes
    fill: int | None = None  # the value of every element of the result
    spreads: int | None = None  # every element of the result is one of this argument's

    # What lowering makes of it.
    work: Work = Work.OTHER
    is_costly: bool = False  # for each element, it takes far longer than a copy
    is_contraction: bool = False  # a matmul or a convolution, which takes an epilogue
    sums: bool = False  # many terms, so narrow floats need a wider type to add up in
    sorts: bool = False  # its operand, in a library that knows only some dtypes
    fuses_only_if_static: bool = False
    may_only_copy: bool = False  # in some cases it just copies, and lowering makes that a view
    may_copy_integers: bool = False  # the same, but only for unsigned integers or booleans
    cancels: bool = False  # a kernel that reads both operands from one buffer gives a constant
    may_overflow: bool = False  # on integers
    simplifies_only_zero: bool = False  # any other inline float gives the bits of a bound one


class Convention(NamedTuple):
    """How an op passes its operands on to the callee, which is the first of them."""

    in_tuple: bool = False  # the arguments come as one tuple
    fills_result: bool = False  # the result is allocated first, and passed after them
    in_place: bool = False  # its attributes list arguments that are written, and returned
    pure: bool = True
    runs_closure: bool = False
