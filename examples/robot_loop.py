"""A robot records poses at 100 Hz and scans at 2 Hz, loses its link, and later recalls the exact pose of a grasp.

    python examples/robot_loop.py

It starts an aggregator and a broker of its own, so it needs nats-server on PATH. The motion and scans are generated.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from flowstate.edge import Append, Replica, WriteQueue

RATE_HZ = 100
TICKS = 400
GRASP_TICK = 250
COMMAND = [sys.executable, "-m", "flowstate.cli"]


def pose_at(tick: int) -> np.ndarray:
    angle = tick / RATE_HZ
    return np.array([np.cos(angle), np.sin(angle), 0.3, 0, 0, np.sin(angle / 2), np.cos(angle / 2)])


def scan_at(tick: int) -> np.ndarray:
    return np.random.default_rng(tick).normal(size=(20_000, 4)).astype("f4")


def drive(readings: WriteQueue, ticks: range) -> None:
    start = time.monotonic()
    for count, tick in enumerate(ticks):
        reading = {"tick": tick, "pose": pose_at(tick)}
        if tick % 50 == 0:
            reading["scan"] = scan_at(tick)
        if tick == GRASP_TICK:
            reading["events"] = Append("grasped the blue tote")
        readings.put(reading, checkpoint=tick == GRASP_TICK)  # it never waits for the disk
        time.sleep(max(start + (count + 1) / RATE_HZ - time.monotonic(), 0))


@contextmanager
def link_up(fleet: Path) -> Iterator[None]:
    service = subprocess.Popen([*COMMAND, "cloud", "serve", fleet], stderr=subprocess.DEVNULL)
    try:
        yield
    finally:
        service.terminate()
        service.wait()


def main(folder: Path) -> None:
    fleet = folder / "fleet"
    subprocess.run([*COMMAND, "cloud", "init", fleet], check=True, stdout=subprocess.DEVNULL)
    token = subprocess.check_output([*COMMAND, "cloud", "invite", fleet, "--uses", "2"], text=True)
    with Replica(folder / "robot", quota_bytes=500_000_000) as robot, Replica(folder / "desk") as desk:
        readings = robot.flow("arm/pick-1").queue(max_writes=10 * RATE_HZ)
        with link_up(fleet):
            robot.join(token, name="arm")
            robot.start_sync()
            drive(readings, range(TICKS // 2))
        print("The link is down.")
        drive(readings, range(TICKS // 2, TICKS))
        readings.flush()
        print(f"{robot.status().unacknowledged['arm/pick-1']} steps exist on the robot alone.")

        with link_up(fleet):
            robot.sync()
            desk.join(token, name="desk")
            flow = desk.flow("arm/pick-1", tensors="on-demand")
            received = desk.sync().bytes_received
            print(f"The link is back. The desk has all {len(flow.history())} steps, in {received // 1000} kB.")
            grasp = flow.get(flow.checkpoints()[-1].id)
            exact = np.array_equal(grasp["pose"], pose_at(GRASP_TICK)) and np.array_equal(
                grasp["scan"], scan_at(GRASP_TICK)
            )
        print(f"At tick {grasp['tick']} it {grasp['events'][-1]}, at {grasp['pose'][:3]}.")
        print(f"Pose and scan are exact: {exact}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
