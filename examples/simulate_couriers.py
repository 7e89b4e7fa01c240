"""Couriers claim parcels from one list. How often do two of them claim the same parcel on a patchy network?

python examples/simulate_couriers.py                   with faults scheduled in Python
flowstate simulate examples/simulate_couriers.toml     the same agent, with faults from a file
"""

from collections.abc import Iterator

from flowstate.edge import Increment, Replica
from flowstate.simulations import Simulation

PARCELS = [f"P{number:02}" for number in range(24)]


def courier(replica: Replica) -> Iterator[float]:
    """Claim the first parcel that looks free, deliver it, and look again. Each `yield` sleeps that many seconds."""
    flow = replica.flow("depot")
    yield 5 * int(replica.name[-1])
    while free := [parcel for parcel in PARCELS if parcel not in flow.get().get("parcels", {})]:
        flow.update({("parcels", free[0]): replica.name, "trips": Increment(1)})
        yield 60


def main() -> None:
    for minutes_offline in (0, 2, 5):
        with Simulation(["van-1", "van-2", "van-3"], seed=1) as sim:
            for name in sim.devices:
                sim.spawn(name, courier)
            sim.run(100)
            sim.cut("van-1")
            sim.run(60 * minutes_offline)
            sim.heal()
            sim.run(900)
            sim.check()
            state = sim.cloud.flow("depot").get()
            print(
                f"{minutes_offline} min offline: {state['trips']} trips, {len(state.conflicts)} parcels claimed twice"
            )


if __name__ == "__main__":
    main()
