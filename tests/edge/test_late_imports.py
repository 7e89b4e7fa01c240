"""Heavy packages are imported on first need, in the middle of a user's call. Threads and signals must not spoil it."""

import subprocess
import sys

import numpy as np
import pytest
from programs import run_program

from flowstate.cloud import Aggregator, Service
from flowstate.edge import Replica
from flowstate.memory import Memory
from flowstate.proto import values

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


CTRL_C_DURING_THE_IMPORT = """
import signal, sys, threading, time
import flowstate.cloud, flowstate.edge

folder, module, call = sys.argv[1:]
handled = threading.Event()

def interrupt(*_):
    if not handled.is_set():
        handled.set()
        raise KeyboardInterrupt

def press(event, arguments):
    while event == "import" and arguments[0] == module and not handled.is_set():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        if handled.wait(1):
            time.sleep(0.1)

signal.signal(signal.SIGINT, interrupt)
sys.addaudithook(press)
with flowstate.edge.Replica(folder) as replica:
    flow = replica.flow("f")
    for _ in range(2):
        try:
            print(eval(call))
        except KeyboardInterrupt:
            print("interrupted" if module in sys.modules else "interrupted, and the import is still going on")
"""
# An import that is cut off at one of these fails when it is tried again.
IN_NUMPY, IN_ASYNCIO = "numpy.exceptions", "asyncio.runners"


def interrupted_and_repeated(folder, module, call):
    command = [sys.executable, "-Pc", CTRL_C_DURING_THE_IMPORT, folder, module, call]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=60).stdout.splitlines()


@pytest.mark.parametrize(
    ("stored", "module", "call", "result"),
    [
        ("go to the dock", IN_NUMPY, "flow.get(flow.update({'x': 'wait for the lift'}))['x']", "wait for the lift"),
        (np.arange(5), IN_NUMPY, "flow.get()['x'].sum()", "10"),
        (np.ones(1 << 18), IN_NUMPY, "flow.get()['x'].sum()", "262144.0"),
        (1, IN_ASYNCIO, "flowstate.edge.AsyncReplica.__name__", "AsyncReplica"),
        (1, IN_ASYNCIO, "flowstate.cloud.Service.__name__", "Service"),
    ],
    ids=["checkpoint test", "array", "large array", "AsyncReplica", "Service"],
)
def test_a_call_works_again_after_ctrl_c_during_its_import(tmp_path, stored, module, call, result):
    with Replica(tmp_path) as replica:
        replica.flow("f").update({"x": stored}, checkpoint=True)
    assert interrupted_and_repeated(tmp_path, module, call) == ["interrupted", result]


def test_recall_works_again_after_ctrl_c_during_the_import_of_numpy(tmp_path):
    with Replica(tmp_path) as replica:
        Memory(replica.flow("f")).add({"role": "user", "content": "go to the dock"})
    memory = "__import__('flowstate.memory').memory.Memory(flow, embedder=lambda texts: [[1.0] for _ in texts])"
    assert interrupted_and_repeated(tmp_path, IN_NUMPY, f"len({memory}.recall('dock'))") == ["interrupted", "1"]


def test_a_device_joins_after_ctrl_c_during_the_import_of_the_transport(tmp_path, nats_server):
    with Aggregator.create(tmp_path / "fleet", nats=nats_server.url) as aggregator, Service(aggregator) as service:
        assert service.wait_connected(20)
        call = f"replica.join({aggregator.invite()!r}, 'a') or replica.name"
        assert interrupted_and_repeated(tmp_path / "a", IN_ASYNCIO, call) == ["interrupted", "a"]


READS_WHILE_NUMPY_FAILS = """
    import builtins
    failures = [getattr(builtins, sys.argv[2])("not now")] * 100

    def fail(event, arguments):
        if event == "import" and arguments[0] == "numpy.version" and failures:
            raise failures.pop()

    sys.addaudithook(fail)
    with Replica(sys.argv[1]) as replica:
        for _ in range(2):
            try:
                print(replica.flow("f").get()["x"].sum())
            except Exception as error:
                print(repr(error))
                failures.clear()
"""


@pytest.mark.parametrize("size", [5, 1 << 18])
@pytest.mark.parametrize("error", ["ImportError", "OSError", "RuntimeError"])
def test_a_fault_of_this_process_is_raised_and_not_taken_for_a_bad_value(tmp_path, size, error):
    with Replica(tmp_path) as replica:
        replica.flow("f").update({"x": np.ones(size, int)})
    failure, total = run_program(READS_WHILE_NUMPY_FAILS, tmp_path, error)
    assert error in failure
    assert "not now" in failure
    assert total == str(size)


def test_what_a_signal_handler_raises_while_a_value_is_decoded_is_not_taken_for_a_bad_value():
    def raise_once(frame, event, _):
        if event == "call" and frame.f_code is values.decode.__code__:
            raise LookupError("time is up")  # which also ends the profiling

    data = values.encode((1, 2))
    sys.setprofile(raise_once)
    with pytest.raises(LookupError, match="time is up"):
        values.decode_checked(data)


WRITES_WHERE_NO_OTHER_THREAD_CAN_IMPORT = """
    import faulthandler
    faulthandler.dump_traceback_later(30, exit=True)
    flow = Replica(":memory:").flow("f")
    flow.update({"x": "go to the dock"}, checkpoint=True)

    def write():  # as a signal handler may, at any point
        try:
            print(flow.get(flow.update({"x": "wait for the lift"}))["x"])
        except AttributeError:
            print("numpy is half made")

    class Finder:
        def find_spec(self, name, *_):
            if name == sys.argv[1] == "colorsys":
                write()

    def hook(event, arguments):
        if event == "import" and arguments[0] == "numpy.version" and sys.argv[1] == "numpy":
            write()

    sys.meta_path.insert(0, Finder())
    sys.addaudithook(hook)
    __import__(sys.argv[1])
"""


@pytest.mark.parametrize(("module", "said"), [("colorsys", "wait for the lift"), ("numpy", "numpy is half made")])
def test_a_write_inside_one_of_the_programs_own_imports_does_not_hang(module, said):
    assert run_program(WRITES_WHERE_NO_OTHER_THREAD_CAN_IMPORT, module) == [said]
