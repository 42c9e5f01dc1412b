"""A whole sweep: python -m tests.sweeps onnx|torch [PATTERN] [--part 1/2] [--log FILE]"""

import argparse
import collections
import importlib
import json
import re
import sys

from tests.sweeps.verdicts import CRASHED, FAILED, REFUSED, RIGHT, SKIPPED, WRONG, Verdict

SUITES = {"onnx": "tests.sweeps.onnx_nodes", "torch": "tests.sweeps.torch_ops"}


def summary(suite, verdicts):
    counts = collections.Counter(verdict.kind for verdict in verdicts.values())
    judged = len(verdicts) - counts[SKIPPED]
    print(", ".join(f"{counts[k]} {k}" for k in (RIGHT, REFUSED, FAILED, WRONG, CRASHED, SKIPPED)))
    print(f"{counts[RIGHT] / max(judged, 1):.1%} of {judged} right")
    kinds = collections.defaultdict(set)
    for name, verdict in verdicts.items():
        kinds[suite.op_of(name)].add(verdict.kind)
    refused = sorted(op for op, seen in kinds.items() if REFUSED in seen)
    print("Always refused:", ", ".join(op for op in refused if RIGHT not in kinds[op]))
    print("Refused in some cases:", ", ".join(op for op in refused if RIGHT in kinds[op]))
    return int(counts[WRONG] + counts[CRASHED] > 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("pattern", nargs="?", default="", help="only cases whose names match")
    parser.add_argument("--variant", default="plain", help="plain, dynamic, or for onnx, constant")
    parser.add_argument("--part", default="1/1", help="such as 1/2, to share the work")
    parser.add_argument("--log", help="verdicts are added to this file, and those in it are kept")
    options = parser.parse_args()
    suite = importlib.import_module(SUITES[options.suite])
    part, parts = map(int, options.part.split("/"))
    names = [name for name in suite.cases() if re.search(options.pattern, name)][part - 1 :: parts]
    with open(options.log or "/dev/null", "a+", buffering=1) as log:
        log.seek(0)
        verdicts = {name: Verdict(*rest) for name, *rest in map(json.loads, log)}
        for name in (name for name in names if name not in verdicts):
            verdicts[name] = verdict = suite.judge(name, options.variant)
            print(json.dumps([name, *verdict]), file=log)
            if verdict.kind not in (RIGHT, SKIPPED):
                print(name, verdict.kind, verdict.detail[:300].replace("\n", " "), flush=True)
    return summary(suite, verdicts)


sys.exit(main())
