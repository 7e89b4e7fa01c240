"""Finds the cheapest way to a state's document: from memory, from the state cache, or by applying nodes to either."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ...proto.errors import DamagedCache, Evicted
from ...proto.records import CLAIM_KINDS, Operation
from ..graph.ancestry import GENERATION, NEVER, Heads, Spans, size, top_generation
from . import cache_codec
from .backlog import Backlog, Line, LineWindow, backlogs_from, keys_of, lines_of, worth_keeping
from .base import decode_state
from .cells import EMPTY, Cell
from .claims import Claims, stale_nodes
from .merge import Merge
from .replay import Replay, Step, Unwoven, without_overwritten
from .source import Source
from .text.merge import Weaver
from .window import Index, Window, spending_of, whole_window

CACHED_STATES = 32
SLICE_GENERATIONS = 256
"""A long merge goes in slices of this height, which bounds its window and leaves cached states along the way."""
SAVE_WEIGHT = 48 << 10
NODE_WEIGHT = 256
"""What applying a node costs beyond its bytes."""
STRIDE_WEIGHT = 384 << 10
"""On the way along a long line, states are cached at least this far apart. A read between two caches its own."""
ADVANCE_GENERATIONS = 4096
STEP_BYTES = 1 << 10
"""Above a base, the present is saved after one merge for every so many of its bytes. The others are noted as steps."""


class Document(NamedTuple):
    root: Cell
    debt: int
    """The weight of the nodes applied since a state was last saved to the cache."""
    size: int
    """The bytes of that saved state."""
    backlogs: tuple[Backlog, ...] = ()

    @property
    def allowance(self) -> int:
        """The weight that may be applied before the next save to the cache is due.

        The cache takes at most half of what the nodes do, and no state is further from it than its own size.
        """
        return max(SAVE_WEIGHT, 2 * self.size) - self.debt


_NOTHING = Document(EMPTY, 0, 0)


class Engine:
    """Not thread-safe: the database's lock guards it."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._graph = source.graph
        self._forget()

    def _forget(self) -> None:
        self._cache: dict[Heads, Document] = {}
        self._newest: tuple[Heads, Document] = (), _NOTHING  # the cache's last entry, which each write asks for
        self._last_merged: Heads = ()
        self._last_result = _NOTHING  # kept apart, since a fast writer's states push all else out of the cache
        self._last_height = 0  # of its window
        self._index = Index()
        self._merges = 0
        self._secured: tuple[Mapping[str, Heads], int] = {}, 0  # each branch's present then, and `_merges`
        self._from_base = False  # whether merges start at the base, and not at the nearest known state
        self._weaver = Weaver(self._source, lambda heads: self._reach(heads).root)

    def root(self, heads: Heads) -> Cell:
        if heads == self._newest[0]:
            return self._newest[1].root
        try:
            return self.document(heads).root
        except DamagedCache:
            return self.rebuild(heads)

    def document(self, heads: Heads) -> Document:
        try:
            return self._by_either_way(heads)
        except Evicted:
            if not (self._source.base_states and (steps := self._source.state_cache.steps())):
                raise
        for step in steps:
            with suppress(Evicted):
                if self._graph.includes(heads, step):
                    self._by_either_way(step)
        return self._by_either_way(heads)

    def _by_either_way(self, heads: Heads) -> Document:
        try:
            return self._reach(heads)
        except BaseException as error:
            self._index = Index()  # it may be half extended
            if self._from_base or not (isinstance(error, Evicted) and self._source.base_states):
                raise
        self._from_base = True  # the way that seemed the cheapest led to trimmed nodes
        try:
            return self._by_either_way(heads)
        finally:
            self._from_base = False

    def rebuild(self, heads: Heads) -> Cell:
        self._forget()
        self._source.state_cache.drop()
        return self.document(heads).root

    def wrote(self, parents: Heads, position: int, operations: Sequence[Operation], size_bytes: int) -> None:
        """Take a committed local node from its writer, which spares reading it back."""
        document = self._cache.get(parents)
        if document is not None:
            self._remember(
                (position,), self._steps(document, [(position, operations)], position, size_bytes + NODE_WEIGHT)
            )

    def secure(self, presents: Mapping[str, Heads]) -> None:
        """In a transaction: see that each branch's present can be had again without the states now in memory.

        Above a base, the same nodes may merge a few at a time, and need a trimmed one when they are merged at once.
        So the cache lists the presents since the last that were saved, and `document` can take the same steps again.
        """
        cache, (before, merges) = self._source.state_cache, self._secured
        moved = {name: heads for name, heads in presents.items() if heads != before.get(name)}
        is_rewound = any(self._source.rewound_since(top_generation(before.get(name, ()))) for name in moved)
        if is_rewound or merges != self._merges:
            documents = {heads: self.document(heads) for heads in presents.values()}
            most = len(documents) + sum(one.size for one in documents.values()) // STEP_BYTES
            if (is_rewound or cache.count_steps() >= most) and all(map(self._keep, documents, documents.values())):
                cache.restart_steps(list(documents))
            else:
                cache.add_steps(moved.values())
        self._secured = presents, self._merges

    def _keep(self, heads: Heads, document: Document) -> bool:
        """False if the disk has no room for it."""
        if heads in self._source.base_states or self._source.state_cache.has(heads):
            return True
        self._remember(heads, self._saved(heads, document))
        return self._source.state_cache.has(heads)

    def advance(self, heads: Heads) -> bool:
        """Work a state out before it is read. False if no known state was near, and it went only part of the way."""
        top = top_generation(heads)
        states = *self._cache, *self._source.base_states
        known = max([one for one in map(top_generation, states) if one <= top], default=0)
        if top - known > ADVANCE_GENERATIONS:
            known = max([known, *map(top_generation, self._source.state_cache.between(known, top)[:1])])
        if top - known > ADVANCE_GENERATIONS:
            heads = self._graph.without(heads, self._graph.unseen(heads, floor=known + ADVANCE_GENERATIONS))
        self.root(heads)
        return top - known <= ADVANCE_GENERATIONS

    def _reach(self, goal: Heads) -> Document:
        # Each entry waits for the one after it. A loop, since a history can be deeper than Python's stack.
        waiting: list[tuple[Heads, Heads]] = []
        heads, ceiling = goal, NEVER
        while True:
            while (document := self._stored(heads) if ceiling == NEVER else None) is None:
                start = self._line_start(heads[0]) if self._is_line(heads) else self._merge_start(heads, ceiling)
                waiting.append((heads, start))
                heads, ceiling = start, NEVER
            while waiting and ceiling == NEVER:
                heads, start = waiting.pop()
                if self._is_line(heads):
                    document = self._follow_line(document, start, heads[0])
                else:
                    # A slice costs its window. Where that is tall, as between long branches, slices grow with it.
                    highest = top_generation(start) + (self._last_height if start == self._last_merged else 0)
                    while waiting and len(waiting[-1][0]) > 1 and top_generation(waiting[-1][0]) <= highest:
                        heads = waiting.pop()[0]
                    document, ceiling = self._merge(document, start, heads)
                if ceiling == NEVER:
                    self._remember(heads, document)
            if ceiling == NEVER:
                return document

    def _is_line(self, heads: Heads) -> bool:
        """A rewind's state is its target's, except for the claims, which it does not undo. So then it is merged."""
        if len(heads) != 1:
            return False
        is_merged = self._graph.is_rewind(heads[0]) and self._source.may_have_claims()
        return not is_merged or self._passes_base_unclaimed(heads[0])

    def _passes_base_unclaimed(self, rewind: int) -> bool:
        """Whether a merge would need trimmed nodes, only to find that there never was a claim."""
        graph = self._graph
        for state in self._source.base_states:
            if graph.reach({rewind >> 32: (rewind, rewind)}) > top_generation(state):
                continue
            if graph.includes((rewind,), state) and (base := self._stored(state)) and not base.root.writes:
                nodes = (
                    one for span in graph.unseen((rewind,), state).values() for one in self._source.operations(*span)
                )
                with suppress(Evicted):
                    return not any(operations and operations[0][0] in CLAIM_KINDS for _, operations, _ in nodes)
        return False

    def _stored(self, heads: Heads) -> Document | None:
        if not heads:
            return _NOTHING
        document = self._last_result if heads == self._last_merged else self._cache.get(heads)
        if document is None and (data := self._source.state_cache.get(heads)) is not None:
            root, backlogs = cache_codec.decode(data)
            document = Document(root, 0, len(data), backlogs)
        if document is None and (state := self._source.base_states.get(heads)):
            root, backlogs = decode_state(state)
            document = Document(root, 0, len(state.document), backlogs)
        if document is not None:
            self._remember(heads, document)
        return document

    def _remember(self, heads: Heads, document: Document) -> None:
        self._cache.pop(heads, None)
        self._cache[heads], self._newest = document, (heads, document)
        if len(self._cache) > CACHED_STATES:
            del self._cache[next(iter(self._cache))]

    def _line_start(self, head: int) -> Heads:
        segment = self._graph.segment(head >> 32)
        states = *self._cache, *self._source.base_states
        known = [heads[0] for heads in states if len(heads) == 1 and segment.start <= heads[0] < head]
        best = max(known, default=0)
        if best < head - 1:
            best = max(best, self._source.state_cache.last_on(segment.start, head - 1) or 0)
        if best:
            return (best,)
        if not self._is_line((segment.start,)):
            return (segment.start,)
        return self._graph.reduce(self._graph.built_on(segment.start))

    def _follow_line(self, document: Document, start: Heads, head: int) -> Document:
        on_line = len(start) == 1 and start[0] >> 32 == head >> 32
        first = start[0] + 1 if on_line else self._graph.segment(head >> 32).start
        nodes, weight, allowance = [], 0, document.allowance
        for position, decode, size_bytes in self._source.undecoded(first, head):
            nodes.append((position, decode))
            weight += size_bytes + NODE_WEIGHT
            if position == head or (weight >= allowance and weight >= STRIDE_WEIGHT):
                document = self._steps(document, without_overwritten(nodes), position, weight)
                nodes, weight, allowance = [], 0, document.allowance
        return document

    def _steps(self, document: Document, nodes: list[Step], head: int, weight: int) -> Document:
        replay, claims = Replay(self._source, document.root), None
        for position, operations in nodes:
            if operations and operations[0][0] in CLAIM_KINDS:
                claims = claims or Claims(document.root)
                if not claims.step(self._source, position, operations):
                    document = document._replace(backlogs=())  # they would count its records
                    operations = spending_of(operations)
            replay.apply(position, operations)
        root = claims.onto(replay.root()) if claims else replay.root()
        return self._conclude(root, replay.unwoven, (head,), document, weight)

    def _merge_start(self, heads: Heads, ceiling: int) -> Heads:
        """A smaller state, with every generation below `ceiling`, that no rewind in the rest reaches into."""
        graph, top = self._graph, top_generation(heads)
        for state in self._source.base_states if self._from_base else ():
            if graph.includes(heads, state) and top_generation(state) < min(
                ceiling, graph.reach(graph.unseen(heads, state))
            ):
                return state
        first_try = True
        while True:
            highest = min(top, ceiling - 1)
            floor = max(min(highest, top - SLICE_GENERATIONS), 0)
            if known := self._known_part(heads, highest):
                start, incoming = known
                floor = top_generation(start)
            else:
                incoming = graph.unseen(heads, floor=floor)
                start = graph.without(heads, incoming)
            if (reach := graph.reach(incoming)) > floor:
                return start
            if first_try and (landing := self._landing(heads, incoming)) and top_generation(landing) < ceiling:
                return landing
            ceiling, first_try = graph.clear_cut(heads, reach), False

    def _landing(self, heads: Heads, incoming: Spans) -> Heads:
        """Repeated rewinds overlap, so start the merge at their shared target, if they have one."""
        graph = self._graph
        newest = max(graph.rewinds(incoming), key=lambda rewind: rewind.start & GENERATION)
        start = graph.reduce(graph.landing(newest.parents, newest.target or ()))
        rest = graph.rewinds(graph.unseen(heads, start)) if start else []
        return start if all(graph.includes(graph.landing(one.parents, one.target or ()), start) for one in rest) else ()

    def _known_part(self, heads: Heads, highest: int) -> tuple[Heads, Spans] | None:
        """A known state inside `heads`, not far below generation `highest`, and what it lacks.

        The highest can lack the most: a writer that never reads has seen nothing of the others.
        """
        graph, last, depth = self._graph, self._last_merged, SLICE_GENERATIONS
        if last and last != heads and 0 <= highest - top_generation(last) <= depth and graph.includes(heads, last):
            best = last, graph.unseen(heads, last)
            other = next(self._parts(heads, highest - depth, highest, []), last)
            lacks = graph.unseen_if_few(heads, other, size(best[1])) if other != last else None
            return (other, lacks) if lacks and size(lacks) < size(best[1]) else best
        while True:
            too_far: list[Heads] = []
            for part in self._parts(heads, highest - depth, highest, too_far):
                if lacks := graph.unseen_if_few(heads, part, depth + len(heads)):
                    return part, lacks
                too_far.append(part)
            if not too_far:
                return None
            depth *= 4

    def _parts(self, heads: Heads, lowest: int, highest: int, passed_over: list[Heads]) -> Iterator[Heads]:
        """The known states inside `heads`, highest first, but none inside one that was passed over meanwhile."""
        saved = *self._source.state_cache.between(lowest, highest), *self._source.base_states
        states = [*self._cache, *saved, self._last_merged]
        ranked = [(top_generation(state), len(state), state) for state in states if state and state != heads]
        ranked.sort(key=lambda one: one[:2], reverse=True)
        for state in (state for top, _, state in ranked if lowest <= top <= highest):
            if not any(self._graph.includes(one, state) for one in passed_over) and self._graph.includes(heads, state):
                yield state

    def _merge(self, document: Document, start: Heads, heads: Heads) -> tuple[Document, int]:
        """The merged document and NEVER; or the generation below which to start again."""
        incoming, self._merges = self._graph.unseen(heads, start), self._merges + 1
        merged, reached, later = self._merge_lines(document, start, incoming)
        ceiling, self._last_height = NEVER, 0
        if reached != heads:
            rest = incoming if reached == start else self._graph.unseen(heads, reached)
            merged, ceiling = self._merge_window(merged, heads, rest, later)
            if ceiling != NEVER and reached != start:  # it may be above `start`, and so be no reason to start lower
                merged, ceiling = self._merge_window(document, heads, incoming, {})
        if ceiling == NEVER:
            self._last_merged, self._last_result = heads, merged
        return merged, ceiling

    def _merge_lines(
        self, document: Document, heads: Heads, incoming: Spans
    ) -> tuple[Document, Heads, dict[int, Backlog]]:
        """Merge the lines whose backlogs suffice. Also returns the backlogs that the others will have."""
        source, later = self._source, {}
        known = {backlog.tip: backlog for backlog in document.backlogs}
        lines = lines_of(self._graph, incoming) if known and not self._graph.rewinds(incoming) else []
        lines = [line for line in lines if line.parent in known]
        others_nodes = (len(lines) - 1) * size(incoming)  # each backlog reads them all, and a window only once
        for line in lines if sum(known[line.parent].missed for line in lines) > len(lines) * others_nodes else ():
            backlog = known[line.parent].caught_up(source, heads)
            keys = list(keys_of(source, line.spans.values()))
            extended = backlog.extended(line, keys)
            if backlog.suffices(distinct := set(keys)):
                after = extended.counted
                window = LineWindow(source, backlog, line, distinct, after)
                window.leave_out(stale_nodes(document.root))
                merge, weight = self._taken(window)
                if merge.ceiling() == NEVER:
                    document = document._replace(backlogs=_replaced(document.backlogs, [line], [extended], after))
                    document = self._conclude(merge.onto(document.root), merge.unwoven, after, document, weight)
                    heads = after
                    continue
            later[line.tip] = extended
        return document, heads, later

    def _merge_window(
        self, document: Document, heads: Heads, incoming: Spans, later: dict[int, Backlog]
    ) -> tuple[Document, int]:
        graph = self._graph
        window = Window(self._source, heads, incoming, whole_window(graph, heads, incoming), self._index)
        self._index, root = window.index, document.root
        stale = stale_nodes(root)
        if records := window.claim_records():
            claims = Claims(root)
            if (ceiling := claims.merge(self._source, window, records)) != NEVER:
                return document, ceiling
            if claims.stale != stale:  # backlogs would count the records of the new ones
                document, later, stale = document._replace(backlogs=()), {}, claims.stale
            root = claims.onto(root)
        window.leave_out(stale)
        merge, weight = self._taken(window)
        if (ceiling := merge.ceiling()) != NEVER:
            return document, ceiling
        self._last_height = top_generation(heads) - window.floor
        lines = lines_of(graph, incoming)
        new = [*later.values(), *backlogs_from(graph, window, [one for one in lines if one.tip not in later], heads)]
        document = document._replace(backlogs=_replaced(document.backlogs, lines, new, heads))
        return self._conclude(merge.onto(root), merge.unwoven, heads, document, weight), NEVER

    def _taken(self, window: Window) -> tuple[Merge, int]:
        """A merge that has all the incoming records, and their weight."""
        merge, weight = Merge(self._source, window), 0
        for position, operations, size_bytes in window.take_incoming():
            merge.take(position, operations)
            weight += size_bytes
        # A process that starts from here must read the window again, so that counts towards a save too.
        return merge, weight + NODE_WEIGHT * max(size(window.incoming), window.nodes_read)

    def _conclude(self, root: Cell, unwoven: Unwoven, heads: Heads, before: Document, weight: int) -> Document:
        for path, first in unwoven:
            root = root.changed(path, partial(self._weaver.settle, path, first, heads))
        if weight < before.allowance:
            return Document(root, before.debt + weight, before.size, before.backlogs)
        return self._saved(heads, before._replace(root=root))

    def _saved(self, heads: Heads, document: Document) -> Document:
        root, backlogs = document.root, worth_keeping(document.backlogs, heads)
        data, pages = cache_codec.encode(root, backlogs)
        if self._source.state_cache.save(heads, data, {page.id: content for page, content in pages}):
            for page, _ in pages:
                page.held = None
        return Document(root, 0, len(data), backlogs)


def _replaced(old: Sequence[Backlog], lines: list[Line], new: list[Backlog], heads: Heads) -> tuple[Backlog, ...]:
    continued = {line.parent for line in lines}
    return worth_keeping([*(one for one in old if one.tip not in continued), *new], heads)
