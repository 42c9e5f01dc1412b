"""What a build made of a module."""

import collections
from dataclasses import dataclass


@dataclass(frozen=True)
class KernelReport:
    """How one kernel was scheduled."""

    name: str
    rules: tuple[str, ...]  # one for each stage that remains; none if it is unscheduled
    note: str = ""  # why it is unscheduled, or which better rules failed on it

    def __str__(self) -> str:
        rules = ", ".join(self.rules) or "unscheduled"
        return f"{self.name}: {rules}" + (f" ({self.note})" if self.note else "")


@dataclass(frozen=True)
class BuildReport:
    """The kernels of a build, and what the program that calls them needs."""

    target: str
    kernels: tuple[KernelReport, ...]
    launches: int  # calls of kernels in the text of the program, so with both sides of a branch
    planned_bytes: int  # the sum of its allocations, other than those of symbolic size

    @property
    def unscheduled(self) -> tuple[KernelReport, ...]:
        return tuple(kernel for kernel in self.kernels if not kernel.rules)

    def __str__(self) -> str:
        counts = collections.Counter(rule for kernel in self.kernels for rule in kernel.rules)
        rules = ", ".join(f"{count} {rule}" for rule, count in sorted(counts.items()))
        lines = [
            f"Target: {self.target}",
            f"Kernels: {len(self.kernels)}, of which {len(self.unscheduled)} unscheduled",
            f"Rules: {rules or 'none'}",
            f"Launches: {self.launches}",
            f"Planned storage: {self.planned_bytes:,} bytes",
        ]
        return "\n".join(lines + [f"  {kernel}" for kernel in self.kernels if kernel.note])
