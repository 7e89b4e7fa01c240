"""Finds past steps by their words and, with an embedder, by their meaning.

The index is a cache of the replica, brought up to date from the flow's history when it is asked. It holds words and
vectors but no text: a hit is read from its signed node.
"""

import re
import sqlite3
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ...edge import Flow, UnknownState, UsageError
from ...proto.importing import load
from ..entries import steps_in
from ..log import Log
from ..messages.steps import Step
from ..messages.words import shorten

Embedder = Callable[[list[str]], Any]  # one vector for each text

MAX_QUERY_CHARS = 4000
MAX_TERMS = 64
CANDIDATES = 50  # from each ranking, at least
CHUNK_CHARS = 800
MAX_CHUNKS = 32  # of one step, for vectors; its words are all indexed
BATCH = 32
EXCERPT_CHARS = 300

_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS progress (name TEXT PRIMARY KEY, value) WITHOUT ROWID",
    "CREATE TABLE IF NOT EXISTS steps (row INTEGER PRIMARY KEY, id TEXT UNIQUE, node TEXT, live INTEGER)",
    "CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts5(text, content='', "
    "tokenize='porter unicode61 remove_diacritics 2')",
    "CREATE TABLE IF NOT EXISTS vectors (row INTEGER, vector BLOB)",
)
_UNSPACED = re.compile(r"([\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af])")  # scripts written without spaces
_ACCENTED = re.compile(r"[\u00c0-\u024f\u1e00-\u1eff]")
_ESCAPE = re.compile(r"\\u([0-9a-fA-F]{4})|\\[nrt]")


@dataclass(frozen=True)
class Hit:
    step: Step
    score: float
    abandoned: bool
    excerpt: str


def _is_sought(step: Step) -> bool:
    """An automatic summary only repeats its steps, and would crowd them out."""
    return not step.erased and ("covers" not in step.details or "goal" in step.details)


def _plain(text: str) -> str:
    text = _ESCAPE.sub(lambda match: chr(int(match.group(1), 16)) if match.group(1) else " ", text)
    return unicodedata.normalize("NFKC", text.encode("utf-8", "replace").decode().replace("\0", " "))


def _terms(query: str) -> list[str]:
    found = re.findall(r"[^\W_](?:[\w./@:-]{0,100}[^\W_])?", _plain(query[:MAX_QUERY_CHARS]))
    pairs = [term[at : at + 2] for term in found if _UNSPACED.search(term) for at in range(len(term) - 1)]
    return list(dict.fromkeys(found + pairs))[:MAX_TERMS]


def _without_accents(text: str) -> str:
    """Character for character, so that places stay the same."""
    return _ACCENTED.sub(lambda match: unicodedata.normalize("NFD", match.group())[0], text)


def _excerpt(text: str, terms: Sequence[str]) -> str:
    """The stretch that holds most of the query."""
    text = unicodedata.normalize("NFC", text)
    bare = _without_accents(text)
    places = [
        (match.start(), term)
        for term in terms
        for match, _ in zip(re.finditer(re.escape(_without_accents(term)), bare, re.IGNORECASE), range(8), strict=False)
    ]
    reach = EXCERPT_CHARS * 2 // 3

    def holds(place: tuple[int, str]) -> int:
        return sum(map(len, {term for at, term in places if place[0] <= at < place[0] + reach}))

    first = max(sorted(places), key=holds)[0] if places else 0
    start = text.rfind(" ", max(first - 100, 0), max(first - 40, 0)) + 1 or (first if first > 100 else 0)
    return ("…" if start else "") + shorten(text[start : start + 2 * EXCERPT_CHARS], EXCERPT_CHARS)


class Recall:
    def __init__(self, flow: Flow, key: str, embedder: Embedder | None) -> None:
        self._flow, self._key, self._embedder = flow, key, embedder
        self._name = f"recall/2/{flow.name!a}/{flow.branch_name!a}/{key!a}"

    def search(self, log: Log, query: str, limit: int, abandoned: bool) -> list[Hit]:
        terms, depth, floor = _terms(query), max(limit, CANDIDATES), int(not abandoned)
        if not terms:
            return []
        scores = defaultdict[int, float](float)
        with self._flow.replica.index(self._name) as db:
            self._catch_up(db, log)
            phrases = " OR ".join('"' + _UNSPACED.sub(r" \1 ", term) + '"' for term in terms)
            by_words = db.execute(
                "SELECT row FROM words JOIN steps ON row = words.rowid WHERE words MATCH ? AND live >= ? "
                "ORDER BY rank, row DESC LIMIT ?",
                (phrases, floor, depth),
            )
            rankings = [[row for (row,) in by_words]]
            if self._embedder:
                rankings.append(self._by_meaning(db, query, floor)[:depth])
            for ranking, weight in zip(rankings, (1.0, 0.9), strict=False):  # reciprocal rank fusion
                for rank, row in enumerate(ranking):
                    scores[row] += weight / (2 + rank)
            hits = []
            for row in sorted(scores, key=lambda row: -scores[row])[:limit]:
                step_id, node, live = db.execute("SELECT id, node, live FROM steps WHERE row = ?", (row,)).fetchone()
                if (step := self._read(node, step_id)) and not step.erased:
                    hits.append(Hit(step, scores[row], not live, _excerpt(step.text, terms)))
        return hits

    def find(self, log: Log, step_id: str) -> Step | None:
        """A step that the present state may no longer hold."""
        with self._flow.replica.index(self._name) as db:
            self._catch_up(db, log)
            found = db.execute("SELECT node FROM steps WHERE id = ?", (_plain(step_id),)).fetchone()
        return self._read(found[0], step_id) if found else None

    def _steps(self, operations: Any) -> list[Step]:
        appended = (value for kind, path, value in operations if tuple(path) == (self._key, "log") and kind == "append")
        return list(filter(None, steps_in(appended)))

    def _read(self, node: str, step_id: str) -> Step | None:
        return next((step for step in self._steps(self._flow.node(node).operations) if step.id == step_id), None)

    def _catch_up(self, db: sqlite3.Connection, log: Log) -> None:
        for statement in _SCHEMA:
            db.execute(statement)
        progress, revision = dict(db.execute("SELECT name, value FROM progress")), self._flow.revision
        nodes = None
        if progress.get("revision") == revision:  # another process's erasure cannot clear an index kept in memory
            if progress.get("state") == log.state.id:
                return
            with suppress(UnknownState):  # the replica was restored from a backup that is older than its index
                nodes = self._flow.history(log.state.id, since=progress.get("state"))
        if nodes is None:
            nodes = self._flow.history(log.state.id)
            for statement in ("DELETE FROM steps", "DELETE FROM vectors", "DELETE FROM progress"):
                db.execute(statement)
            db.execute("INSERT INTO words (words) VALUES ('delete-all')")
        only_grew = bool(nodes)
        for node in nodes:
            operations = node.operations
            only_grew &= node.kind in ("update", "join") and not node.undone
            only_grew &= not any(
                path[0] == self._key and kind != "append" and tuple(path[1:2]) not in (("_path",), ("_keys",))
                for kind, path, _ in operations
                if path
            )
            for step in self._steps(operations):
                added = db.execute("INSERT OR IGNORE INTO steps VALUES (NULL, ?, ?, 1)", (_plain(step.id), node.id))
                if added.rowcount and _is_sought(step):
                    text = _UNSPACED.sub(r" \1 ", _plain(step.text))
                    db.execute("INSERT INTO words (rowid, text) VALUES (?, ?)", (added.lastrowid, text))
        if not only_grew:
            db.execute("UPDATE steps SET live = 0")
            live = ((_plain(step.id),) for step in log.newest_first() if not log.is_removed(step.id))
            db.executemany("UPDATE steps SET live = 1 WHERE id = ?", live)
        db.execute("REPLACE INTO progress VALUES ('state', ?), ('revision', ?)", (log.state.id, revision))

    def _embed(self, texts: list[str]) -> Any:
        np = load("numpy")
        assert self._embedder
        vectors = np.asarray(self._embedder(texts), dtype=np.float32)
        if vectors.ndim != 2 or len(vectors) != len(texts) or not np.isfinite(vectors).all():
            raise UsageError(f"an embedder must return one finite vector for each text, not shape {vectors.shape}")
        return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)

    def _by_meaning(self, db: sqlite3.Connection, query: str, floor: int) -> list[int]:
        np = load("numpy")
        # An embedder has no name, so it is known by what it makes of one fixed sentence.
        probe, wanted = self._embed(["Which model wrote these 7 vectors?"])[0], self._embed([_plain(query)])[0]
        progress = dict(db.execute("SELECT name, value FROM progress"))
        known = np.frombuffer(progress.get("probe", b""), dtype=np.float32)
        if known.shape != probe.shape or not np.allclose(known, probe, atol=1e-2):
            db.execute("DELETE FROM vectors")
            db.execute("REPLACE INTO progress VALUES ('probe', ?)", (probe.tobytes(),))
        (done,) = db.execute("SELECT coalesce(max(row), 0) FROM vectors").fetchone()
        chunks = []
        for row, step_id, node in db.execute("SELECT row, id, node FROM steps WHERE row > ? ORDER BY row", (done,)):
            step = self._read(node, step_id)
            if step and _is_sought(step):
                text = _plain(step.text[: CHUNK_CHARS * MAX_CHUNKS])
                chunks += [(row, text[at : at + CHUNK_CHARS]) for at in range(0, len(text), CHUNK_CHARS)]
        for at in range(0, len(chunks), BATCH):
            batch = chunks[at : at + BATCH]
            pairs = zip(batch, self._embed([text for _, text in batch]), strict=True)
            db.executemany("INSERT INTO vectors VALUES (?, ?)", [(row, vector.tobytes()) for (row, _), vector in pairs])
        stored = db.execute(
            "SELECT row, vector FROM vectors JOIN steps USING (row) WHERE live >= ?", (floor,)
        ).fetchall()
        if not stored:
            return []
        matrix = np.frombuffer(b"".join(vector for _, vector in stored), dtype=np.float32).reshape(len(stored), -1)
        similarities = matrix @ wanted
        return list(dict.fromkeys(stored[at][0] for at in np.argsort(-similarities) if similarities[at] > 0))
