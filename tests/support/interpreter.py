"""Runs the random programs on NumPy arrays, which share memory where TVM's tensors would."""

import numpy as np
import tvm
from tvm import relax

_OPS = {
    "relax.sin": np.sin,
    "relax.negative": np.negative,
    "relax.add": np.add,
    "relax.subtract": np.subtract,
    "relax.multiply": np.multiply,
    "relax.maximum": np.maximum,
    "relax.zeros": lambda _shape: np.zeros(4, "float32"),
    "relax.reshape": lambda tensor, _shape: tensor,
}


class Interpreter:
    """`keep` retains its argument, and `poke` adds one to all that has been kept."""

    def __init__(self, mod, pool_constants, always_view=True):
        self._always_view = always_view  # or only in a dataflow variable, as TVM's lowering does
        self._mod = mod
        self._pool_constants = pool_constants
        self._constants = {}
        self._kept = []

    def call(self, function, args, outer=None):
        env = {**(outer or {}), **dict(zip(function.params, args, strict=True))}
        return self._eval(function.body, env)

    def _eval(self, expr, env):
        match expr:
            case relax.Var():
                return env[expr]
            case relax.SeqExpr():
                for block in expr.blocks:
                    for binding in block.bindings:
                        value = self._eval(binding.value, env)
                        env[binding.var] = value.copy() if self._copies(binding) else value
                return self._eval(expr.body, env)
            case relax.If():
                taken = expr.true_branch if env[expr.cond] else expr.false_branch
                return self._eval(taken, dict(env))
            case relax.Tuple():
                return tuple(self._eval(field, env) for field in expr.fields)
            case relax.TupleGetItem():
                return self._eval(expr.tuple_value, env)[expr.index]
            case relax.Function():
                return lambda *args: self.call(expr, args, env)
            case relax.ShapeExpr():
                return None
            case relax.ExternFunc():
                return {"keep": self._kept.append, "poke": self._poke}[expr.global_symbol]
            case tvm.ir.GenericConst():
                data = expr.value.numpy()
                key = data.tobytes() if self._pool_constants else expr
                return self._constants.setdefault(key, data)
            case tvm.ir.GlobalVar() if expr.name_hint == "inc":
                return _inc
            case tvm.ir.GlobalVar():
                return lambda *args: self.call(self._mod[expr], args)
        args = [self._eval(arg, env) for arg in expr.args]
        if not isinstance(expr.op, tvm.ir.Op):
            return self._eval(expr.op, env)(*args)
        if expr.op.name == "relax.call_tir_inplace":
            return args[0](*args[1])
        return _OPS[expr.op.name](*args)

    def _copies(self, binding):
        is_reshape = getattr(getattr(binding.value, "op", None), "name", None) == "relax.reshape"
        return is_reshape and not (self._always_view or isinstance(binding.var, relax.DataflowVar))

    def _poke(self):
        for tensor in self._kept:
            _inc(tensor)


def _inc(tensor):
    tensor += 1
    return tensor


def outcomes(mod, always_view=True):
    """The bytes of the results and arguments, over flags, aliased arguments and repeated calls."""
    seen = []
    for flags, same, pooled in [((0, 1), 0, 0), ((1, 0), 1, 1), ((1, 1), 0, 1), ((0, 0), 1, 0)]:
        interpreter = Interpreter(mod, pooled, always_view)
        for _ in range(2):
            x, y = np.random.default_rng(0).standard_normal((2, 4)).astype("float32")
            with np.errstate(all="ignore"):
                results = interpreter.call(mod["main"], [x, x if same else y, *flags])
            seen.append([tensor.tobytes() for tensor in (*results, x, y)])
    return seen


def shared_outputs(mod):
    """The pairs that share storage, among two calls' results and the arguments, for any flags."""
    pairs = set()
    for flags in (0, 1), (1, 0), (1, 1), (0, 0):
        interpreter = Interpreter(mod, pool_constants=True, always_view=False)
        tensors = [np.ones(4, "float32"), np.ones(4, "float32")]
        with np.errstate(all="ignore"):
            for _ in range(2):
                tensors += interpreter.call(mod["main"], [*tensors[:2], *flags])
        pairs |= {
            (flags, i, j) for i, a in enumerate(tensors) for j, b in enumerate(tensors) if a is b
        }
    return pairs


def evaluate(mod):
    """An evaluator for `FoldConstants`."""
    with np.errstate(all="ignore"):
        return Interpreter(mod, pool_constants=False).call(mod["main"], [])
