"""The least that the work can cost, with no state, graph or network."""

import hashlib
import time

import msgpack
import zstandard
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from stores import Store, connect

BATCH_NODES = 256


class Floor(Store):
    def open(self) -> None:
        self._key, self._database = Ed25519PrivateKey.generate(), connect(self.folder, self.durable)
        self._database.execute("CREATE TABLE IF NOT EXISTS nodes (document TEXT, id BLOB, body BLOB, signature BLOB)")

    def select(self, document: str) -> None:
        self._document = document

    def write(self, item, variables: dict) -> None:
        body = msgpack.packb([("log", item), *variables.items()])
        digest = hashlib.sha256(body).digest()
        row = self._document, digest, body, self._key.sign(digest)
        self._database.execute("INSERT INTO nodes VALUES (?, ?, ?, ?)", row)

    def read(self, version=None, whole: bool = True) -> dict:
        rows = self._database.execute("SELECT body FROM nodes WHERE document = ? ORDER BY rowid", (self._document,))
        steps = [dict(msgpack.unpackb(body)) for (body,) in rows]
        return {**steps[-1], "log": [step["log"] for step in (steps if whole else steps[-1:])]}

    def close(self) -> None:
        self._database.close()

    def catch_up(self, steps: range) -> dict:
        """The bare loop: pack, compress, unpack, hash each record, and insert, with a commit for each batch."""
        self.start("received")
        nodes = [list(self.workload.step(n).items()) for n in steps]
        packer, compressor, decompressor = msgpack.Packer(), zstandard.ZstdCompressor(), zstandard.ZstdDecompressor()
        start, cpu, parent = time.perf_counter(), time.process_time(), b""
        for at in range(0, len(nodes), BATCH_NODES):
            batch = [[packer.pack(record) for record in node] for node in nodes[at : at + BATCH_NODES]]
            message, rows = compressor.compress(packer.pack(batch)), []
            for records in msgpack.unpackb(decompressor.decompress(message)):
                parent = hashlib.sha256(parent + b"".join([hashlib.sha256(one).digest() for one in records])).digest()
                rows.append((self._document, parent, packer.pack_array_header(len(records)) + b"".join(records)))
            self._database.execute("BEGIN")
            self._database.executemany("INSERT INTO nodes VALUES (?, ?, ?, NULL)", rows)
            self._database.execute("COMMIT")
        return {"time": time.perf_counter() - start, "CPU": time.process_time() - cpu}
