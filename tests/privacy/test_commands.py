"""`flowstate scan` and `flowstate erase`."""

import io
import json
import re

import msgpack
import pytest
from commands import attempt, refused, run, run_json

from flowstate.edge import DELETE, Append, Text

MAIL, CARD = "ada.lovelace@example.org", "4111 1111 1111 1111"


@pytest.fixture
def folder(fleet):
    device = fleet.device("one")
    flow = device.flow("trip")
    flow.update({"users": {MAIL: 1}, "card": CARD, "booking": "ZFA04Y"}, meta={"by": MAIL})
    flow.update(
        {
            "card": DELETE,
            "log": Append(json.dumps({"phone": "4155550123"}), msgpack.packb([msgpack.packb([MAIL.ljust(65)])])),
        }
    )
    for text in ("To ada.love", f"To {MAIL}", f"To {MAIL}!"):
        flow.branch("side").update({"note": Text(text)})
    device.flow("clean").update({"booking": "ZFA04Y"})
    device.sync()
    return fleet.folder / "one"


def scan(*arguments):
    result = attempt("scan", *arguments, "--json")
    assert result.status == 1, result
    findings = json.loads(result.out)["findings"]
    return [(one["path"], one["detector"], one["found"], len(one["nodes"])) for one in findings]


@pytest.mark.parametrize("holder", ["one", "cloud"])
def test_scan_finds_it_in_keys_history_metadata_binary_data_and_edits(folder, holder):
    assert scan(folder.parent / holder, "--reveal") == [
        (["users", MAIL], "email", [MAIL], 1),
        (["card"], "card", [CARD], 1),
        ([], "email", [MAIL], 1),
        (["log"], "phone", ["4155550123"], 1),
        (["log"], "email", [MAIL], 1),
        (["note"], "email", [MAIL], 1),
    ]


def test_scan_shows_only_the_ends_unless_asked(fleet, folder):
    fleet.device("one", join=False).flow(f"chat/{MAIL}").update({"\x1b[2J": CARD})
    for form in ([], ["--json"]):
        out = re.sub("[0-9a-f]{64}", "", attempt("scan", folder, *form).out)  # an id may hold those digits
        assert not any(part in out for part in ("lovelace", "example", "1111", "5550", "\x1b"))
    out = attempt("scan", folder).out
    assert "41…11" in out and "chat/ad…rg  (its name)" in out
    assert out.endswith("Found 3 items in 2 of 3 flows; see `flowstate erase`.\n")


def test_scan_takes_a_flow_detectors_and_patterns(folder):
    assert run("scan", folder, "clean") == "Found nothing in 1 flow.\n"
    assert scan(folder, "trip", "--detector", "card", "--pattern", "booking=Z[A-Z0-9]{5}") == [
        (["card"], "card", ["41…11"], 1),
        (["booking"], "booking", ["…"], 1),
    ]
    assert "regular expression" in refused("scan", folder, "--pattern", "id=(")
    assert "no flow" in refused("scan", folder, "other")


@pytest.mark.parametrize("holder", ["one", "cloud"])
def test_erase_removes_what_scan_found_and_does_not_print_it(folder, holder):
    folder = folder.parent / holder
    planned = run("erase", folder, "trip", "--text", MAIL, "--dry-run")
    assert planned.endswith("Would erase 6 records in 5 nodes. Nothing was changed.\n")
    assert attempt("scan", folder, "--detector", "email").status == 1
    done = run_json("erase", folder, "trip", "--text", MAIL)
    assert (len(done["records"]), done["refused"]) == (6, [])
    assert "lovelace" not in planned + json.dumps(done)
    assert run("erase", folder, "trip", "--text", MAIL) == "Found nothing to erase.\n"
    assert run("erase", folder, "trip", "--path", "card").startswith("Erased 1 record in 1 node.")
    assert [detector for _, detector, _, _ in scan(folder)] == ["phone"]
    run("erase", folder, "trip", "--everything")
    run("scan", folder)
    run("verify", folder)
    assert "ZFA04Y" in run("show", folder, "clean")


def pipe(monkeypatch, data):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_text_can_come_from_standard_input(folder, monkeypatch, encoding):
    pipe(monkeypatch, f"{CARD}\r\n".encode(encoding))
    assert [one["path"] for one in run_json("erase", folder, "trip", "--text", "-")["records"]] == [["card"]]


@pytest.mark.parametrize("data", [b"", b"a\n", b"one\ntwo\n", b"Zo\xeb", b"a" * 70_000], ids=lambda data: data[:8])
def test_unclear_input_erases_nothing(folder, monkeypatch, data):
    before = scan(folder)
    pipe(monkeypatch, data)
    refused("erase", folder, "trip", "--text", "-")
    assert scan(folder) == before


def test_erase_needs_exactly_one_choice(folder):
    for flags in ([], ["--text", ""], ["--path", ""], ["--everything", "--path", "card"]):
        refused("erase", folder, "trip", *flags)


def test_erase_fails_and_says_why_where_the_device_may_not(fleet, folder):
    other = fleet.device("two")
    other.follow("*")
    other.sync()
    result = attempt("erase", fleet.folder / "two", "trip", "--path", "card")
    assert result.status == 1
    assert result.out.startswith("This device may not erase 1 record by one;")


def test_scan_finds_pieces(fleet):
    with fleet.device("one") as device:
        flow = device.flow("chat")
        for text in "Card 4111 1111", f"Card {CARD[:-1]}", "Card [card].":  # as a policy used to store a stream
            flow.update({"reply": Text(text)})
        for piece in "Mail ada.love", "lace@exam", "ple.org today":
            flow.update({"tokens": Append(piece)})
        flow.update({"state": "pending"})
        flow.update({"state": "[email]"})
    found = json.loads(attempt("scan", fleet.folder / "one", "--reveal", "--json").out)["findings"]
    assert [(one["path"], one["found"]) for one in found] == [(["reply"], [CARD[:-1]]), (["tokens"], [MAIL])]
