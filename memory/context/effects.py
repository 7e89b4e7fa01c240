"""Tells the calls that changed something from those that only looked, where nobody has declared which is which."""

import re

_READS = re.compile(
    r"(?i)get|list|search|find|read|view|fetch|lookup|look|query|show|describe|check|count|inspect|browse|retrieve"
    r"|load|recall|think|calculate|compute|estimate|grep|glob|ls|cat|status|track"
)
# What these did is in free text, so they are ranked by the names in them, as any other call is.
_RUNS = re.compile(r"(?i)bash|shell|terminal|i?python|code|sql|program|computer|command|cmd|script|tests?")
_RUNS_ALONE = re.compile(r"(?i)exec|execute|run")  # before another noun, as in run_payroll, it is an action
_CHECKS_IN = re.compile(r"(?i:check)(?:[_ -](?i:in|out)|In|Out)(?![a-z])")
_WRITES = re.compile(r"(?i)add|book|buy|cancel|create|delete|modify|pay|remove|send|set|submit|update|write")
_WORD = re.compile(r"[A-Z]?[a-z]+")
STATUS = re.compile(r"(?i)(?:^|[._])(?:status|state|result|outcome|success|ok|error)$")


def changes_something(tool: str, first_argument: str) -> bool:
    """By the first known verb of its name; a tool of many commands, such as an editor, has it in its first argument.

    With no known verb it is taken to.
    """
    if _RUNS_ALONE.fullmatch(tool):
        return False
    if _CHECKS_IN.search(tool):
        return True
    for word in _WORD.findall(tool):
        if _READS.fullmatch(word) or _RUNS.fullmatch(word):
            return False
        if _WRITES.fullmatch(word):
            return True
    return not _READS.fullmatch(first_argument.strip('"'))
