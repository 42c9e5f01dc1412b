"""Finds a check in the source, and swaps the code around it in memory."""

import ast
import collections
import contextlib
import copy
import functools
import gc
import importlib
import inspect
import operator
import re
import types

from tests.mutation.catalogue import TOP_LEVEL

# For the usual replacements, the values that they would change.
_MATTERS = {
    "True": operator.not_,
    "None": lambda value: value is not None,
    **dict.fromkeys(["False", "0", "()", "[]", "set()"], bool),
}


class Stale(Exception):
    """An entry of the catalogue does not fit the source."""


def validate(check):
    """Raises `Stale` unless `check` is found just once, and what disables it is Python."""
    _replacement(check)


def disable(check):
    """Make the mutant this process's code, for good."""
    statement, node = _locate(check)
    code = _compile(check.module, statement, [(node, lambda _: _replacement(check))])
    if check.function == TOP_LEVEL:
        exec(code, vars(_module(check.module)))
    else:
        _install(check.module, check.function, code)


def watch(checks, seen):
    """Have each check add itself to `seen` whenever disabling it could have made a difference."""

    def probe(index, value=None):
        matters = _MATTERS.get(checks[index].new)
        with contextlib.suppress(ValueError):  # a scalar expression of TVM's has no truth value
            if matters and not matters(value):
                return value
        seen.add(index)
        return value

    def probed(index, node):
        name, number = ast.Name("_probe", ast.Load()), ast.Constant(index)
        if isinstance(node, ast.stmt):
            return [ast.Expr(ast.Call(name, [number], [])), node]
        return ast.Call(name, [number, node], [])

    edits = collections.defaultdict(list)
    for index, check in enumerate(checks):
        if check.function != TOP_LEVEL:
            edits[check.module, check.function].append(
                (_locate(check)[1], functools.partial(probed, index))
            )
    for (module, function), changes in edits.items():
        _module(module)._probe = probe
        _install(module, function, _compile(module, _definitions(module)[function][0], changes))


@functools.cache
def live_functions():
    """By file and line. Importers, decorators and tables all hold these same objects."""
    found = collections.defaultdict(list)
    for each in gc.get_objects():
        if type(each) is types.FunctionType:
            code = each.__code__
            found[code.co_filename, code.co_firstlineno, code.co_name].append(each)
    return found


def _module(name):
    return importlib.import_module(f"relax_cse.{name}")


@functools.cache
def _definitions(module):
    """The statements under each name that an entry may give."""
    found = collections.defaultdict(list)
    for node in ast.parse(inspect.getsource(_module(module))).body:
        if isinstance(node, ast.ClassDef):
            for member in node.body:
                if isinstance(member, ast.FunctionDef):
                    found[f"{node.name}.{member.name}"].append(member)
        else:
            found[node.name if isinstance(node, ast.FunctionDef) else TOP_LEVEL].append(node)
    return dict(found)


@functools.cache
def _spellings(statement, cls):
    return [
        (node, ast.unparse(node))
        for node in ast.walk(statement)
        if type(node) is cls and not isinstance(getattr(node, "ctx", None), ast.Store)
    ]


@functools.cache
def _locate(check):
    """The definition that holds the check, and the check's own node."""
    try:
        statements = _definitions(check.module)[check.function]
    except (ImportError, KeyError):
        raise Stale("there is no such function") from None
    wanted = _parse(check.old)
    if isinstance(wanted, ast.expr) and isinstance(_parse(check.new), ast.stmt):
        wanted = ast.Expr(wanted)
    pattern = re.compile(".*".join(map(re.escape, ast.unparse(wanted).split("..."))), re.DOTALL)
    matches = {
        node: statement
        for statement in statements
        for node, text in _spellings(statement, type(wanted))
        if pattern.fullmatch(text)
    }
    innermost = [node for node in matches if len(matches.keys() & ast.walk(node)) == 1]
    innermost.sort(key=lambda node: (node.lineno, node.col_offset))
    chosen = innermost[check.occurrence - 1 : check.occurrence] if check.occurrence else innermost
    if len(chosen) != 1:
        raise Stale(f"it occurs {len(innermost)} times")
    return matches[chosen[0]], chosen[0]


def _replacement(check):
    new = _parse(check.new)
    if isinstance(new, ast.stmt) != isinstance(_locate(check)[1], ast.stmt):
        raise Stale("an expression cannot replace a statement")
    return new


def _parse(source):
    try:
        (node,) = ast.parse(source).body
    except (SyntaxError, ValueError):
        raise Stale(f"`{source}` is not one expression or statement") from None
    return node.value if isinstance(node, ast.Expr) else node


def _compile(module, statement, changes):
    """`changes` pairs nodes of `statement` with functions that give their replacements."""
    copies = {}
    tree = copy.deepcopy(statement, copies)

    class Editor(ast.NodeTransformer):
        def visit(self, node):
            result = self.generic_visit(node)
            for target, change in changes:
                if copies[id(target)] is node:
                    result = change(result)
            return result

    body = [Editor().visit(tree)]
    if isinstance(tree, ast.FunctionDef):  # in a class, a call of `super` finds its cell
        body = [holder := ast.parse("class Holder: pass").body[0]]
        holder.body = [tree]
    tree = ast.fix_missing_locations(ast.Module(body, []))
    return compile(tree, _module(module).__file__, "exec")


def _install(module, function, code):
    for name in "Holder", function.rpartition(".")[2]:
        (code,) = (each for each in code.co_consts if getattr(each, "co_name", None) == name)
    targets = live_functions()[code.co_filename, code.co_firstlineno, code.co_name]
    if not targets:
        raise Stale(f"{module}.{function} is not loaded")
    for target in targets:
        target.__code__ = code
