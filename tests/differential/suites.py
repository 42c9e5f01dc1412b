"""Each kind of check, and the seeded search that runs one on many programs."""

import contextlib
import gc
import random
import traceback
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import hypothesis
import tvm_ffi
from hypothesis.internal.conjecture import providers
from tvm import relax

from tests.differential import builds, census, properties
from tests.differential.child import THEY_FAIL, Child
from tests.differential.programs import AWKWARD, module_of, plans

_CHILD = Child()
# Hypothesis also draws numbers that it finds in the source of whatever has been imported. Then a
# seed would give other programs after any edit, and under another order of tests.
providers._get_local_constants = lambda: providers._local_constants


def _interpreted(plan, mod, culprits):
    """While a failure is being shrunk, only the pass that has failed is run."""
    subject = properties.Subject(mod)
    notes = {f"feature: {name}" for name in census.features(subject)}
    lots = random.Random(repr(plan))
    drawn = [name for name, (_, rarity) in properties.PASSES.items() if not lots.randrange(rarity)]
    drawn += ["Optimize(fast_math)"] * (plan.kind == "formulas")
    for name in culprits[:1] or drawn:
        try:
            fired = census.rules(subject, name, *subject.check(name))
        except Exception:
            culprits.append(name)
            raise
        notes |= {f"run: {name}", *(f"fired: {each}" for each in fired)}
    return notes


def _built(plan, *_):
    notes = _CHILD.run(builds.against_tvm, plan)
    # TVM's last passes see through tuples, so a kill may end a field that the oracle keeps alive.
    if THEY_FAIL in notes and any(move == "kill" for move, _ in plan.steps):
        return notes
    more = _CHILD.run(builds.scheduled, plan, THEY_FAIL in notes)
    return [*notes, *("`build` fails too" if each == THEY_FAIL else each for each in more)]


def _staged(pipeline):
    return lambda plan, *_: _CHILD.run(builds.after_each_stage, plan, pipeline)


class Suite(NamedTuple):
    plans: hypothesis.strategies.SearchStrategy
    check: Callable  # of a plan, its module and what has failed so far. It returns notes to count.
    count: int  # how many programs the long mode tries
    batch: int  # and how many in one search


_EVERY_KIND = ("pure", "effects", "rules", "rules and effects") * 2 + ("effects", "formulas")
SUITES = {
    "built": Suite(plans(), _built, 500, 25),
    "awkward": Suite(plans(("pure", "effects", "dataflow"), AWKWARD), _built, 300, 25),
    "default": Suite(plans(), _staged("default"), 40, 10),
    "fusing": Suite(plans(("dataflow", "effects")), _staged("fusing"), 40, 10),
    "inplace": Suite(plans(("dataflow", "effects")), _staged("inplace"), 100, 25),
    "gradient": Suite(plans(("smooth",)), _staged("gradient"), 50, 25),
    "interpreted": Suite(plans(_EVERY_KIND), _interpreted, 50_000, 500),
}


def search(name, count, seed, shrink=True):
    """Check `count` distinct programs, and return the notes on each by its hash.

    Raises AssertionError, with the smallest failing program that Hypothesis can find.
    """
    suite, passed = SUITES[name], {}

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=3 * count + 100,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate] + [hypothesis.Phase.shrink] * shrink,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(suite.plans)
    def holds(plan):
        if len(passed) >= count and not failures:
            raise _Enough
        mod = module_of(plan)
        relax.analysis.well_formed(mod)
        digest = tvm_ffi.structural_hash(mod)
        if digest not in passed:
            try:
                passed[digest] = Counter(suite.check(plan, mod, failures))
            except Exception:
                failures.append(None)
                hypothesis.note(mod.script(show_meta=True))
                raise

    failures = []
    with contextlib.suppress(_Enough):
        holds()
    return passed


def batch(name, seed):
    """One search of the long mode: its notes, or else its failure in words."""
    gc.freeze()  # or each collection would go through all that has been imported
    try:
        return search(name, SUITES[name].batch, seed)
    except Exception:
        return f"{name}, seed {seed}:\n{traceback.format_exc()}"


def total(passed):
    counts = Counter()
    for notes in passed.values():
        counts.update(notes)
    return counts


class _Enough(BaseException):
    """Ends a search at once, where an `Exception` would be shrunk."""
