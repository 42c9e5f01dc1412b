"""What one call writes and what its result may share, behind any of Relax's calling conventions."""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import tvm

from relax_cse.analysis import types
from relax_cse.analysis.effects import views
from relax_cse.analysis.kernels import kernel_facts
from relax_cse.ir.ffi import handle, items, type_leaves
from relax_cse.ir.graph import LITERAL, TUPLE, Node
from relax_cse.ir.program import Callee, Program
from relax_cse.ops.facts import CONVENTIONS, OFFLOADED, Convention, Facts, facts_of, lookup, pick
from relax_cse.ops.reasons import Reason


class Root(enum.Enum):
    """Storage that no binding of the function at hand has made."""

    OUTSIDE = enum.auto()  # tensors that callers or unknown code can reach; any two may overlap
    HIDDEN = enum.auto()  # the insides of opaque objects, and the state of packed functions


Place = Node | Root


class Effect(NamedTuple):
    barrier: Reason | None = None  # why two equal calls must both run
    writes: Sequence[Place] = ()
    shares: Sequence[Place] = ()  # the result may hold or view these
    leaks: bool = False  # unknown code may keep what is written, and write to it again later
    kills: bool = False
    inside: Sequence[Place] = ()  # the objects among `writes` of which only the insides change


NO_EFFECT = Effect()


class Invocation(NamedTuple):
    """A call with its convention removed."""

    operand: Node | None  # the callee as a value; None for an op
    callee: Callee
    args: list[Node]
    convention: Convention


class Calls:
    def __init__(self, program: Program, exempt: frozenset[str]) -> None:
        self._program = program
        self._exempt = exempt
        self._invocations: dict[Node, Invocation] = {}
        self._computing: dict[tuple[int, int], bool] = {}  # by callee, and number of inputs
        self.kernel_facts = functools.cache(kernel_facts)
        self._kernel_only_copies = functools.cache(views.kernel_only_copies)
        self._constant_of = functools.cache(views.constant_of)
        self._holds_object = functools.cache(lambda node: types.holds_object(node.ty))
        # What each Relax function does, in terms of its parameters and captures.
        self.summaries: dict[Node, Effect] = {}

    @functools.cached_property
    def may_be_legalised(self) -> bool:
        """Whether no op still needs a kernel. A new one would get none, and a reshape is a view."""
        return not any(
            needs_kernel(node.op) and not node.scope.sealed
            for graph in self._program.graphs.values()
            if any(map(needs_kernel, graph.ops))
            for node in graph.nodes
        )

    def is_plain(self, op: str | None) -> bool:
        """Whether no call of `op` can write anything or need repeating."""
        facts = lookup(op) if op not in CONVENTIONS else None
        if facts is None or op in self._exempt:
            return False
        return not (facts.barrier or facts.writes or facts.writes_inside)

    def only_computes(self, call: Node) -> bool:
        """A short cut for most calls of kernels: all that one writes is its own result."""
        if call.op != "relax.call_tir" or call.op in self._exempt:
            return False
        callee, given = call.operands[:2]
        if (key := (handle(callee.expr), len(given.operands))) not in self._computing:
            name, _, kernel = self._program.resolve(callee)
            facts = self.kernel_facts(kernel) if kernel and name not in self._exempt else None
            is_clean = (
                facts is not None
                and not facts.barrier
                and min(facts.writes, default=key[1]) >= key[1]
            )
            self._computing[key] = is_clean and callee.var is None
        return given.kind is TUPLE and self._computing[key]

    def invocation(self, call: Node) -> Invocation:
        if call not in self._invocations:
            self._invocations[call] = self._unwrap(call)
        return self._invocations[call]

    def effect(self, call: Node) -> Effect:
        if self.only_computes(call):
            return NO_EFFECT
        invocation = self.invocation(call)
        effect = self._of_callee(call, invocation)
        if invocation.convention.in_place:
            targets = _in_place(call, invocation)
            writes = dict.fromkeys([*effect.writes, *targets])
            effect = effect._replace(writes=list(writes), shares=[*effect.shares, *targets])
        if call.op in self._exempt or invocation.callee.name in self._exempt:
            return effect._replace(barrier=Reason.EXEMPT)
        if effect.barrier is None and (effect.writes or not invocation.convention.pure):
            return effect._replace(barrier=Reason.WRITES if effect.writes else Reason.IMPURE)
        return effect

    def may_view(self, call: Node) -> list[Node]:
        """The arguments of which lowering may make the result a view."""
        invocation = self.invocation(call)
        name, _, kernel = invocation.callee
        if invocation.operand is None:
            facts = lookup(name)
            copies = facts is not None and views.op_may_only_copy(call, facts)
        else:
            copies = kernel is not None and self._kernel_only_copies(kernel)
        return views.viewable(call, invocation.args) if copies else []

    def constant(self, node: Node) -> Any:
        """The constant that `node` is, or that lowering may put in its place. Else None."""
        if views.may_become_constant(node):
            return self._constant_of(node)
        return node.expr if node.is_tensor_constant else None

    def _unwrap(self, call: Node) -> Invocation:
        if call.op is not None and call.op not in CONVENTIONS:
            pure = bool(call.expr.op.get_attr("FPurity"))
            return Invocation(None, Callee(call.op), list(call.operands), Convention(pure=pure))
        operand, *args = call.operands
        convention = CONVENTIONS.get(call.op or "")
        if convention is not None and convention.in_tuple:
            args = _fields(args[0])
        if operand.definition.op == "relax.make_closure":
            operand, captured = operand.definition.operands
            args += _fields(captured)
        callee = self._program.resolve(operand)
        if call.op == "relax.call_py_func":
            callee = Callee(getattr(operand.definition.expr, "value", None))
        if convention is None:
            pure = callee.function is not None or bool(getattr(operand.ty, "purity", False))
            convention = Convention(pure=pure)
        return Invocation(operand, callee, args, convention)

    def _of_callee(self, call: Node, invocation: Invocation) -> Effect:
        name, function, kernel = invocation.callee
        if function is not None:
            return self._of_function(function, invocation)
        if kernel is not None:
            return _of_kernel(self.kernel_facts(kernel), invocation)
        if facts := lookup(name):
            return _of_facts(facts, call, invocation)
        if invocation.convention.fills_result and self._program.is_offloaded(name):
            return _of_facts(OFFLOADED, call, invocation)
        takes_object = any(map(self._holds_object, filter(_is_writable, invocation.args)))
        return _of_unknown(call, invocation, takes_object)

    def _of_function(self, function: Node, invocation: Invocation) -> Effect:
        summary = self.summaries.get(function, NO_EFFECT)
        params: Sequence[Place] = function.bodies[0].params
        actual: dict[Place, Place] = dict(zip(params, invocation.args, strict=False))
        wholly = {actual.get(x, x) for x in summary.writes if x not in summary.inside}
        return summary._replace(
            writes=[actual.get(place, place) for place in summary.writes],
            shares=[actual.get(place, place) for place in summary.shares],
            inside=[x for x in map(actual.get, summary.inside) if x and x not in wholly],
        )


def needs_kernel(op: str | None) -> bool:
    """Whether `LegalizeOps` replaces `op`, and nothing else can run it."""
    if not op or op == "relax.reshape":
        return False
    return tvm.ir.Op.get(op).get_attr("FLegalize") is not None


def _fields(node: Node) -> list[Node]:
    """The fields of a tuple. If they are not spelled out, the tuple stands for each of them."""
    if node.definition.kind is TUPLE:
        return list(node.definition.operands)
    return [node] * len(getattr(node.ty, "fields", [None]))


def _in_place(call: Node, invocation: Invocation) -> list[Node]:
    indices = map(int, items(call.expr.attrs.inplace_indices))
    return pick(invocation.args, (index for index in indices if index >= 0))


def _of_kernel(facts: Facts, invocation: Invocation) -> Effect:
    writes: list[Place] = [arg for arg in pick(invocation.args, facts.writes) if _is_writable(arg)]
    if facts.barrier is not Reason.UNKNOWN:
        return Effect(facts.barrier, writes)
    if invocation.convention.fills_result:
        return Effect(facts.barrier, [*writes, Root.HIDDEN])
    return Effect(facts.barrier, [*writes, *Root], leaks=True)


def _of_facts(facts: Facts, call: Node, invocation: Invocation) -> Effect:
    args: list[Node | None] = [*invocation.args]
    if invocation.convention.fills_result:
        args += [None] * len(getattr(call.expr.ty_args[0], "fields", [None]))
    writes: list[Place] = [*filter(None, pick(args, facts.writes))]
    shares: list[Place] = [*filter(None, pick(args, facts.aliases))]
    if call.op is None:
        # Lowering passes a destination buffer like any other argument, and a declaration that
        # was written for `call_dps_packed` may have left it out.
        writes += [arg for arg in invocation.args if _is_allocation(arg)]
    if facts.has_state:
        writes.append(Root.HIDDEN)
        shares += () if invocation.convention.fills_result else Root
    inside = [each for each in pick(args, facts.writes_inside) if each and each not in writes]
    objects = [each for each in inside if types.holds_object(each.ty)]
    return Effect(facts.barrier, [*inside, *writes], shares, kills=facts.kills, inside=objects)


def _of_unknown(call: Node, invocation: Invocation, takes_object: bool) -> Effect:
    operand, convention = invocation.operand, invocation.convention
    args = [*filter(_is_writable, invocation.args)]
    shares: list[Place] = [] if convention.fills_result else [*args, *Root]
    # A call that is marked pure is believed to leave its tensors alone. But TVM's own front ends
    # also use that mark on calls that update an object, or that return nothing at all.
    believed = (
        convention.pure
        and invocation.callee.name is not None
        and call.op != "relax.call_py_func"
        and any(True for _ in type_leaves(call.ty))
        and not takes_object
    )
    if believed:
        return Effect(Reason.UNKNOWN, [Root.HIDDEN], shares)
    barrier = Reason.UNKNOWN if convention.pure else Reason.IMPURE
    closure = [operand] if operand is not None and invocation.callee.name is None else []
    return Effect(barrier, [*args, *closure, *Root], shares, leaks=True)


def _is_writable(node: Node) -> bool:
    definition = node.definition
    if definition.kind is LITERAL:  # a function counts, since what it returns may then be written
        return definition.is_tensor_constant or type(definition.expr) is tvm.ir.GlobalVar
    return not types.is_immutable(node.ty)


def _is_allocation(node: Node) -> bool:
    return facts_of(node.definition.op).barrier is Reason.ALLOCATES
