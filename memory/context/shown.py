"""One turn as messages that a provider accepts: as it was added, with its results cut, or told as text.

A call is never shortened in its own shape, since a model would copy the shortened arguments.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ..messages import formats
from ..messages.chat import with_call_ids, without_signed_thinking
from ..messages.neutral import Format, Message, Neutral, Result
from ..messages.steps import Step, Turn, is_request, is_system
from ..messages.words import CountTokens, fit
from . import excerpts
from .digest import Digest, required_tokens
from .lines import PENDING, UNKNOWN, Line, Part, indent, label, lines_of, marks, title
from .records import data

MAX_CHARS_PER_TOKEN = 64  # a text that is longer than this allows is not worth counting
MIN_EXCERPT_TOKENS = 24  # with its pointer
MIN_TURN_TOKENS = 32
_ANSWERABLE = ("function_call", "custom_tool_call")  # a made-up output of another kind would need made-up fields

Key = tuple[str, str, int]  # a step's id; "said", "call" or "result"; and which of them


@dataclass(frozen=True)
class Entry:
    """A message of a context. `step` is the one that it shows in its own shape, if any."""

    message: Message
    text: str
    step: Step | None = None
    place: str = ""  # the id of the step at whose place it belongs

    def unseen_tokens(self, count: CountTokens) -> int:
        """What it costs beyond its text."""
        neutral = formats.read(self.message)
        return neutral.opaque_tokens + (count(neutral.thinking) if neutral.thinking else 0)


def note(text: str, place: str = "") -> Entry:
    # Not a system message: it quotes tools, and must not lend them the system's authority.
    return Entry({"role": "user", "content": text}, text, None, place)


def render(entries: Iterable[Entry]) -> str:
    return "\n".join(entry.text for entry in entries if entry.text)


def cost(entries: Sequence[Entry], count: CountTokens) -> int:
    return count(render(entries)) + 1 + sum(entry.unseen_tokens(count) for entry in entries) if entries else 0


def _spoken(neutral: Neutral) -> str:
    out = [f"tool: {result.told}" for result in neutral.results]
    if neutral.said or not (neutral.calls or neutral.results or neutral.item):
        out.append(f"{'user' if neutral.results else neutral.role}: {neutral.said}")
    out += [f"assistant: {call.name} {call.arguments}" for call in neutral.calls]
    return "\n".join(map(indent, out))


def _entry(message: Message, step: Step | None, place: str) -> Entry:
    return Entry(message, _spoken(formats.read(message)), step, place)


def unsigned(entries: Iterable[Entry]) -> list[Entry]:
    """Without signed thinking, and without a message that held nothing else."""
    kept = []
    for entry in entries:
        if not (entry.step and entry.step.neutral.signed):
            kept.append(entry)
        elif entry.step.text:
            kept.append(replace(entry, message=without_signed_thinking(entry.message)))
    return kept


class Shown:
    """A turn, and what has been worked out about it. Kept from one context to the next.

    Its calls are shown in the format `target`. With `strict` so is everything else.
    """

    def __init__(self, turn: Turn, count: CountTokens, target: Format, *, strict: bool) -> None:
        self.turn, self._count, self._target, self._strict = turn, count, target, strict
        self.chars = sum(len(step.text) for step in turn.steps)
        self.signed = any(step.neutral.signed for step in turn.steps)
        self._cuts: dict[tuple[int | None, bool], list[Entry]] = {}

    @cached_property
    def lines(self) -> list[Line]:
        return lines_of(self.turn, self._count)

    @cached_property
    def required_tokens(self) -> int:
        return required_tokens(self.lines)

    @cached_property
    def fact_tokens(self) -> int:
        return sum(line.fact_tokens for line in self.lines)

    @cached_property
    def whole(self) -> list[Entry]:
        shaped = self._shaped({})
        return self._told({}) if shaped is None else shaped

    @cached_property
    def _tokens(self) -> int:
        return cost(self.whole, self._count)

    def tokens(self, budget: int) -> int:
        """What the whole turn costs, or for a text far over `budget` at least that."""
        return self._tokens if self.chars <= budget * MAX_CHARS_PER_TOKEN else self.chars

    @cached_property
    def aside(self) -> list[Entry]:
        """What the user said in the same message as some results."""
        said = [step for step in self.turn.steps if step.results and step.neutral.said]
        return [note(label(step, "user") + indent(step.neutral.said), step.id) for step in said]

    def within(self, budget: int | None, *, as_text: bool = False) -> list[Entry]:
        """The turn in at most `budget` tokens, in its own shape if that can be."""
        if (budget, as_text) not in self._cuts:
            if len(self._cuts) > 4:
                self._cuts.clear()
            if budget is None:
                found = self._told({}) if as_text else self.whole
            else:
                found = (not as_text and self.cut(budget)) or self._cut(budget, True) or self._digest(budget)
            self._cuts[budget, as_text] = found
        return self._cuts[budget, as_text]

    def cut(self, budget: int) -> list[Entry]:
        """In its own shape, with only results or a request shortened. Empty if that cannot be done."""
        return self._cut(budget, False)

    @cached_property
    def _needs_ids(self) -> bool:
        ids = [one.call.id for one in self.turn.exchanges if one.call.kind == "function_call"]
        return not all(ids) or len(set(ids)) < len(ids)

    @cached_property
    def _needs_rewriting(self) -> bool:
        foreign = any(self._target not in step.neutral.formats for step in self.turn.steps)
        return (foreign and bool(self.turn.exchanges or self._strict)) or (self._needs_ids and self._target != "chat")

    def _shaped(self, cuts: dict[Key, str]) -> list[Entry] | None:
        """None where a provider would refuse the turn in any shape but text."""
        turn = self.turn
        is_instruction = turn.step.role in ("system", "developer")
        if turn.step.message is None or turn.strays or (is_instruction and not is_system(turn.step)):
            return None
        if any(step.erased and step.neutral.item for step in turn.steps) and len(turn.steps) > 1:
            return None
        if self._needs_rewriting:
            return self._rewritten(cuts)
        missing = [one.call for one in turn.exchanges if one.result is None and not one.call.may_wait]
        if any(call.kind not in _ANSWERABLE for call in missing):
            return None
        steps, entries = list(turn.steps), list[Entry]()
        while steps and steps[-1].neutral.item == "reasoning":  # what followed it was never recorded
            steps.pop()
        for step in steps:
            if (own := self._own(step, cuts)) is None:
                return None
            entries += own
        if missing:
            unknown = Neutral("tool", frozenset(), results=tuple(Result(c.id, UNKNOWN, c.kind) for c in missing))
            at = 1 if self._target == "anthropic" else len(entries)  # there, results come before the user's text
            entries[at:at] = [_entry(message, None, steps[-1].id) for message in formats.write(unknown, self._target)]
        if self._needs_ids:
            renamed = with_call_ids([entry.message for entry in entries], f"call_{turn.step.id}_")
            return [replace(entry, message=message) for entry, message in zip(entries, renamed, strict=True)]
        return entries

    def _own(self, step: Step, cuts: dict[Key, str]) -> list[Entry] | None:
        assert step.message
        message, mark = formats.for_provider(step.message), marks(step)
        is_blank = message.keys() <= {"role", "content"} and not message.get("content") and step.role == "assistant"
        if is_blank and (self._target == "anthropic" or message.get("content") == []):
            return []  # Anthropic's models sometimes answer so, and its API refuses to be sent that back
        own = {number: text for (step_id, _, number), text in cuts.items() if step_id == step.id}
        if not own and (not mark or step.neutral.item == "reasoning"):
            if message.get("content", "") is None and not step.calls and not step.neutral.said:
                message["content"] = ""
            return [_entry(message, step, step.id)]
        if (edited := formats.edited(message, own, mark)) is not None:
            return [_entry(edited, step, step.id)]
        return None if own else [_entry(message, step, step.id), note(f"The above is {mark}", self.turn.steps[-1].id)]

    def _rewritten(self, cuts: dict[Key, str]) -> list[Entry]:
        """Through the neutral form: for another provider's turn, or one whose calls cannot be told apart."""
        turn, calls, results = self.turn, [], []
        for number, one in enumerate(turn.exchanges):
            call_id = f"call_{turn.step.id}_{number}"
            calls.append(replace(one.call, id=call_id, kind="function_call"))
            text = PENDING if one.call.may_wait else UNKNOWN
            if one.answered_in and one.result:
                at = next(at for at, result in enumerate(one.answered_in.results) if result is one.result)
                text = _marked(one.answered_in, cuts.get((one.answered_in.id, "result", at), one.result.told))
            results.append(Result(call_id, text))
        speakers = [step for step in turn.steps if step.neutral.said and not step.results]
        said = "\n".join(_marked(step, cuts.get((step.id, "said", 0), step.neutral.said)) for step in speakers)
        neutrals = [Neutral(str(turn.step.role), frozenset(), said, tuple(calls))]
        neutrals.append(Neutral("tool", frozenset(), results=tuple(results)))
        messages = [message for neutral in neutrals for message in formats.write(neutral, self._target)]
        return [_entry(message, None, turn.steps[-1].id) for message in messages] + self.aside

    def _told(self, cuts: dict[Key, str]) -> list[Entry]:
        out = []
        unanswered = {id(one.call) for one in self.turn.exchanges if one.result is None}
        for step in self.turn.steps:
            for number, result in enumerate(step.results):
                out.append(label(step, "tool") + cuts.get((step.id, "result", number), result.told))
            if step.neutral.said:
                speaker = "user" if step.results else title(step)
                speaker = "message" if speaker in ("system", "developer") else speaker
                text = cuts.get((step.id, "said", 0), step.neutral.said)
                out.append(label(step, speaker) + text if step.message else f"{label(step, speaker).rstrip()}\n{text}")
            for number, call in enumerate(step.calls):
                out.append(f"assistant: {call.name} {cuts.get((step.id, 'call', number), call.arguments)}")
                out += [f"tool: {PENDING if call.may_wait else UNKNOWN}"] * (id(call) in unanswered)
        return [note("\n".join(map(indent, out)), self.turn.steps[-1].id)] if out else []

    def _texts(self, as_text: bool) -> list[tuple[Key, Step, str]]:
        """What may be shortened, shortest first."""
        texts: list[tuple[Key, Step, str]] = []
        for step in self.turn.steps:
            texts += [((step.id, "result", at), step, result.told) for at, result in enumerate(step.results)]
            if step.neutral.said and not step.results and (as_text or step.role == "user"):
                texts.append(((step.id, "said", 0), step, step.neutral.said))
            texts += [((step.id, "call", at), step, call.arguments) for at, call in enumerate(step.calls) if as_text]
        return sorted(texts, key=lambda entry: len(entry[2]))

    def _cut(self, budget: int, as_text: bool) -> list[Entry]:
        """Its short texts whole, and its long ones cut alike."""
        show, texts = self._told if as_text else self._shaped, self._texts(as_text)
        if (frame := show({key: "" for key, _, _ in texts})) is None:
            return []
        room, drop_attachments = budget - cost(frame, self._count), False
        while room > 0:
            cuts, left = {}, room
            for done, (key, step, text) in enumerate(texts):
                share = left // (len(texts) - done)
                too_long = len(text) > share * MAX_CHARS_PER_TOKEN or self._count(indent(text)) > share
                if too_long or (drop_attachments and step.neutral.opaque_tokens):
                    if share < MIN_EXCERPT_TOKENS:
                        return []
                    text = cuts[key] = self._shorter(step, text, share, is_prose=key[1] == "said")
                left -= self._count(indent(text))
            entries = show(cuts) or []
            if (over := cost(entries, self._count) - budget) <= 0:
                return entries
            if not drop_attachments and any(step.neutral.opaque_tokens for _, step, _ in texts):
                drop_attachments = True
            else:
                room -= max(over, room // 20)
        return []

    def _shorter(self, step: Step, text: str, budget: int, *, is_prose: bool) -> str:
        pointer = f" [shortened; in full in step {step.id}]"
        room, excerpt = budget - self._count(pointer), ""
        if room > 0 and (not is_prose or is_request(step)):
            part = Part("user", excerpts.request(text), "") if is_prose else Part("output", data(text), "")
            part.measure(self._count)
            asked = " ".join(one.call.arguments[:1000] for one in self.turn.exchanges if one.answered_in is step)
            digest = Digest([[Line([part])]], [0], self._count)
            (excerpt,) = digest.sections(room, (), shown=asked, request_budget=room)
        return ((excerpt or fit(text, room, self._count)) + pointer).strip()

    def _digest(self, budget: int) -> list[Entry]:
        """For a turn of more calls than there is room to name."""
        last = self.turn.steps[-1]
        pointer = f" [shortened; up to step {last.id}]"
        room = budget - self._count(pointer) - 2
        text = Digest([self.lines], [0], self._count).write(room, request_budget=room) if room > 0 else ""
        if not text:
            told = label(last, title(last)) + excerpts.one_line(last.text[: budget * 16])
            text = fit(told, room, self._count)
        return [note(fit((text + pointer).strip(), budget - 1, self._count) or "…", last.id)]


def _marked(step: Step, text: str) -> str:
    return f"{marks(step)} {text}" if marks(step) else text
