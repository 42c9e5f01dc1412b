"""Reads the lists of safety checks in `checks/`.

    [ir.walk]                                        a module of relax_cse
    is_reusable                                      a function, `Class.method`, or `<module>`
        in_scope(node, user) -> True  # why          a check, and the code that disables it

A check is one expression or statement, however the source lays it out. In it, `...` stands for any
code. If it occurs more than once in its function, start with `1st`, `2nd` and so on.

Any line may end in `@ passes/test_fusion.py::test_near`, ahead of its comment. Then only the tests
whose ids start so are tried. That is for tests outside the usual folders, and for code that nearly
every test runs.
"""

import pathlib
import re
from typing import NamedTuple

FILES = sorted((pathlib.Path(__file__).parent / "checks").glob("*.txt"))
TOP_LEVEL = "<module>"
_ENTRY = re.compile(r"(?:(\d)(?:st|nd|rd|th) )?(.+) -> (.+)")


class Check(NamedTuple):
    module: str
    function: str
    occurrence: int | None
    old: str
    new: str
    tests: str | None

    def __str__(self):
        which = f" ({self.occurrence})" if self.occurrence else ""
        return f"{self.module} {self.function}: {self.old}{which} -> {self.new}"


def read(paths=FILES):
    return [check for path in paths for check in _checks(path)]


def _checks(path):
    module = function = module_tests = function_tests = None
    for number, line in enumerate(path.read_text().splitlines(), 1):
        code, _, tests = re.sub(r"(^| +)# .*", "", line).partition(" @ ")
        if not code:
            continue
        if code.startswith("["):
            module, module_tests, function = code.strip("[] "), tests, None
        elif not code.startswith(" "):
            function, function_tests = code.strip(), tests or module_tests
        elif module and function and (entry := _ENTRY.fullmatch(code.strip())):
            occurrence, old, new = entry.groups()
            tests = tests or function_tests or None
            yield Check(module, function, occurrence and int(occurrence), old, new, tests)
        else:
            raise ValueError(f"{path.name}:{number}: expected `old -> new` under a function")
