"""Reports, as they appear on a terminal."""

from relax_cse.cli.render.terminal import Terminal
from relax_cse.pipeline.report import Report, amount, findings, op_rows, total_calls
from relax_cse.rewrite.decisions import Decision
from relax_cse.support.tables import table


def change(before: int, after: int) -> str:
    return "" if before == after or not before else f"{(after - before) / before:+.0%}"


def notes(report: Report) -> list[str]:
    lines = findings(report)
    if unused := sorted(report.unused_parameters, key=lambda each: -each.bytes):
        listed = [f"`{each.name}` ({amount(each.bytes, 'B')})" for each in unused[:5]]
        more = [f"and {len(unused) - 5} more"] * (len(unused) > 5)
        lines.append(f"Unused parameters, which stay: {', '.join(listed + more)}.")
    return lines


def show_summary(terminal: Terminal, report: Report) -> None:
    for line in notes(report):
        terminal.say(line)
    if report.refusals:
        terminal.say(f"Rewrites held back: {len(report.refusals)}. `relax-cse explain` says why.")
    terminal.say()
    if report.rewrites:
        terminal.show(table(("Rule", "Rewrites"), report.rules.items()))
        terminal.say()
    rows = [(*row, change(*row[1:])) for row in op_rows(report) if row[1] != row[2]]
    made = table(("Op", "Before", "After", "Change"), rows)
    totals = total_calls(report)
    made.add_row("all calls", *map(str, totals), change(*totals), style="bold green")
    terminal.show(made)


def show_decisions(terminal: Terminal, report: Report, source: str | None) -> None:
    """`source` is the file that the decisions' lines are in, if that is known."""
    for title, style, decisions in (
        ("Merged", "green", report.merges),
        ("Kept", "yellow", report.refusals),
    ):
        terminal.say(f"{title}: {len(decisions)}", f"bold {style}")
        for decision in sorted(decisions, key=lambda each: (each.function, each.line or 0)):
            terminal.say(f"  {_place(decision, source)}: {decision}")


def _place(decision: Decision, source: str | None) -> str:
    if decision.line is None:
        return decision.function
    line = f"{source}:{decision.line}" if source else f"line {decision.line}"
    return f"{line}: {decision.function}"
