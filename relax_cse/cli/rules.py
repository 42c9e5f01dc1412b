"""The commands that are about rules."""

import difflib
from argparse import Namespace
from typing import Any

from relax_cse.check.rules.verdict import RuleCheck, check_rule
from relax_cse.cli import catalogue, models
from relax_cse.cli.errors import BAD_INPUT, DIFFERENT, DONE, InputError
from relax_cse.cli.render.terminal import Terminal
from relax_cse.pipeline.manager import short_name
from relax_cse.pipeline.optimize import list_rules
from relax_cse.rewrite import why_not as reasons
from relax_cse.rewrite.rule import Rule
from relax_cse.rules.proved import PROVED
from relax_cse.support.errors import explained
from relax_cse.support.tables import table


def rules(options: Namespace, terminal: Terminal) -> int:
    by_pass = {"ApplyRules": catalogue.rules_in(options.file)} if options.file else list_rules()
    listed = [(short_name(name), rule) for name, own in by_pass.items() for rule in own]
    rows: list[dict[str, Any]] = []
    verdicts = set()
    for name, rule in listed:
        row = {"name": rule.name, "pass": name, "fast_math": rule.fast_math}
        row |= {"equation": rule.equation, "status": _on_record(rule)}
        if options.check:
            with terminal.step(f"checking {rule.name}"):
                found = check_rule(rule)
            verdicts.add(found.verdict)
            row |= {"status": _status(found), "verdict": found.verdict, "proved": found.proved}
            row |= {"explanation": found.explanation, "counterexample": found.counterexample}
            if not found:
                terminal.say(str(found))
        rows.append(row)
    if options.json:
        terminal.json(rows)
    else:
        shown = [
            (x["name"], x["pass"] + " (fast math)" * x["fast_math"], x["status"], x["equation"])
            for x in rows
        ]
        terminal.show(table(("Rule", "Pass", "Status", "What it says"), shown, numbers=False))
    return DIFFERENT if "different" in verdicts else BAD_INPUT if verdicts - {"equal"} else DONE


def _on_record(rule: Rule) -> str:
    return _passed(rule.name in PROVED, rule.fast_math) if rule.is_built_in else "unchecked"


def _status(found: RuleCheck) -> str:
    return _passed(found.proved, found.over == "the reals") if found else found.verdict


def _passed(is_proved: bool, is_over_reals: bool) -> str:
    if not is_proved:
        return "tested"
    return "proved over the reals" if is_over_reals else "proved"


def why_not(options: Namespace, terminal: Terminal) -> int:
    ours = (rule for own in list_rules().values() for rule in own)
    users = (rule for file in options.rules for rule in catalogue.rules_in(file))
    known = {rule.name: rule for rule in (*ours, *users)}
    if options.rule not in known:
        near = difflib.get_close_matches(options.rule, known, 1)
        hint = f"did you mean `{near[0]}`?" if near else "`relax-cse rules` lists them"
        raise InputError(f"there is no rule `{options.rule}`; {hint}")
    _, mod = models.load(options.input, options, terminal)
    with explained(f"cannot try `{options.rule}`"):
        found = reasons.why_not(known[options.rule], mod)
    if options.json:
        terminal.json([decision.to_dict() for decision in found])
        return DONE
    for decision in found:
        place = f"{options.input}:{decision.line}: " if decision.line else ""
        terminal.say(f"{place}{decision.function}: {decision}")
    if not found:
        terminal.say("Nothing stops it: it rewrites each call of its op, if there is any.")
    return DONE
