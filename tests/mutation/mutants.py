"""Finds the conditions in the source, and takes one out of the running code."""

import ast
import collections
import contextlib
import copy
import functools
import gc
import importlib
import pathlib
import types
from typing import NamedTuple

import relax_cse

PACKAGE = pathlib.Path(relax_cse.__file__).parent


class Mutant(NamedTuple):
    """A function in which one condition always has one value."""

    path: pathlib.Path
    function: ast.FunctionDef
    condition: ast.expr
    value: bool

    def __str__(self):
        place = f"{self.path.relative_to(PACKAGE)}:{self.condition.lineno} {self.function.name}"
        return f"{place}: {ast.unparse(self.condition)} -> {self.value}"


def within(path):
    tree = ast.parse(path.read_text())
    members = (
        getattr(node, "body", []) if type(node) is ast.ClassDef else [node] for node in tree.body
    )
    return [
        Mutant(path, function, *found)
        for group in members
        for function in group
        if type(function) is ast.FunctionDef
        for found in conditions(function)
    ]


def conditions(function):
    """Each condition, and the value at which it no longer holds anything back."""
    found = {}
    for node in ast.walk(function):
        if isinstance(node, ast.BoolOp):
            found |= dict.fromkeys(node.values, isinstance(node.op, ast.And))
        elif isinstance(node, ast.If | ast.IfExp):
            found[node.test] = not _bails_out(node)
        elif isinstance(node, ast.comprehension):
            found |= dict.fromkeys(node.ifs, True)
    return sorted(filter(_is_test, found.items()), key=lambda e: (e[0].lineno, e[0].col_offset))


def _bails_out(branch):
    if isinstance(branch, ast.IfExp):
        return isinstance(branch.body, ast.Constant) and not branch.body.value
    return isinstance(branch.body[-1], ast.Return | ast.Continue | ast.Break | ast.Raise)


def _is_test(entry):
    """As opposed to a default, as in `names or ()`, or to what binds a name."""
    condition = entry[0]
    if any(isinstance(node, ast.NamedExpr) for node in ast.walk(condition)):
        return False
    return isinstance(condition, ast.Compare | ast.UnaryOp | ast.Call | ast.Name | ast.Attribute)


def apply(mutant):
    """Make the mutant this process's code, for good."""
    _install(mutant.path, mutant.function, {mutant.condition: lambda _: ast.Constant(mutant.value)})


def watch(mutants, seen):
    """Have each mutant add its index to `seen` whenever it would have made a difference."""

    def probe(index, value):
        with contextlib.suppress(ValueError):  # a scalar expression of TVM's has no truth value
            if bool(value) == mutants[index].value:
                return value
        seen.add(index)
        return value

    def probed(index, node):
        return ast.Call(ast.Name("_probe", ast.Load()), [ast.Constant(index), node], [])

    changes = collections.defaultdict(dict)
    for index, (path, function, condition, _) in enumerate(mutants):
        changes[path, function][condition] = functools.partial(probed, index)
    for (path, function), own in changes.items():
        module_of(path)._probe = probe
        _install(path, function, own)


def module_of(path):
    parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
    return importlib.import_module(".".join(parts).removesuffix(".__init__"))


@functools.cache
def live_functions():
    """By file and line. Importers, decorators and tables all hold these same objects."""
    found = collections.defaultdict(list)
    for each in gc.get_objects():
        if type(each) is types.FunctionType:
            code = each.__code__
            found[code.co_filename, code.co_firstlineno, code.co_name].append(each)
    return found


def _install(path, function, changes):
    """`changes` maps nodes of `function` to functions that give their replacements."""
    copies = {}
    tree = copy.deepcopy(function, copies)
    changes = {copies[id(node)]: change for node, change in changes.items()}

    class Editor(ast.NodeTransformer):
        def visit(self, node):
            return changes.get(node, lambda same: same)(self.generic_visit(node))

    holder = ast.parse("class Holder: pass")  # in a class, a call of `super` finds its cell
    holder.body[0].body = [Editor().visit(tree)]
    code = compile(ast.fix_missing_locations(holder), str(path), "exec")
    for name in "Holder", function.name:
        (code,) = (each for each in code.co_consts if getattr(each, "co_name", None) == name)
    for target in live_functions()[code.co_filename, code.co_firstlineno, code.co_name]:
        target.__code__ = code
