"""pycrdt: one transaction a step, whose update comes from `observe`. Items are plain values, not shared types.

An append to its Array takes longer as the array grows, which is what keeps it from the long histories.
"""

from pycrdt import Array, Doc, Map, Snapshot
from stores import UpdateLog


class Pycrdt(UpdateLog):
    def load(self, updates: list[bytes]) -> None:
        self._doc = doc = Doc(skip_gc=True)  # or it could not read past states, as the others can
        self._log, self._variables = doc.get("log", type=Array), doc.get("variables", type=Map)
        with doc.transaction():
            for update in updates:
                doc.apply_update(update)
        self._subscription = None

    def edit(self, item, variables: dict) -> bytes:
        if self._subscription is None:  # only a writer pays for observing
            self._subscription = self._doc.observe(lambda event: setattr(self, "_update", event.update))
        with self._doc.transaction():
            self._log.append(item)
            self._variables.update(variables)
        return self._update

    def version(self) -> bytes:
        return Snapshot.from_doc(self._doc).encode()

    def read(self, version=None, whole: bool = True) -> dict:
        doc = self._doc if version is None else Doc.from_snapshot(Snapshot.decode(version), self._doc)
        log, variables = doc.get("log", type=Array), doc.get("variables", type=Map)
        with doc.transaction():
            return {"log": log.to_py() if whole else [log[len(log) - 1]], **variables.to_py()}

    def apply(self, update: bytes) -> None:
        self._doc.apply_update(update)

    def snapshot(self) -> bytes:
        return self._doc.get_update()

    def known(self) -> bytes:
        return self._doc.get_state()

    def since(self, known=None) -> bytes:
        return self._doc.get_update(known)
