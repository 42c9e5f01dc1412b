"""Why a binding was merged or rewritten, or why it was not."""

import enum
from typing import NamedTuple

from relax_cse.ir.graph import Node


class Reason(enum.Enum):
    """The ground of a decision. `EQUAL` is a merge or a rewrite, and any other is a refusal."""

    EQUAL = "equal"

    # The computation has to run each time.
    IMPURE = "impure"
    WRITES = "writes"
    RANDOM = "random"
    STATEFUL = "stateful"
    ALLOCATES = "allocates"
    COLLECTIVE = "collective"
    CHECKPOINT = "checkpoint"
    UNKNOWN = "unknown"
    EXEMPT = "exempt"
    CHECKS = "checks"

    # Something else in the program could tell the two values apart.
    OPERAND_WRITTEN = "operand_written"
    RESULT_WRITTEN = "result_written"
    CONSTANT_WRITTEN = "constant_written"
    KILLED = "killed"

    # The earlier variable cannot, or should not, take the later one's place.
    OUT_OF_SCOPE = "out_of_scope"
    TYPE = "type"
    RECOMPUTED = "recomputed"
    SEALED = "sealed"

    # The rewrite would be right, but no gain.
    OUTPUT = "output"
    CHEAP = "cheap"
    ABSORBED = "absorbed"
    MEMORY = "memory"
    TOO_LARGE = "too_large"

    # Only `why_not` gives this: the rule does not fit.
    NO_MATCH = "no_match"

    # A constant expression has no value that could be stored.
    UNDEFINED = "undefined"
    NOT_EVALUATED = "not_evaluated"


class Obstacle(NamedTuple):
    """What stands in the way of a merge: `culprit` does something to `subject`."""

    reason: Reason
    subject: Node | None = None
    culprit: Node | None = None
