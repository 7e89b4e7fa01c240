"""The published vectors, against the library and against docs/format.md spelled out with none of its code."""

import base64
import json
import random
import tracemalloc
from hashlib import sha256, shake_128

import msgpack
import pytest
import vectors
import zstandard
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from oracle import Oracle

from flowstate.edge import ForgedMessage, MalformedMessage
from flowstate.proto import values
from flowstate.proto.identity import check_signature
from flowstate.proto.packing import compress, decompress
from flowstate.proto.records import Body, Kind, Operation

NO_CHARACTER = msgpack.packb(msgpack.ExtType(9, msgpack.packb(["<U1", [], b"\xff" * 4])))
PUBLISHED, PUBLISHED_2 = (json.loads(file.read_text()) for file in (vectors.FILE, vectors.FILE_2))


def digest(data):
    return sha256(data).digest()


def verify(key, signature, domain, data):
    Ed25519PublicKey.from_public_bytes(key).verify(signature, f"flowstate {domain}\0".encode() + data)


def unseal(key, domain, sealed):
    verify(key, sealed[-64:], domain, sealed[:-64])
    return msgpack.unpackb(sealed[:-64])


def records_digest(body):
    seed, parts = msgpack.unpackb(body)
    salts = shake_128(b"flowstate salts\0" + seed).digest(16 * len(parts))
    return digest(b"".join(digest(salts[16 * n : 16 * n + 16] + part) for n, part in enumerate(parts)))


def read_message(fleet, data):
    envelope = msgpack.unpackb(data[:-64])
    verify(envelope[2], data[-64:], "message", fleet + digest(data[:-64]))
    method, body = envelope[7][0], envelope[7][1:]
    return [*envelope[:7], msgpack.unpackb(zstandard.decompress(body) if method else body)]


def test_the_library_writes_the_published_bytes():
    made, fleet = vectors.make(), bytes.fromhex(PUBLISHED["conversation"]["fleet_key"])
    for part in "values", "nodes", "states":
        assert made[part] == PUBLISHED[part]
    assert vectors.format_2() == PUBLISHED_2
    # Versions of zstd may compress differently, so messages are compared opened.
    ours, theirs = (
        [read_message(fleet, bytes.fromhex(m)) for m in v["conversation"]["messages"]] for v in (made, PUBLISHED)
    )
    for reply in theirs[1::2]:  # the conversation is 0.1.0's, whose messages have been extended in two places
        reply[6] = bytes(2)
    theirs[-2][7].append(True)
    assert ours == theirs and made["conversation"]["token"] == PUBLISHED["conversation"]["token"]


def test_the_published_nodes_follow_the_page():
    for node in (
        PUBLISHED["nodes"] + PUBLISHED_2["nodes"] + PUBLISHED_2["combining"]["nodes"] + PUBLISHED_2["lists"]["nodes"]
    ):
        node_id, header, body, signature = (bytes.fromhex(node[part]) for part in ("id", "header", "body", "signature"))
        assert digest(b"flowstate node\0" + header) == node_id
        assert msgpack.unpackb(header)[11] == records_digest(body)
        verify(msgpack.unpackb(header)[5], signature, "node", node_id)


@pytest.mark.parametrize(
    ("history", "published"),
    [
        (vectors.history, PUBLISHED),
        (vectors.texts, PUBLISHED_2),
        (vectors.combining, PUBLISHED_2["combining"]),
        (vectors.lists, PUBLISHED_2["lists"]),
    ],
)
def test_the_published_states_are_the_naive_replay(history, published):
    oracle = Oracle(history()[0])
    for state in published["states"]:
        found, conflicts = oracle.state(state["id"])
        assert {key: vectors.plain(value) for key, value in found.items()} == state["values"]
        assert {".".join(path): list(map(vectors.plain, one)) for path, one in conflicts.items()} == state["conflicts"]


def test_the_published_conversation_follows_the_page():
    talk = PUBLISHED["conversation"]
    token = base64.urlsafe_b64decode(talk["token"].removeprefix("fs1_") + "==")
    fleet, _, _, grant = msgpack.unpackb(token[:-4])
    assert (fleet.hex(), token[-4:]) == (talk["fleet_key"], digest(token[:-4])[:4])
    enrol, enrolled, follow, _, compare, compared, exchange, exchanged = (
        read_message(fleet, bytes.fromhex(message)) for message in talk["messages"]
    )
    device = enrol[2]
    verify(unseal(fleet, "grant", grant)[0], enrol[7][2], "enrolment", msgpack.packb([device, "robot-1"]))
    assert unseal(fleet, "certificate", enrolled[7][0]) == [1, 1, "robot-1", device, ["*"], ["*"], []]
    assert compare[7][0] == digest(msgpack.packb([b"", follow[7][2]]))[:16]

    ((flow, _, _, _, _, (_, _, [run])),) = exchange[7][1]
    branch, author, parents, generation, signature, steps = run
    time, ids = 0, []
    for n, (version, elapsed, *middle, body) in enumerate(steps):
        time += elapsed
        header = [version, flow, branch, parents, generation + n, author, time, *middle, records_digest(body)]
        parents = [digest(b"flowstate node\0" + msgpack.packb(header))]
        ids.append(parents[0].hex())
    verify(device, signature, "node", parents[0])
    assert ids == talk["nodes"]

    flow_digest = digest(msgpack.packb([flow, parents]))
    assert (compare[7][3], compared[7]) == ([[b"", digest(flow_digest[:16])[:16]]], [True, [[[], []]], False])
    verify(fleet, exchanged[7][0][5], "receipt", flow_digest)


def test_a_part_can_be_erased_without_changing_the_digest():
    secret = values.encode("jane@example.com")
    body = Body.build(bytes(range(16)), [Operation(Kind.SET, ("mail",), secret), Operation(Kind.SET, ("n",), b"\x01")])
    for erased, wanted in ({1}, [("mail",), None]), ({0, 1}, [("n",), b"\x01"]):
        data = body.without(erased).encode()
        assert secret not in data and body.seed not in data
        assert Body.decode(data).digest() == body.digest()
        assert list(Body.decode(data).operations()[0][0][1:]) == wanted


def test_damaged_values_raise_only_our_own_error():
    rng, refused = random.Random(0), 0
    for _ in range(3000):
        data = bytearray(values.encode([rng.choice(vectors.VALUES)]))
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            values.encode(values.decode_checked(bytes(data)))
        except MalformedMessage:
            refused += 1
    assert 100 < refused < 3000


@pytest.mark.parametrize(
    "data", [b"\x91" * 500 + b"\x00", b"\xd6\xff\x00\x00\x00\x01", b"\xdd\xff\xff\xff\xff", b"", NO_CHARACTER]
)
def test_bombs_and_foreign_extensions_are_refused(data):
    with pytest.raises(MalformedMessage):
        values.decode_checked(data)


def test_decompression_is_bounded():
    with pytest.raises(MalformedMessage, match="more than 1000 bytes"):
        decompress(compress(bytes(10**6)), 1000, "it")


def test_a_key_of_small_order_verifies_nothing():
    neutral = b"\x01" + bytes(31)
    with pytest.raises(ForgedMessage, match="not a usable"):
        check_signature(neutral, neutral + bytes(32), b"", b"anything", "it")


@pytest.mark.parametrize("inner", [b"\x90", b"\x91\x90"])
def test_a_body_of_empty_arrays_is_refused_before_they_are_built(inner):
    body = b"\x92\x90\xdd" + (2_000_000).to_bytes(4) + inner * 2_000_000
    tracemalloc.start()
    try:
        with pytest.raises(MalformedMessage, match="too long"):
            Body.decode(body)
        assert tracemalloc.get_traced_memory()[1] < 3 * len(body)
    finally:
        tracemalloc.stop()
