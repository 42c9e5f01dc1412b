"""Whether anything in a module could tell that two equal values have become one."""

import functools
import re
from collections.abc import Hashable, Sequence

from relax_cse.analysis import types
from relax_cse.analysis.constants import ConstantNumbers
from relax_cse.analysis.effects.calls import Calls, Place, Root
from relax_cse.analysis.effects.module_writes import ModuleWrites
from relax_cse.analysis.effects.write_log import Write
from relax_cse.analysis.scalars import has_opaque_scalar
from relax_cse.ir.ffi import handle
from relax_cse.ir.graph import CALL, IF, Node, Scope
from relax_cse.ir.program import Program
from relax_cse.ops.facts import lookup
from relax_cse.ops.reasons import Obstacle, Reason

# `Gradient` marks what it recomputes by this suffix alone, to which a counter may be added.
_RECOMPUTED = re.compile(r"_cp_?\d*$")


def is_recomputed(node: Node) -> bool:
    name = node.var.name
    return "_cp" in name and _RECOMPUTED.search(name) is not None


class Effects:
    """Merging a later value into an earlier one is invisible if all of these hold.

    1. Computing it does nothing but give a result (`barrier`).
    2. Its operands hold the same bits both times (`operand_written`).
    3. Neither result is written once it exists, as the two will share storage (`result_written`).
    """

    def __init__(self, program: Program, exempt: frozenset[str]) -> None:
        self._program = program
        self._constants = ConstantNumbers()
        self._calls = Calls(program, exempt)
        self._barriers: dict[Node, Obstacle | None] = {}  # the first in the bodies of each owner

    @functools.cached_property
    def _writes(self) -> ModuleWrites:
        """No kernel is read until some merge or rewrite depends on what is written."""
        return ModuleWrites(self._program, self._calls, self._constants)

    @functools.cached_property
    def calls(self) -> Calls:
        return self._writes.calls  # which by then knows what each function does

    @property
    def called(self) -> dict[Node, None]:
        return self._writes.called

    @property
    def writes_constants(self) -> bool:
        return bool(self._writes.constants)

    def barrier(self, node: Node) -> Obstacle | None:
        """Why `node` must run even if an equal computation has."""
        if node.kind is IF:
            return self._program.graph_of(node).bottom_up(node, self._barriers, self._first_barrier)
        if node.kind is CALL and not self.calls.is_plain(node.op):
            reason = self.calls.effect(node).barrier
            return reason and Obstacle(reason, node)
        if node.kind is CALL and self.writes_constants:
            constant = self.calls.constant(node)  # then the call no longer says what it holds
            if constant is not None and self.is_written_constant(constant.value):
                return Obstacle(Reason.CONSTANT_WRITTEN, node)
        return None

    def _first_barrier(self, _owner: Node, children: list[Node]) -> Obstacle | None:
        for child in children:
            if child.kind is IF and (obstacle := self._barriers[child]):
                return obstacle
            if has_opaque_scalar(child):
                return Obstacle(Reason.IMPURE, child)
            if child.kind is CALL and (obstacle := self.barrier(child)):
                return obstacle
        return None

    def operand_written(self, earlier: Node, later: Node) -> Obstacle | None:
        log = self._writes.logs.get(later.scope.function)
        if log is None:
            return None
        for place in self._reads(later):
            if write := log.first_between(place, earlier.position, later):
                subject = place if isinstance(place, Node) else None
                return _obstacle(Reason.OPERAND_WRITTEN, subject, write)
        return None

    def has_writes(self, node: Node) -> bool:
        """Whether anything at all is written in the function around `node`."""
        return node.scope.function in self._writes.logs

    def writes_tensors(self, node: Node) -> bool:
        """As `has_writes`, leaving aside hidden state."""
        log = self._writes.logs.get(node.scope.function)
        return log is not None and not log.reaches_only(Root.HIDDEN)

    def clobbered(self, value: Node | None, since: Node, reader: Node) -> Obstacle | None:
        """A write to `value` on a path from `since` to `reader`. None stands for any value."""
        log = self._writes.logs.get(reader.scope.function)
        write = log.first_between(value, since.position, reader) if log else None
        return write and _obstacle(Reason.OPERAND_WRITTEN, value or since, write)

    def is_ever_written(self, value: Node, user: Node) -> bool:
        """Whether `value` may change at any time while the function around `user` runs."""
        log = self._writes.logs.get(user.scope.function)
        return log is not None and log.first_after(value, -1) is not None

    def is_target(self, node: Node) -> bool:
        """Whether a write is aimed at `node` or at a view of it, not just at what may overlap."""
        log = self._writes.logs.get(node.scope.function)
        return log is not None and log.reaches(node)

    def written_in_branch(self, node: Node, branch: Scope | None = None) -> bool:
        """Whether an operand of `node` may be written between the start of `branch` and it."""
        log = self._writes.logs.get(node.scope.function)
        start = (branch or node.scope.body).start
        return log is not None and any(
            log.first_between(place, start, node) for place in self._reads(node)
        )

    def result_written(self, node: Node, since: Node | None = None) -> Obstacle | None:
        """A write that may change `node` once it exists, or once `since` does."""
        since = since or node
        log = self._writes.logs.get(since.scope.function)
        write = log.first_after(node, since.position) if log else None
        return write and _obstacle(Reason.RESULT_WRITTEN, node, write)

    def killed(self, node: Node, since: Node | None = None) -> Obstacle | None:
        since = since or node
        log = self._writes.logs.get(since.scope.function)
        write = log.first_after(node, since.position, kills_only=True) if log else None
        return write and _obstacle(Reason.KILLED, node, write)

    def is_written_constant(self, tensor: object) -> bool:
        written = self._writes.constants
        return bool(written) and self._constants.of(tensor) in written

    def may_be_pooled(self, ty: object) -> bool:
        """Whether a new constant of this type could equal, and so become, one that is written."""
        layouts = self._writes.constant_layouts
        return (
            bool(layouts) and (types.dtype_of(ty), (*(types.static_extents(ty) or ()),)) in layouts
        )

    def constant_bits(self, tensor: object) -> Hashable:
        """Equal for constants with the same bits."""
        return self._constants.of(tensor)

    def constant_key(self, tensor: object) -> Hashable:
        """The same, unless a write may come to part them."""
        number = self._constants.of(tensor)
        return ("written", handle(tensor)) if number in self._writes.constants else number

    def _reads(self, node: Node) -> Sequence[Place]:
        facts = lookup(node.op)
        reads: list[Place] = [*node.operands] if facts is None or facts.reads_elements else []
        if node.kind is IF:
            reads += self._program.graph_of(node).captures(node)
        if self._writes.constants and (
            node.kind is IF or (node.kind is CALL and self.calls.invocation(node).callee.function)
        ):
            reads.append(Root.OUTSIDE)  # the body may hold one of them
        return reads


def _obstacle(reason: Reason, subject: Node | None, write: Write) -> Obstacle:
    return Obstacle(Reason.KILLED if write.kills else reason, subject, write.writer)
