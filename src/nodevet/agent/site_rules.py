"""Finds what a site's own kernel rules call critical, since that proves nothing about the hardware."""

import glob
import re
from collections.abc import Iterable

from nodevet.checks import Check
from nodevet.model import Remedy


def find_site_rules(checks: Iterable[Check]) -> tuple[str, ...]:
    """A glob of `CODE MESSAGE` for each rule and Xid that a site has added, widened or made critical."""
    loaded = [rules for check in checks if (rules := getattr(check, "site_rules", None))]
    if not loaded:
        return ()
    from nodevet.checks.kernel.meaning import Meaning, Rule, RuleLevel
    from nodevet.checks.kernel.rules import UNKNOWN_XID, Rules

    def is_fatal(meaning: Meaning) -> bool:
        return meaning.severity is RuleLevel.CRITICAL and meaning.remedy is not Remedy.RESTART_JOB

    def trigger(rule: Rule) -> object:
        return is_fatal(rule), rule.code, tuple(rule.pattern), tuple(rule.then), rule.count, rule.within

    ours, globs = Rules.load(), set()
    for rules in loaded:
        for name, rule in rules.rules.items():
            if is_fatal(rule) and (name not in ours.rules or trigger(rule) != trigger(ours.rules[name])):
                globs.add(_as_glob(f"{rule.code} {rule.message.strip()}"))
        for number, xid in rules.xids.items():
            if is_fatal(xid) and not is_fatal(ours.xids.get(number) or ours.xids[UNKNOWN_XID]):
                code = "xid-*" if number == UNKNOWN_XID else f"xid-{number}"
                globs.add(f"{code} GPU *: {glob.escape(xid.message[:100])}*")
    return tuple(sorted(globs))


def _as_glob(template: str) -> str:
    return re.sub(r"\{\w+\}", "*", glob.escape(template))
