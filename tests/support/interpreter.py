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

    def __init__(self, mod, pool_constants):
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
                        env[binding.var] = self._eval(binding.value, env)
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

    def _poke(self):
        for tensor in self._kept:
            _inc(tensor)


def _inc(tensor):
    tensor += 1
    return tensor


def outcomes(mod):
    """The bytes of the results and arguments, over flags, aliased arguments and repeated calls."""
    seen = []
    for flags, same, pooled in [((0, 1), 0, 0), ((1, 0), 1, 1), ((1, 1), 0, 1), ((0, 0), 1, 0)]:
        interpreter = Interpreter(mod, pooled)
        for _ in range(2):
            x, y = np.random.default_rng(0).standard_normal((2, 4)).astype("float32")
            with np.errstate(all="ignore"):
                results = interpreter.call(mod["main"], [x, x if same else y, *flags])
            seen.append([tensor.tobytes() for tensor in (*results, x, y)])
    return seen
