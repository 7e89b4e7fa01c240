"""numpy is imported on first need, by whichever thread needs it. The other threads go on writing meanwhile."""

import pytest
from programs import run_program

WRITES_DURING_THE_IMPORT = """
    import threading
    from datetime import date
    begun, written = threading.Event(), threading.Event()

    def pause(event, arguments):
        if event == "import" and arguments[0].startswith("numpy.") and not begun.is_set():
            begun.set()
            written.wait(30)

    with Replica(":memory:", redact=Redaction(paths=["secret"]) if sys.argv[1] == "True" else None) as replica:
        flow = replica.flow("f")
        sys.addaudithook(pause)
        threading.Thread(target=lambda: __import__("numpy"), daemon=True).start()
        assert begun.wait(30)
        flow.update({"log": Append((1, 2)), "day": date(2026, 1, 2), "flag": True})
        try:
            flow.update({"x": object()})
        except InvalidValue as error:
            print(error)
        assert not hasattr(sys.modules["numpy"], "ndarray")
        written.set()
        import numpy
        print(sorted(flow.get().to_dict().items()))
"""


@pytest.mark.parametrize("redacted", [False, True])
def test_a_write_neither_fails_nor_waits_while_another_thread_imports_numpy(redacted):
    refusal, state = run_program(WRITES_DURING_THE_IMPORT, redacted)
    assert "object is not a supported type" in refusal
    assert state == "[('day', datetime.date(2026, 1, 2)), ('flag', True), ('log', [(1, 2)])]"
