import logging

from flowstate.cloud.serving import log_limit


def test_a_flood_of_one_warning_is_cut_short_and_counted_and_hides_no_other(caplog, monkeypatch):
    log, clock = logging.getLogger("flooded"), [0]
    log.addFilter(log_limit.LogLimit())
    with monkeypatch.context() as patch:
        patch.setattr(log_limit.time, "monotonic", lambda: clock[0])
        for number in range(101):
            if number == 100:
                log.warning("another")
                clock[0] += log_limit.WINDOW_S
            log.warning("bad %d", number)
    last = "bad 100 (95 such lines were left out before this one)"
    assert caplog.messages == ["bad 0", "bad 1", "bad 2", "bad 3", "bad 4", "another", last]
