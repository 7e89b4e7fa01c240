"""What one more device costs a broker that lists many: processor time to write and reload its logins. Linux only."""

import os
import signal
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from flowstate.cloud import Aggregator
from flowstate.cloud.broker.folder import BrokerFolder
from flowstate.cloud.broker.process import free_port
from flowstate.cloud.broker.roster import update_roster


def add_devices(aggregator, count):
    keys = {os.urandom(32) for _ in range(count)}
    update_roster(
        aggregator.folder,
        aggregator.internal.logins(),
        time.time(),
        lambda old: replace(old, devices=old.devices | keys),
    )


def read_until(server, words):
    if not any(words in line for line in server.stderr):
        raise SystemExit(f"nats-server ended without saying {words!r}")


def processor_s(pid):
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15])) / os.sysconf("SC_CLK_TCK")


def measure(root, devices):
    with Aggregator.create(root / "fleet", nats=f"tls://127.0.0.1:{free_port()}") as aggregator:
        add_devices(aggregator, devices)
        folder = BrokerFolder(aggregator, root / "nats", aggregator.nats)
        folder.refresh()
        command = ["nats-server", "-c", "nats.conf"]
        with subprocess.Popen(command, cwd=folder.path, stderr=subprocess.PIPE, text=True) as server:
            try:
                read_until(server, "Server is ready")
                started_s = time.process_time()
                add_devices(aggregator, 1)
                folder.refresh()
                write_s, before_s = time.process_time() - started_s, processor_s(server.pid)
                server.send_signal(signal.SIGHUP)
                read_until(server, "Reloaded server configuration")
                peak_kb = int(Path(f"/proc/{server.pid}/status").read_text().split("VmHWM:")[1].split()[0])
                reload_s = processor_s(server.pid) - before_s
            finally:
                server.kill()
    print(f"| {devices:,} | {write_s:.2f} s | {reload_s:.2f} s | {peak_kb / 1000:.0f} MB |", flush=True)


if __name__ == "__main__":
    print("| Devices | Writing | Reloading | The server's peak memory |")
    for devices in (1000, 10_000, 100_000):
        with tempfile.TemporaryDirectory() as root:
            measure(Path(root), devices)
