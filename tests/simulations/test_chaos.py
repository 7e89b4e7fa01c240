import os
import subprocess
import sys

from flowstate.simulations import simulate
from flowstate.simulations.runner import run_seeds
from flowstate.sync.storage import nodes as node_table

OF_MACHINES = [
    "clock upset",
    "crash after a commit",
    "crash before a commit",
    "crash between commits",
    "encrypted folder",
    "restored from a backup",
    "write refused by a full disk",
]
FAULTS = {
    *(f"{fault}, {role}" for fault in OF_MACHINES for role in ("device", "aggregator")),
    *(f"link {fault}" for fault in ("cut", "cut one way", "flapped")),
    *(f"message {fault}" for fault in ("lost", "duplicated", "held back", "corrupted", "slowed by bandwidth")),
    "message cut off",
    "message cut off one way",
    "broker stopped",
    "site cut off",
    "cascade of cuts",
    "cloned, device",
    "database emptied, aggregator",
    "outage in a trace",
    "erasure, device",
    "revoked, device",
    "node passed between peers",
    "compaction: node packed",
    "crash during compaction",
    "crash while trimming",
    "history replaced by a base",
    "history trimmed by retention",
    "late node kept",
    "pattern unfollowed",
    "rogue: lied to a peer",
    "rogue: ordered others' records erased",
    "rogue: forged another's node",
    "rogue: signed a garbled message",
    "rogue: signed a node of nonsense",
    "rogue: signed an impossible node",
    "rogue: told two different stories",
}


def test_three_dozen_seeds_pass_and_really_cause_each_kind_of_fault():
    """Any change to a run moves the rarest faults to other seeds, so it goes on until it has seen them all."""
    unseen = set(FAULTS)
    for seed in range(1, 150):
        [outcome] = run_seeds("chaos", range(seed, seed + 1), jobs=1)
        assert not outcome.violations, seed
        unseen -= set(outcome.faults)
        if seed >= 36 and not unseen:
            break
    assert not unseen


def test_a_seed_gives_the_same_bytes_in_any_process(tmp_path):
    program = (
        "import sys; from flowstate.simulations import simulate\n"
        "for report in (simulate('chaos', seed) for seed in (5, 6)):\n"
        "    sys.stdout.buffer.write((report.to_json() + report.to_html()).encode())"
    )
    hash_seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    environment = {**os.environ, "PYTHONHASHSEED": hash_seed, "TZ": f"UTC+{hash_seed}", "TMPDIR": str(tmp_path)}
    there = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, check=True).stdout
    one, other = (simulate("chaos", seed) for seed in (5, 6))
    assert one.faults != other.faults
    assert there.decode() == one.to_json() + one.to_html() + other.to_json() + other.to_html()


def test_seeds_pass_when_all_that_arrives_goes_into_packs(monkeypatch):
    monkeypatch.setattr(node_table, "_BULK_NODES", 2)
    assert [seed for seed in range(100, 104) if simulate("chaos", seed=seed).violations] == []
