"""False alarms of the default redaction on recorded runs: `python benchmarks/redaction.py RUNS.jsonl…`.

Each line of a file is an object with `messages`. The runs' own addresses are at example domains, so any other finding
is listed as a possible false alarm. A booking id is any value that a message's JSON gives as one of `ID_FIELDS`.
"""

import argparse
import json
import re
import time
from collections import Counter
from pathlib import Path

from flowstate.edge.redaction.policy import Redaction
from flowstate.edge.redaction.scan import Scanner

ID_FIELDS = ("reservation_id", "user_id", "payment_id", "flight_number")
_ID = re.compile(rf'(?:{"|".join(ID_FIELDS)})\\*": ?\\*"(\w+)')
_ADDRESS = re.compile(r"[\w.+-]+@example\.(?:com|org|net)")


def measure(path: Path) -> None:
    runs = [json.loads(line)["messages"] for line in path.read_text("utf-8").splitlines() if line.strip()]
    policy, started = Redaction(), time.process_time()
    redacted = policy.value(runs)
    cpu_s = time.process_time() - started
    before, after = json.dumps(runs), json.dumps(redacted)
    found = Counter(Scanner().inside(runs))
    others = {finding: count for finding, count in found.items() if not _ADDRESS.fullmatch(finding[1])}
    ids = set(_ID.findall(before))
    had, has = (sum(word in ids for word in re.findall(r"\w+", _ADDRESS.sub("", text))) for text in (before, after))
    print(f"{path.name}: {sum(map(len, runs)):,} messages, {len(before) / 1e6:.1f} MB, {cpu_s:.1f} s of CPU")
    print(f"  addresses replaced: {found.total() - sum(others.values())}; left: {len(_ADDRESS.findall(after))}")
    print(f"  other findings: {sum(others.values())} {others or ''}")
    print(f"  booking ids: {len(ids):,}, mentioned outside addresses {had:,} times before and {has:,} after")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    for file in parser.parse_args().files:
        measure(file)
