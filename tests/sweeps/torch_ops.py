"""The ops and sample inputs of torch's OpInfo database, exported and held to eager torch."""

import functools
import logging
import random
import warnings

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from relax_cse.frontend.torch import decomposing, reader  # noqa: F401  (once, and not in each child)
from tests.sweeps.verdicts import REFUSED, RIGHT, SKIPPED, WRONG, Verdict, in_child, judge_file

DTYPES = torch.float32, torch.int64, torch.bool
VARIANTS = {"plain": torch.export.Dim.STATIC, "dynamic": torch.export.Dim.AUTO}
SAMPLES = 4  # of each op and dtype, chosen by a seed and exported as one program
_RANDOM = """bernoulli cauchy exponential geometric log_normal multinomial normal rand_like randint
    randint_like randn randn_like uniform nn.functional.alpha_dropout nn.functional.dropout
    nn.functional.dropout2d nn.functional.dropout3d nn.functional.feature_alpha_dropout
    nn.functional.fractional_max_pool2d nn.functional.fractional_max_pool3d nn.functional.rrelu
    pca_lowrank svd_lowrank""".split()


@functools.cache
def cases():
    _warm_up()
    return {
        f"{op.full_name}:{str(dtype).removeprefix('torch.')}": (op, dtype)
        for op in op_db
        for dtype in DTYPES
        if op.supports_dtype(dtype, "cpu") and "empty" not in op.name and op.name not in _RANDOM
    }


def op_of(name):
    return name.partition(":")[0]


def _warm_up():
    """torch loads much on first use, which each child would otherwise repeat."""
    program = torch.export.export(torch.nn.Softmax(0), (torch.ones(2),))
    program.run_decompositions(decomposing.rules())


class _Calls(torch.nn.Module):
    """Calls the op on each sample. The samples' tensors are the inputs."""

    def __init__(self, op, samples):
        super().__init__()
        self.op = op.op
        # torch does not say which of equal elements these pick. Floats show their indices.
        self.has_ties = (
            op.name in ("kthvalue", "median", "topk") and not samples[0].input.is_floating_point()
        )
        if op.name in ("argsort", "sort") and not samples[0].input.is_floating_point():
            self.op = functools.partial(_stably, op.op)
        self.leaves, self.spec = pytree.tree_flatten([(s.input, s.args, s.kwargs) for s in samples])
        self.inputs = [x.contiguous().clone() for x in self.leaves if torch.is_tensor(x)]

    def forward(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if torch.is_tensor(x) else x for x in self.leaves]
        calls = pytree.tree_unflatten(leaves, self.spec)
        results = [self.op(first, *rest, **options) for first, rest, options in calls]
        if self.has_ties:
            results = [pytree.tree_leaves(each)[0] for each in results]
        return tuple(x for x in pytree.tree_leaves(results) if x is not None)


def _stably(sort, x, dim=-1, descending=False, stable=None):
    return sort(x, dim=dim, descending=descending, stable=True)


def _array(value):
    if isinstance(value, float):
        return np.float64(value)
    return torch.as_tensor(value).detach().resolve_conj().numpy()


def _judge(op, samples, variant, folder):
    try:
        model = _Calls(op, samples)
        inputs = [*map(_array, model.inputs)]
        wanted = [*map(_array, model(*(x.clone() for x in model.inputs)))]
        sizes = tuple([VARIANTS[variant]] * x.ndim for x in model.inputs)
        examples = tuple(x.clone() for x in model.inputs)
        program = torch.export.export(model, examples, dynamic_shapes=(sizes,) if sizes else None)
        torch.export.save(program, folder / "m.pt2")
    except Exception as error:
        return Verdict(SKIPPED, f"{type(error).__name__}: {error}"[:200])
    is_half = any(x.dtype == "float16" for x in wanted)
    verdict = judge_file(folder / "m.pt2", [(inputs, wanted)], 1e-2 if is_half else 1e-3, 1e-4)
    return verdict._replace(detail=verdict.detail[:2000])


def _is_dropped(sample):
    options = sample.kwargs
    return options.get("dropout_p") or options.get("training") is True


def judge(name, variant="plain"):
    op, dtype = cases()[name]

    def job(folder):
        warnings.simplefilter("ignore")
        logging.disable(logging.ERROR)
        torch.manual_seed(0)
        every = [each for each in op.sample_inputs("cpu", dtype) if not _is_dropped(each)]
        samples = random.Random(name + variant).sample(every, min(SAMPLES, len(every)))
        verdict = _judge(op, samples, variant, folder)
        if verdict.kind not in (SKIPPED, REFUSED) or len(samples) < 2:
            return verdict
        if "these ops are not supported" in verdict.detail:
            return verdict
        # One sample that is refused, or cannot be exported, must not hide another that is wrong.
        singles = [_judge(op, [each], variant, folder) for each in samples]
        return min(singles, key=lambda each: _WORST_FIRST.index(each.kind))

    return in_child(job)


_WORST_FIRST = [WRONG, "failed", REFUSED, RIGHT, SKIPPED]
