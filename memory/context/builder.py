"""Builds what the model is shown: system messages, a digest of earlier work, and the recent turns word for word.

Whatever the budget and the token counter, the text fits the budget, and every tool call is followed by its result.
"""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ...edge import DELETE, Flow, State
from ..messages.steps import Message, Step, Turn, as_text, content_text, pair
from ..messages.words import CountTokens, fit, shorten
from . import excerpts
from .digest import Digest
from .lines import UNKNOWN, Line, Part, indent, lines_of, marks, title

MIN_BUDGET = 16
HEADING = "Earlier, in excerpts:"
SYSTEM_SHARE = 0.5  # of the budget, at most, unless there is room to spare
CONFLICT_SHARE = 0.2
MAX_CONFLICTS = 20
CONFLICT_CHARS = 160
PAST_TOKENS = 700  # of earlier facts, which even the newest tool output does not push out
RECENT_SHARE = 0.45  # of what is left, for whole turns


@dataclass(frozen=True)
class Context:
    """`messages` for a chat API, the same as plain `text`, and the count of that text's `tokens`."""

    messages: list[Message]
    text: str
    tokens: int


def render(messages: Sequence[Message]) -> str:
    out = []
    for message in messages:
        content = content_text(message.get("content"))
        if message.get("name") == "memory":
            out.append(content)
        elif content or not message.get("tool_calls"):
            out.append(f"{message['role']}: {indent(content)}")
        for call in message.get("tool_calls") or ():
            out.append(indent(f"called {call['function']['name']} {call['function']['arguments']}"))
    return "\n".join(out)


def _note(text: str) -> Message:
    # Not a system message: it quotes tools, and must not lend them the system's authority.
    return {"role": "user", "name": "memory", "content": text}


def is_system(step: Step) -> bool:
    return step.role in ("system", "developer") and step.origin == "user"


def _message(step: Step, content: str | None = None) -> Message:
    """A step as a chat message, with `content` in place of its own if given."""
    mark, text = marks(step), step.content if content is None else content
    if step.message is None:
        return _note(" ".join(filter(None, [title(step), mark])) + ":\n " + indent(text))
    message: Message = {"role": step.role, "content": step.message.get("content") if content is None else content}
    if mark:
        message["content"] = f"{mark} {text}"
    if step.role in ("system", "developer") and not is_system(step):
        message["role"] = "user"
    if isinstance(step.message.get("name"), str) and step.message["name"] != "memory":
        message["name"] = step.message["name"]
    if message["content"] is None and not step.calls:
        message["content"] = ""
    return message


def list_conflicts(flow: Flow, state: State, key: str) -> list[str]:
    """One line for each open conflict outside the memory itself."""
    lines = []
    conflicts = [(path, sides) for path, sides in state.conflicts.items() if path[0] != key]
    for path, sides in conflicts[:MAX_CONFLICTS]:
        told = []
        for side in sides:
            value = "deleted" if side.value is DELETE else shorten(as_text([side.value])[1:-1], CONFLICT_CHARS)
            mark = {"untrusted": " [untrusted]", "tool": " [tool output]"}.get(flow.node(side.node).origin, "")
            told.append(f"{value} from {str(side.author)[:32]}{mark}")
        lines.append(excerpts.one_line(f"{'.'.join(map(str, path))}: " + " or ".join(told)))
    return lines + ([f"and {len(conflicts) - MAX_CONFLICTS} more"] if len(conflicts) > MAX_CONFLICTS else [])


class Shown:
    """A turn, and what has been worked out about it. Kept from one context to the next."""

    def __init__(self, turn: Turn, count: CountTokens) -> None:
        self.turn, self._count = turn, count
        self.chars = sum(len(step.text) for step in turn.steps)

    @cached_property
    def lines(self) -> list[Line]:
        return lines_of(self.turn, self._count)

    @cached_property
    def whole(self) -> list[Message]:
        return self._messages({})

    @cached_property
    def _tokens(self) -> int:
        return self._count(render(self.whole)) + 1

    def tokens(self, budget: int) -> int:
        """What the whole turn costs. A text far over the budget is not worth counting."""
        return self._tokens if self.chars <= budget * 64 else budget + self.chars

    def _messages(self, cuts: dict[str | int, str]) -> list[Message]:
        """`cuts` replaces contents, by step id, and arguments, by the number of their call."""
        step = self.turn.step
        first = _message(step, cuts.get(step.id))
        if step.role in ("tool", "function"):  # no call to answer, and chat APIs refuse such a result
            return [_note("tool: " + indent(content_text(first["content"])))]
        messages, used = [first], set()
        for number, (call, result) in enumerate(zip(step.calls, self.turn.results, strict=True)):
            call_id = call.id if call.id and call.id not in used else f"call_{step.id}_{number}"
            used.add(call_id)
            function = {"name": call.name, "arguments": cuts.get(number, call.arguments)}
            first.setdefault("tool_calls", []).append({"id": call_id, "type": "function", "function": function})
            content = _message(result, cuts.get(result.id))["content"] if result else UNKNOWN
            messages.append({"role": "tool", "tool_call_id": call_id, "content": content})
        return messages

    def cut(self, budget: int) -> list[Message]:
        """The turn within `budget`: its short texts whole, its long ones cut alike. Empty if that cannot be done."""
        step = self.turn.step
        texts: list[tuple[str | int, Step, str]] = [(one.id, one, one.content) for one in self.turn.steps]
        texts += [(number, step, call.arguments) for number, call in enumerate(step.calls)]
        texts.sort(key=lambda entry: len(entry[2]))
        room = budget - self._count(render(self._messages({key: "" for key, _, _ in texts})))
        while room > 0:
            cuts, left = {}, room
            for done, (key, source, text) in enumerate(texts):
                share = left // (len(texts) - done)
                if len(text) > share * 64 or self._count(indent(text)) > share:
                    text = cuts[key] = self._shorter(source, text, share, arguments=isinstance(key, int))
                left -= self._count(indent(text))
            messages = self._messages(cuts)
            over = self._count(render(messages)) - budget
            if over <= 0:
                return messages
            room -= max(over, room // 20)
        return []

    def _shorter(self, step: Step, text: str, budget: int, *, arguments: bool) -> str:
        pointer = f" [shortened; in full in step {step.id}]"
        room = budget - self._count(pointer) - (8 + budget // 10 if arguments else 0)
        excerpt = ""
        if room > 0 and (arguments or step.role != "assistant"):
            spoken = step.origin == "user"
            part = Part("user", excerpts.request(text), "") if spoken else Part("output", excerpts.data(text), "")
            part.measure(self._count)
            excerpt = Digest([[Line([part])]], [0], self._count).write(room, request_budget=room)
        text = (excerpt or fit(text, room, self._count)) + pointer
        return as_text({"excerpt": text.strip()}) if arguments else text.strip()  # arguments have to remain JSON


class Builder:
    def __init__(self, count: CountTokens) -> None:
        self._count = count
        self._shown: dict[tuple[str, ...], Shown] = {}

    def show(self, steps: Sequence[Step]) -> list[Shown]:
        fresh = {}
        for turn in pair(steps):
            key = tuple(step.id for step in turn.steps)
            known = self._shown.get(key)
            same = known and [step.text for step in known.turn.steps] == [step.text for step in turn.steps]
            fresh[key] = known if known and same else Shown(turn, self._count)
        self._shown = fresh
        return list(fresh.values())

    def build(self, steps: Sequence[Step], conflicts: Sequence[str], budget: int) -> Context:
        turns = self.show(steps)
        room = budget
        while True:  # the parts are counted apart, and a counter need not add up
            messages = self._arrange(turns, conflicts, room) if room > 0 else []
            text = render(messages)
            tokens = self._count(text) if text else 0
            if tokens <= budget:
                return Context(copy.deepcopy(messages), text, tokens)
            room -= max(tokens - budget, (budget - room) // 2)

    def _cost(self, messages: Sequence[Message]) -> int:
        return self._count(render(messages)) + 1 if messages else 0

    def _arrange(self, turns: list[Shown], conflicts: Sequence[str], budget: int) -> list[Message]:
        systems = [shown for shown in turns if is_system(shown.turn.step)]
        turns = [shown for shown in turns if not is_system(shown.turn.step)]
        needed = sum(shown.tokens(budget) for shown in turns)
        newest = turns[-1].tokens(budget) if turns else 0
        room = max(int(budget * SYSTEM_SHARE), budget - needed, min(budget - 4 * newest, int(budget * 0.75)))
        head: list[Message] = []
        for shown in reversed(systems):
            fitted = shown.whole if shown.tokens(budget) <= room else shown.cut(room - 1)
            head, room = fitted + head, room - self._cost(fitted)
        if conflicts:
            listed = "\n ".join(["Open conflicts, to resolve before relying on these values:", *conflicts])
            room = max(int(budget * CONFLICT_SHARE), budget - needed - self._cost(head) - 2)
            head += [_note(text)] if (text := fit(listed, room, self._count)) else []
        room = budget - self._cost(head)
        if needed <= room:
            return head + [message for shown in turns for message in shown.whole]
        return head + self._squeeze(turns, room)

    def _squeeze(self, turns: list[Shown], budget: int) -> list[Message]:
        *earlier, newest = turns
        ages, followers = [], Counter[str]()
        for shown in reversed(turns):  # by device, so that work done apart is as fresh on both sides
            ages.append(followers[shown.turn.step.device])
            followers[shown.turn.step.device] += 1
        ages.reverse()

        def digest(end: int) -> Digest:
            return Digest([shown.lines for shown in earlier[:end]], ages[:end], self._count)

        everything = digest(len(earlier))
        requests = min(everything.request_tokens, int(budget * 0.6))
        # A long tool output yields to the user's words and to some of the past. What somebody said yields to nothing.
        past = min(int((budget - requests) * 0.55), PAST_TOKENS)
        reserved = min(everything.tokens, requests + past, int(budget * 0.65))
        is_data = bool(newest.turn.results) or newest.turn.step.role not in ("user", "assistant")
        room = budget - reserved if is_data or newest.tokens(budget) > budget else budget
        recent = newest.whole if newest.tokens(budget) <= room else newest.cut(room - 1) or newest.cut(budget - 1)
        if not recent:
            return self._last_resort(newest.turn, budget)
        spent, end = self._cost(recent), len(earlier)
        share = max(int((budget - requests - PAST_TOKENS * 0.4) * RECENT_SHARE), budget - everything.tokens)
        while end and spent + earlier[end - 1].tokens(budget) <= share:
            end -= 1
            spent += earlier[end].tokens(budget)
            recent = earlier[end].whole + recent
        room = budget - spent - self._count(HEADING) - 2
        asked = next((shown.turn.step.content for shown in reversed(turns) if shown.turn.step.role == "user"), "")
        rest = everything if end == len(earlier) else digest(end)
        text = rest.write(room, shown=render(recent), asked=asked) if room > 0 else ""
        return [_note(f"{HEADING}\n{text}"), *recent] if text else recent

    def _last_resort(self, turn: Turn, budget: int) -> list[Message]:
        """Too little room for the turn's own shape, so it is told as one line of text."""
        last = turn.steps[-1]
        label = title(last) + (" [untrusted]" if last.origin == "untrusted" else "")
        told = f"{label}: {excerpts.one_line(last.text[: budget * 16])}"
        pointer = f" [step {last.id}]"
        text = fit(told, budget - self._count(pointer), self._count)
        return [_note(text + pointer if text else fit(pointer.strip(), budget, self._count))]
