"""What a build made of a module."""

import collections
import re
from dataclasses import dataclass


def failure(what: str, error: Exception) -> str:
    """A note of one line."""
    line = str(error).strip().partition("\n")[0]
    summary = re.sub(r" \(0x.*", "", line)[:120]  # addresses would differ from run to run
    return f"{what} failed: {summary or type(error).__name__}"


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
    notes: tuple[str, ...] = ()  # steps of the build that had to be left out
    narrowed_bytes: int = 0  # saved by storing float32 weights in 16 bits, where that is exact

    @property
    def unscheduled(self) -> tuple[KernelReport, ...]:
        return tuple(kernel for kernel in self.kernels if not kernel.rules)

    def __str__(self) -> str:
        counts = collections.Counter(rule for kernel in self.kernels for rule in kernel.rules)
        rules = ", ".join(f"{count} {rule}" for rule, count in sorted(counts.items()))
        target = re.sub(r',"mattr":\[.*?\]', "", self.target)  # which may list dozens
        lines = [
            f"Target: {target}",
            f"Kernels: {len(self.kernels)}, of which {len(self.unscheduled)} unscheduled",
            f"Rules: {rules or 'none'}",
            f"Launches: {self.launches}",
            f"Planned storage: {self.planned_bytes:,} bytes",
        ]
        if self.narrowed_bytes:
            lines.append(f"Weights stored in 16 bits, exactly: {self.narrowed_bytes:,} bytes saved")
        lines += self.notes
        return "\n".join(lines + [f"  {kernel}" for kernel in self.kernels if kernel.note])
