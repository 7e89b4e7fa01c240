"""No hash that an erasure leaves can confirm a guess."""

import shutil
from pathlib import Path

import pytest
from direct_network import DirectFleet

from flowstate.edge import Redaction, Replica

FROZEN = Path(__file__).parent.parent / "frozen" / "format-1"


@pytest.mark.parametrize("erasure", [{"text": "482913"}, {"path": "card"}, {"everything": True}])
def test_a_digest_matches_on_every_device_until_an_erasure(tmp_path, erasure):
    fleet = DirectFleet(tmp_path)
    a, b = fleet.device("a"), fleet.device("b")
    b.flow("f")
    digest = a.flow("f").digest(b"482913")
    assert a.flow("f").digest(b"482913") == digest and len(a.flow("f").history()) == 1
    a.sync(), b.sync()
    assert [b.flow("f").matches(digest, guess) for guess in (b"482913", b"482914")] == [True, False]
    a.flow("f").erase(**erasure)
    a.sync(), b.sync()
    assert a.flow("f").matches(digest, b"482913") is b.flow("f").matches(digest, b"482913") is None
    assert not any(node.meta for node in b.flow("f").history())
    assert a.flow("f").matches(a.flow("f").digest(b"new"), b"new")
    fleet.close()


def test_under_a_redaction_a_digest_needs_its_key(tmp_path):
    keyed = Redaction(["meta"], key=bytes(32))
    with Replica(tmp_path, redact=keyed) as replica:
        digest = replica.flow("f").digest(b"482913")
    for policy, answer in (keyed, True), (None, None), (Redaction(key=bytes(16 * [1])), None):
        with Replica(tmp_path, redact=policy) as replica:
            assert replica.flow("f").matches(digest, b"482913") is answer


def hashes(flow):
    nodes = flow.history()
    paths = {path for node in nodes for _, path, _ in node.operations if path[1:2] in (("_calls",), ("_keyed",))}
    return [path for path in paths if len(path) > 2] + [node.meta["once"] for node in nodes if "once" in node.meta]


@pytest.mark.parametrize(
    ("name", "erasure"),
    [
        ("memory", {"text": "visa"}),
        ("memory", {"path": ("memory", "log")}),
        ("langchain", {"text": "Rome"}),
        ("tools", {"text": "spent"}),
    ],
)
def test_an_erasure_takes_the_hashes_that_the_first_release_stored(tmp_path, name, erasure):
    with Replica(shutil.copytree(FROZEN / "plain", tmp_path / "plain")) as replica:
        flow = replica.flow(name, create=False)
        before = hashes(flow)
        flow.erase("nothing that the flow holds")
        assert hashes(flow) == before != []
        flow.erase(**erasure)
        assert hashes(flow) == [] and flow.verify()
