"""Whether a small real model can use a context: does it write the right identifiers into the next recorded call?

    python benchmarks/context_model.py RUNS.jsonl [--budget N] [--calls N] [--model NAME] [--cache FILE]

The model reads a context and then the recorded call. An identifier in that call which had appeared earlier is right if
each of its tokens is the one that the model found most likely. This is not task success. Needs `torch` and
`transformers`, and takes seconds for each call on a CPU; `--cache` keeps the answers for unchanged contexts.
"""

import argparse
import hashlib
import json
import random
import shelve
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import torch
from context import as_text, facts_in, functions, newest_that_fit, tokens
from transformers import AutoModelForCausalLM, AutoTokenizer

from flowstate.edge import Replica
from flowstate.memory import Memory

MAX_HISTORY_TOKENS = 5000  # the whole history has to fit the model too


class Reader:
    def __init__(self, name, answers):
        self._name, self._answers = name, answers
        self._tokenizer = AutoTokenizer.from_pretrained(name)
        self._model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)

    def count_right(self, context, call, identifiers):
        key = hashlib.sha256(json.dumps([self._name, context, call]).encode()).hexdigest()
        if key not in self._answers:
            self._answers[key] = self._mistakes(context, call)
        wrong = self._answers[key]
        return sum(wrong.isdisjoint(range(at := call.index(name), at + len(name))) for name in identifiers)

    def _mistakes(self, context, call):
        """The places in `call` of the characters that the model would not have written."""
        prompt = self._tokenizer(f"{context}\nassistant:").input_ids
        answer = self._tokenizer(call, return_offsets_mapping=True)
        with torch.inference_mode():
            given = torch.tensor([prompt + answer.input_ids[:-1]])
            guesses = self._model(given, logits_to_keep=len(answer.input_ids), use_cache=False).logits[0].argmax(-1)
        pairs = zip(guesses.tolist(), answer.input_ids, answer.offset_mapping, strict=True)
        return {place for guess, token, span in pairs if guess != token for place in range(*span)}


def questions(run, budget):
    """The calls that use a known identifier, once the history is at least twice the budget."""
    earlier, known = [], set()
    for message in (message for message in run if message["role"] != "system"):
        texts = [message.get("content") or "", *(function["arguments"] for function in functions(message))]
        if functions(message) and 2 * budget < sum(tokens(as_text(one)) for one in earlier) < MAX_HISTORY_TOKENS:
            call = " {name} {arguments}".format(**functions(message)[0])
            if asked := {name for name, _ in facts_in(texts[1]) if name in known and name in call}:
                yield list(earlier), call, asked
        earlier.append(message)
        known.update(name for text in texts for name, _ in facts_in(text))


def contexts(messages, budget):
    lines = [f"{message['role']}: {as_text(message).strip()}" for message in messages]
    with Replica(":memory:") as replica:
        memory = Memory(replica.flow("run"), tokens)
        memory.extend(messages)
        ours = memory.context(budget).text
    return {"whole": "\n".join(lines), "newest": newest_that_fit(lines, budget), "memory": ours}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--budget", type=int, default=600)
    parser.add_argument("--calls", type=int, default=60, help="the size of the sample")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cache", metavar="FILE")
    args = parser.parse_args()
    runs = [json.loads(line)["messages"] for line in args.runs.read_bytes().splitlines() if line.strip()]
    found = [question for run in runs for question in questions(run, args.budget)]
    if not found:
        parser.error("no call of these runs comes after twice the budget and uses an earlier identifier")
    right, total = Counter(), 0
    with shelve.open(args.cache) if args.cache else nullcontext({}) as answers:
        reader = Reader(args.model, answers)
        for messages, call, asked in random.Random(1).sample(found, min(args.calls, len(found))):
            total += len(asked)
            for who, text in contexts(messages, args.budget).items():
                right[who] += reader.count_right(text, call, asked)
    print(f"{args.model}, budget {args.budget}, {total} identifiers")
    for who, count in right.items():
        print(f"  {who:8}{count / total:8.1%}")


if __name__ == "__main__":
    main()
