"""What a bounded context saves and what it loses, on recorded agent runs, with no model.

    python benchmarks/context.py DATA [--every N] [--vectors] [--show N]

DATA holds booking.jsonl and coding.jsonl: one run a line, with OpenAI-style `messages`. Before each assistant message
the memory is asked for its context. System messages are left out on both sides. Needs the `embeddings` extra for
GPT-2's tokenizer. docs/memory-figures.md defines the figures.
"""

import argparse
import functools
import json
import random
import re
from collections import Counter, defaultdict
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from flowstate.edge import Replica
from flowstate.memory import Memory, MiniLM

BUDGETS = {"booking": 600, "coding": 4000}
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


def replay(messages, budget, memory, tally, contexts):
    history, keys, said = [], defaultdict(set), set()
    for message in messages:
        used = [fact for function in functions(message) for fact in facts_in(function["arguments"])]
        if message["role"] == "assistant" and history:
            needed = {name for name, _ in used} & keys.keys()
            contexts.append(memory.context(budget).text)
            tally.update(full=sum(map(tokens, history)), needed=len(needed), said=len(said))
            for who, text in (("memory", contexts[-1]), ("newest", newest_that_fit(history, budget))):
                kept = {name for name in needed if name in text and any(key in text for key in keys[name])}
                tally[who, "sent"] += tokens(text)
                tally[who, "over"] += tokens(text) > budget
                tally[who, "kept"] += len(kept)
                tally[who, "heard"] += len(said & long_words(text))
                if who == "memory":
                    try_recall(memory, message, needed - kept, tally)
        memory.add(message)
        history.append(as_text(message))
        for name, key in [*used, *facts_in(message.get("content") or "")]:
            keys[name].add(key)
        if message["role"] == "user":
            said |= long_words(message["content"])
    tally.update(steps=len(messages), checkpoints=len(memory.flow.checkpoints()))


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
    print(f"  {'':8}{'tokens saved':>14}{'facts kept':>12}{'words kept':>12}{'over budget':>13}")
    for who in ("memory", "newest"):
        saved = 1 - tally[who, "sent"] / tally["full"]
        kept, heard = tally[who, "kept"] / max(tally["needed"], 1), tally[who, "heard"] / tally["said"]
        print(f"  {who:8}{saved:14.1%}{kept:12.1%}{heard:12.1%}{tally[who, 'over']:13}")
    print(f"  checkpoints for each 30 steps: {30 * tally['checkpoints'] / tally['steps']:.1f}")
    if dropped := tally["dropped"]:
        blind, named = tally["found blind"] / dropped, tally["found by name"] / dropped
        print(f"  of {dropped} dropped facts, recall's top 5 hold {blind:.1%} without naming them, {named:.1%} by name")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=BUDGETS)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth run")
    parser.add_argument("--vectors", action="store_true", help="let recall use all-MiniLM-L6-v2 too")
    parser.add_argument("--show", type=int, default=0, metavar="N", help="print N contexts, drawn at random")
    args = parser.parse_args()
    embedder = MiniLM() if args.vectors else None
    for name in [args.only] if args.only else BUDGETS:
        lines = (args.data / f"{name}.jsonl").read_bytes().splitlines()[:: args.every]
        tally, contexts = Counter(), []
        for line in lines:
            messages = [message for message in json.loads(line)["messages"] if message["role"] != "system"]
            with Replica(":memory:") as replica:
                replay(messages, BUDGETS[name], Memory(replica.flow("run"), tokens, embedder=embedder), tally, contexts)
        for text in random.Random(1).sample(contexts, min(args.show, len(contexts))):
            print("-" * 80, text, sep="\n")
        report(name, BUDGETS[name], len(lines), tally)


if __name__ == "__main__":
    main()
