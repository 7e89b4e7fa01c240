"""What a bounded context costs and what it loses, on recorded agent runs, with no model.

    python benchmarks/context.py DATA [--every N] [--recall] [--vectors] [--show N]

DATA holds booking.jsonl and coding.jsonl: one run a line, with OpenAI-style `messages`. Before each assistant message
the memory is asked for its context. The system prompt stands outside the budget, and counts only in the bill. Needs the
`embeddings` extra for GPT-2's tokenizer. docs/benchmarks.md defines the figures.
"""

import argparse
import functools
import json
import os
import random
import re
from collections import Counter, defaultdict
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from flowstate.edge import Replica
from flowstate.memory import Memory, MiniLM

BUDGETS = {"booking": (600, 1000, 2000), "coding": (4000, 8000, 16_000)}
CACHED_PRICE, LEAST_CACHED_TOKENS = 0.1, 1024
BOOKING_CHANGES = ("book_", "cancel_", "update_")
EFFECT_CHARS = 400  # from a tool's name to the id of what it changed
GPT2 = Tokenizer.from_file(hf_hub_download("openai-community/gpt2", "tokenizer.json"))


@functools.lru_cache(maxsize=100_000)
def tokens(text):
    return len(GPT2.encode(text).ids)


def facts_in(text):
    """Yields each identifier with the JSON key that it stands under, or with "" in plain text."""
    try:
        pending = [("", json.loads(text))]
    except ValueError:
        pending = [("", text)]
    while pending:
        key, value = pending.pop()
        if isinstance(value, dict):
            pending += value.items()
        elif isinstance(value, list):
            pending += [(key, item) for item in value]
        else:
            for match in re.finditer(r"[A-Za-z0-9][\w./@-]{2,}[A-Za-z0-9]", str(value)):
                if set(match.group()) & set("0123456789_/"):
                    yield match.group(), key


def long_words(text):
    return {word for word in re.split(r"\W+", text.lower()) if len(word) >= 4}


def functions(message):
    return [call["function"] for call in message.get("tool_calls") or ()]


def as_text(message):
    return (message.get("content") or "") + "".join(f"\n{f['name']} {f['arguments']}" for f in functions(message))


def newest_that_fit(history, budget):
    """The baseline. The oldest message that it reaches is cut short."""
    text = ""
    for message in reversed(history):
        whole = tokens(message) + 2 <= budget
        part = message if whole else GPT2.decode(GPT2.encode(message).ids[: max(budget - 4, 0)])
        text = f"{part}\n{text}" if text else part
        budget -= tokens(message) + 2
        if not whole:
            break
    return text


class Bill:
    """What a provider charges for a run's input, in tokens at the full price."""

    def __init__(self, prompt):
        self._prompt_tokens, self._last, self.total = tokens(prompt), None, 0

    def send(self, pieces):
        """The request after its system prompt, as a list of texts."""
        repeated = 0
        if self._last is not None:
            repeated = self._prompt_tokens
            for before, now in zip(self._last, pieces, strict=False):
                repeated += tokens(now if before == now else os.path.commonprefix([before, now]))  # noqa: RUF071
                if before != now:
                    break
        discount = repeated * (1 - CACHED_PRICE) if repeated >= LEAST_CACHED_TOKENS else 0
        self.total += self._prompt_tokens + sum(map(tokens, pieces)) - discount
        self._last = list(pieces)


def effect_of(message, asked):
    """A call that changed a booking, as its name and the ids that tell which: None for any other message."""
    function = asked.get(message.get("tool_call_id"))
    if not function or not function["name"].startswith(BOOKING_CHANGES) or not message["content"].startswith("{"):
        return None
    booking = json.loads(message["content"])["reservation_id"]
    is_new = booking not in function["arguments"]
    return function["name"], {booking} | {name for name, _ in facts_in(function["arguments"]) if is_new}


def is_shown(effect, text):
    tool, ids = effect
    return any(one in after[:EFFECT_CHARS] for after in text.split(tool)[1:] for one in ids)


def replay(run, budget, memory, tally, contexts, recall):
    history, keys, said, asked, effects = [], defaultdict(set), set(), {}, []
    prompt = "\n".join(message["content"] for message in run if message["role"] == "system")
    bills = {who: Bill(prompt) for who in ("whole", "memory", "newest")}
    for message in (message for message in run if message["role"] != "system"):
        used = [fact for function in functions(message) for fact in facts_in(function["arguments"])]
        if message["role"] == "assistant" and history:
            needed = {name for name, _ in used} & keys.keys()
            contexts.append(memory.context(budget).text)
            tally.update(full=sum(map(tokens, history)), needed=len(needed), said=len(said), effects=len(effects))
            bills["whole"].send(history)
            for who, text in (("memory", contexts[-1]), ("newest", newest_that_fit(history, budget))):
                kept = {name for name in needed if name in text and any(key in text for key in keys[name])}
                bills[who].send([text])
                tally[who, "sent"] += tokens(text)
                tally[who, "over"] += tokens(text) > budget
                tally[who, "kept"] += len(kept)
                tally[who, "heard"] += len(said & long_words(text))
                tally[who, "effects"] += sum(is_shown(effect, text) for effect in effects)
                if who == "memory" and recall:
                    try_recall(memory, message, needed - kept, tally)
        memory.add(message)
        history.append(as_text(message))
        effects += filter(None, [effect_of(message, asked)])
        asked |= {call["id"]: call["function"] for call in message.get("tool_calls") or ()}
        for name, key in [*used, *facts_in(message.get("content") or "")]:
            keys[name].add(key)
        if message["role"] == "user":
            said |= long_words(message["content"])
    tally.update({(who, "billed"): bill.total for who, bill in bills.items()})
    tally.update(steps=len(history), checkpoints=len(memory.flow.checkpoints()))


def try_recall(memory, message, dropped, tally):
    """An agent cannot search for an identifier that it has lost, so the query is the rest of its next message."""
    for name in dropped:
        query = as_text(message).replace("\\n", " ")
        for lost in dropped:
            query = query.replace(lost, " ")
        tally["dropped"] += 1
        tally["found blind"] += any(name in hit.step.text for hit in memory.recall(query))
        tally["found by name"] += any(name in hit.step.text for hit in memory.recall(name))


def report(name, budget, runs, tally):
    print(f"\n{name}: {runs} runs, budget {budget}")
    columns = ("billed", "tokens saved", "facts kept", "effects kept", "words kept", "over budget")
    print(f"  {'':8}" + "".join(f"{column:>14}" for column in columns))
    for who in ("memory", "newest"):
        shares = [(tally["full"] - tally[who, "sent"], "full"), (tally[who, "kept"], "needed")]
        shares += [(tally[who, "effects"], "effects"), (tally[who, "heard"], "said")]
        cells = [f"{tally[who, 'billed'] / tally['whole', 'billed']:.2f}"]
        cells += [f"{part / tally[whole]:.1%}" if tally[whole] else "-" for part, whole in shares]
        print(f"  {who:8}" + "".join(f"{cell:>14}" for cell in (*cells, tally[who, "over"])))
    print(f"  checkpoints for each 30 steps: {30 * tally['checkpoints'] / tally['steps']:.1f}")
    if dropped := tally["dropped"]:
        blind, named = tally["found blind"] / dropped, tally["found by name"] / dropped
        print(f"  of {dropped} dropped facts, recall's top 5 hold {blind:.1%} without naming them, {named:.1%} by name")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=BUDGETS)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth run")
    parser.add_argument("--budget", type=int)
    parser.add_argument("--recall", action="store_true", help="look for the dropped facts with recall")
    parser.add_argument("--vectors", action="store_true", help="let recall use all-MiniLM-L6-v2 too")
    parser.add_argument("--show", type=int, default=0, metavar="N", help="print N contexts, drawn at random")
    args = parser.parse_args()
    embedder = MiniLM() if args.vectors else None
    for name in [args.only] if args.only else BUDGETS:
        lines = (args.data / f"{name}.jsonl").read_bytes().splitlines()[:: args.every]
        for budget in [args.budget] if args.budget else BUDGETS[name]:
            tally, contexts = Counter(), []
            for line in lines:
                with Replica(":memory:") as replica:
                    memory = Memory(replica.flow("run"), tokens, embedder=embedder)
                    replay(json.loads(line)["messages"], budget, memory, tally, contexts, args.recall or args.vectors)
            for text in random.Random(1).sample(contexts, min(args.show, len(contexts))):
                print("-" * 80, text, sep="\n")
            report(name, budget, len(lines), tally)


if __name__ == "__main__":
    main()
