import math
from pathlib import Path

import pytest

from flowstate.simulations import InvalidScenario
from flowstate.simulations.world.traces import Sample, Trace, read_trace

LINKS = Path(__file__).parents[3] / "shared" / "data" / "links"
PLAIN = "duration_ms,bandwidth_kbps\n1500,2000.5\n2000,0\n500,80\n"


def read(tmp_path, data):
    (tmp_path / "link.csv").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_trace(tmp_path / "link.csv")


@pytest.mark.parametrize(
    "data",
    [
        PLAIN,
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace(",", "\t").encode("utf-16"),
        ("Fahrt über Land\n\n" + PLAIN + ",\n\n").encode("cp1252"),
        "sep=;\nDuration (ms);Bandwidth (kbps);\n1.500;2.000,5;\n2.000;0;\n500;80;\n",
        'note,bandwidth_kbps,duration_ms\na,"2,000.5","1,500"\nb,0,"2,000"\nc,80,500',
        "duration_ms,bandwidth_kbps\n(ms),kbit/s\n1500 ms,2000.5kbps\n2000,0\n500,80\n",
        "t_s, bandwidth_mbps\n10, 2.0005\n11.5, 0\n13.5, 0.08\n14, 0.08\n",
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, data):
    samples = read(tmp_path, data).samples[:3]
    assert [number for sample in samples for number in sample[:2]] == pytest.approx([1.5, 2000.5, 2, 0, 0.5, 80])


def test_a_ping_trace_gives_loss_latency_and_outages(tmp_path):
    trace = read(tmp_path, "t_s,state,ping_drop_rate,ping_latency_ms\n0,CONNECTED,25%,30\n1,OBSTRUCTED,0,0\n")
    assert trace.samples == [Sample(1, math.inf, 0.25, 0.03), Sample(1, 0, 0, 0)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (PLAIN.replace("80", "fast"), "line 4, column bandwidth_kbps: 'fast' is not a number"),
        (PLAIN.replace("80", "-80"), "line 4, column bandwidth_kbps: '-80' must be 0 or more"),
        (PLAIN.replace("500,", "500 s,"), "line 2, column duration_ms: '1500 s' is not a number"),
        ("t_s,loss\nms,\n1,0\n", "line 2, column t_s: 'ms' is not a number"),
        (PLAIN.replace("80", "nan"), "line 4.*not a number"),
        (PLAIN.replace("80", ""), "line 4.*is empty"),
        (PLAIN.replace("2000.5", "2000,5"), "line 2: has 3 cells"),
        ("duration_ms;bandwidth_kbps\n1.500;20\n", "line 2.*decimal mark or a thousands separator"),
        ("t_s,loss\n5,0\n4,0\n", "line 3: time runs backwards"),
        ("t_s,loss\n5,30\n", "line 2, column loss.*between 0 and 1"),
        ("duration_ms,bandwidth_kbps\n0,5\n", "less than a millisecond"),
        ("duration_ms,bandwidth_kbps\n", "no rows"),
        ("t_s,loss\n#DIV/0!,0\n1,0\n", "line 2, column t_s"),
        ("t_s,state\n0,conected\n", "line 2, column state.*did you mean 'connected'"),
        ("t_s,loss,bandwith_kbps\n0,0,5\n", "'bandwith_kbps' is not known"),
        (b"duration_ms;loss\n1\xa0500;0\n", "line 2, column duration_ms.*save the file as UTF-8"),
        ("1000,20\n", "found no header"),
        (b"PK\x03\x04\x00", "is a workbook"),
    ],
)
def test_a_mistake_in_a_trace_is_named_with_its_place(tmp_path, data, message):
    with pytest.raises(InvalidScenario, match=message):
        read(tmp_path, data)


def test_a_transfer_waits_out_an_outage_and_the_trace_starts_again():
    trace = Trace([Sample(1, 80, 0, None), Sample(5, 0, 0, None)])
    assert trace.sent(0, 5_000, 60) == pytest.approx(0.5)
    assert trace.sent(0.5, 10_000, 60) == pytest.approx(6.5)
    assert trace.sent(0, 10**6, 60) == math.inf
    assert (trace.change(0.5), trace.change(7.5)) == ((False, 1), (True, 12))


@pytest.mark.skipif(not LINKS.is_dir(), reason="needs the shared data")
def test_real_traces_have_their_known_length():
    assert read_trace(LINKS / "3g_2011-04-21.csv").length_s == pytest.approx(12224, abs=1)
    satellite = read_trace(LINKS / "starlink_vessel.csv").samples
    assert (len(satellite), sum(sample.loss > 0 for sample in satellite)) == (3600, 127)
