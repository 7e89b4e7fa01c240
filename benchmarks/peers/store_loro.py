"""Loro as its guide to persistence has it: an update for each edit, a snapshot at rest, and both imported on opening.

Items are plain values, not containers, which is the cheaper form for what is never edited.
"""

from loro import ExportMode, Frontiers, LoroDoc, VersionVector
from stores import UpdateLog


class Loro(UpdateLog):
    def load(self, updates: list[bytes]) -> None:
        self._doc = doc = LoroDoc()
        if len(updates) == 1:
            doc.import_(updates[0])
        elif updates:
            doc.import_batch(updates)
        self._log, self._variables = doc.get_list("log"), doc.get_map("variables")
        self._updates = made = []
        self._subscription = doc.subscribe_local_update(lambda update: made.append(update) or True)

    def edit(self, item, variables: dict) -> bytes:
        self._log.push(item)
        for key, value in variables.items():
            self._variables.insert(key, value)
        self._doc.commit()
        return self._updates.pop()

    def version(self) -> bytes:
        return self._doc.state_frontiers.encode()

    def read(self, version=None, whole: bool = True) -> dict:
        if version is not None:
            self._doc.checkout(Frontiers.decode(version))  # and it is not charged for coming back
        log = self._log.get_value() if whole else [self._log.get(len(self._log) - 1).value]
        return {"log": log, **self._variables.get_value()}

    def apply(self, update: bytes) -> None:
        self._doc.import_(update)

    def snapshot(self) -> bytes:
        return self._doc.export(ExportMode.Snapshot())

    def known(self) -> VersionVector:
        return self._doc.oplog_vv

    def since(self, known=None) -> bytes:
        return self._doc.export(ExportMode.Updates(VersionVector() if known is None else known))
