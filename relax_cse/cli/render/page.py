"""The report as one HTML file, with no scripts and nothing to fetch."""

import importlib.resources
import re
from collections import Counter
from html import escape

import tvm

from relax_cse.backend.profiling import Profile
from relax_cse.cli.render import listing, tables
from relax_cse.cli.render.listing import Line
from relax_cse.ir.ffi import handle
from relax_cse.pipeline.report import Report, op_rows, total_calls
from relax_cse.rewrite.decisions import Decision

_CHUNK = 100  # lines. The style sheet expects as many.


def render(title: str, before: tvm.IRModule, after: tvm.IRModule, report: Report) -> str:
    old, new = _Pane("b", listing.lines(before)), _Pane("a", listing.lines(after))
    held_back = _annotate(old, new, report)
    notes = "".join(f"<p>{_prose(line)}</p>" for line in tables.notes(report))
    body = f"""<div class="columns"><section>{_figures(report)}{notes}{held_back}</section>
<section>{_chart(report)}</section></div>
<div class="columns">
<section><h2>Before <span class="faint"><span class="key merged"></span>merged
<span class="key kept"></span>kept, with the reason</span></h2>{old.html()}</section>
<section><h2>After</h2>{new.html()}</section></div>"""
    return _page(title, "optimised by relax-cse", body)


def render_profile(title: str, profile: Profile) -> str:
    longest = max((each.seconds for each in profile.kernels), default=1)
    rows = "".join(
        f'<tr><th scope="row">{escape(each.name)} '
        f'<span class="faint">{each.launches} of {[*each.shape]}</span></th>'
        f'<td><div class="bar now" style="width:{each.seconds / longest:.1%}"></div></td>'
        f"<td>{1e3 * each.seconds:.3f} ms, {each.seconds / profile.seconds:.1%}, "
        f"{each.flops / each.seconds / 1e9:.1f} GFLOP/s</td></tr>"
        for each in profile.kernels
    )
    heading = f"<h2>Time by kernel, of {1e3 * profile.seconds:.3f} ms</h2>"
    return _page(title, "built by relax-cse", f'{heading}<table class="chart">{rows}</table>')


def _page(title: str, subtitle: str, body: str) -> str:
    style = (
        importlib.resources.files("relax_cse.cli.render").joinpath("report.css").read_text("utf-8")
    )
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{escape(title)} - relax-cse</title><style>{style}</style></head><body>
<h1>{escape(title)} <small>{subtitle}</small></h1>
{body}
</body></html>
"""


def _prose(text: str) -> str:
    return re.sub(r"`([^`]*)`", r"<code>\1</code>", escape(text))


def _figures(report: Report) -> str:
    calls = total_calls(report)
    figures = [
        (f"{calls[0]:,} → {calls[1]:,}", f"calls {tables.change(*calls)}"),
        (f"{len(report.merges):,}", "merged"),
        (f"{len(report.refusals):,}", "kept"),
    ]
    cells = "".join(f"<div><b>{number}</b><span>{what}</span></div>" for number, what in figures)
    return f'<div class="figures">{cells}</div>'


def _chart(report: Report) -> str:
    rows = sorted(op_rows(report), key=lambda row: -abs(row[1] - row[2]))
    most = max((max(row[1:]) for row in rows), default=1)
    body = "".join(
        f'<tr><th scope="row">{escape(op)}</th><td>'
        f'<div class="bar was" style="width:{was / most:.1%}"></div>'
        f'<div class="bar now" style="width:{now / most:.1%}"></div></td>'
        f"<td>{was:,} → {now:,}</td></tr>"
        for op, was, now in rows
    )
    key = '<span class="key was"></span>before<span class="key now"></span>after'
    heading = f'<h2 style="margin-top:0">Calls by op <span class="faint">{key}</span></h2>'
    return f'{heading}<div class="scrolls"><table class="chart">{body}</table></div>'


class _Pane:
    def __init__(self, prefix: str, lines: list[Line]) -> None:
        self._prefix = prefix
        self.lines = lines
        self.marks: dict[int, tuple[str, str]] = {}  # by line: its class, and the HTML to add
        bound = {index: line for index, line in enumerate(lines) if line.variable is not None}
        self._by_handle = {handle(line.variable): index for index, line in bound.items()}
        names = {index: (line.function, str(line.variable.name)) for index, line in bound.items()}
        counts = Counter(names.values())
        self._by_name = {name: index for index, name in names.items() if counts[name] == 1}

    def find(self, function: str, name: str, address: int) -> int | None:
        """A pass may make a variable anew. Then its name must do, if no other has it."""
        index = self._by_handle.get(address)
        if index is not None and self.lines[index].variable.name == name:
            return index
        return self._by_name.get((function, name))

    def link(self, index: int, text: str) -> str:
        return f'<a href="#{self._prefix}{index}">{escape(text)}</a>'

    def html(self) -> str:
        rows = [self._row(index, line) for index, line in enumerate(self.lines)]
        chunks = ("\n".join(rows[start : start + _CHUNK]) for start in range(0, len(rows), _CHUNK))
        body = "".join(f'<div class="chunk">{chunk}</div>' for chunk in chunks)
        return f'<div class="pane" tabindex="0">{body}</div>'

    def _row(self, index: int, line: Line) -> str:
        kind, extra = self.marks.get(index, ("", ""))
        text = f"<s>{escape(line.text)}</s>" if kind == "gone" else escape(line.text)
        ty = f"<i>{escape(line.type)}</i>" if line.type else ""
        attributes = f'id="{self._prefix}{index}" class="line {kind}" style="--d:{line.depth}"'
        return f"<div {attributes}>{text}{ty}{extra}</div>"


def _annotate(old: _Pane, new: _Pane, report: Report) -> str:
    """Mark the lines of both panes, and give the list of refusals."""
    names = {(line.function, line.variable.name) for line in new.lines if line.variable is not None}
    for number, line in enumerate(old.lines):
        if line.variable is not None and (line.function, line.variable.name) not in names:
            old.marks[number] = "gone", ""
    for merge in report.merges:
        if (index := _line_of(old, merge)) is not None:
            old.marks[index] = "merged", _link_to_earlier(merge, new, old)
    entries = []
    for refusal in report.refusals:
        why, link = f'<em class="why">{_prose(str(refusal))}</em>', escape(refusal.function)
        for pane in new, old:
            if (index := _line_of(pane, refusal)) is not None:
                pane.marks[index] = "kept", _link_to_earlier(refusal, pane, label="repeats") + why
                link = pane.link(index, refusal.function)
        entries.append(f"<li>{link}: {_prose(str(refusal))}</li>")
    return f'<h2>Kept</h2><ul class="scrolls">{"".join(entries)}</ul>' if entries else ""


def _line_of(pane: _Pane, decision: Decision) -> int | None:
    return pane.find(decision.function, decision.variable, decision._handles[0])


def _link_to_earlier(decision: Decision, *panes: _Pane, label: str = "→") -> str:
    for pane in panes:
        if (index := pane.find(decision.function, decision.twin, decision._handles[1])) is not None:
            return pane.link(index, f"{label} {decision.twin}")
    return f"<em>{label} {escape(decision.twin)}</em>" if decision.twin else ""
