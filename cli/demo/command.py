"""`flowstate demo`: two agents plan one trip through an outage. All that it shows is read back from the run."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from ...cloud.broker.process import find_nats_server
from ...proto.errors import FlowStateError, NetworkError
from ...sync.document.json_form import format_path
from ..arguments import (
    FOLDER,
)
from ..command import command
from ..display.output import Styled, plural, say, say_json, say_table
from ..display.states import (
    conflicts_to_json,
    format_operation,
    node_to_json,
    say_conflict,
    say_history,
    say_values,
    short,
)
from ..display.values import path_to_json, to_json
from ..errors import CommandError
from ..signals import on_stop
from .fleet import DemoFleet, real_fleet, simulated_fleet

_DEVICES = _LAPTOP, _PHONE = "laptop", "phone"
_SYNC_S = 20
_OFFLINE_SYNC_S = 0.3
_INDENT = "   "


@command("flowstate demo", "flowstate demo --keep trip-demo")
@click.option("--keep", metavar="DIR", type=FOLDER, help="leave laptop, phone and cloud in this new or empty folder")
def demo(keep: str | None, as_json: bool) -> None:
    """It starts a broker, an aggregator and two device processes on loopback, and stops them again. With no nats-server
    on PATH it runs on the in-process network, and says so. Otherwise `cloud serve DIR/cloud` can start it again."""

    def interrupt() -> None:
        raise KeyboardInterrupt

    with on_stop(interrupt), ExitStack() as stack:
        root = _make_empty(keep) if keep else Path(stack.enter_context(TemporaryDirectory(prefix="flowstate-")))
        fleet = stack.enter_context((real_fleet if find_nats_server() else simulated_fleet)(root, _DEVICES))
        _run_story(fleet, (lambda *_, **__: None) if as_json else say)
        if as_json:
            say_json(_outcome_to_json(fleet))
            return
        _say_outcome(fleet)
    say()
    if keep:
        laptop = shlex.quote(str(root / _LAPTOP))
        say("The folders are kept. Try:")
        say(_INDENT, f"flowstate log {laptop} trip --graph")
        say(_INDENT, f"flowstate resolve {laptop} trip hotel.name --take {_PHONE}")
    else:
        say("To look around afterwards: flowstate demo --keep DIR")


def _make_empty(folder: str) -> Path:
    root = Path(folder)
    if root.exists() and (not root.is_dir() or any(root.iterdir())):
        raise CommandError(f"{folder} is in use", "give --keep a new or empty folder")
    root.mkdir(parents=True, exist_ok=True)
    return root


def _run_story(fleet: DemoFleet, tell: Callable[..., None]) -> None:
    def heading(title: str) -> None:
        tell()
        tell(Styled(title, "bold"), flush=True)

    def step(device: str, story: str, *request: Any) -> Any:
        result = fleet.ask(device, *request)
        tell(_INDENT, Styled(f"{device:<8}", "cyan"), story.format(result), flush=True)
        return result

    tell("Two agents plan one trip, on a laptop and a phone.")
    if fleet.broker:
        tell("Each is a process with its own folder. They sync with an aggregator")
        tell(f"through a real nats-server at {fleet.broker}.")
    else:
        tell("There is no nats-server on PATH, so this runs on the in-process network,")
        tell("with the same storage and sync code.")

    heading("1. Online")
    step(_LAPTOP, "books the flight for 420", "book", "flight", 420)
    fleet.ask(_LAPTOP, "sync", _SYNC_S)
    step(_PHONE, "syncs, and sees it", "sync", _SYNC_S)
    fleet.ask(_PHONE, "read")

    fleet.cut()
    heading("2. The link is cut. Both go on working")
    step(_LAPTOP, "books the train for 60", "book", "train", 60)
    before_the_car = step(_LAPTOP, "picks the hotel Miramar", "choose", "name", "Miramar")
    step(_LAPTOP, "books a car for 150", "book", "car", 150)
    step(_LAPTOP, "thinks again, and rewinds to before the car", "rewind", before_the_car)
    step(_PHONE, "books the museum for 40", "book", "museum", 40)
    step(_PHONE, "asks for 3 nights", "choose", "nights", 3)
    step(_PHONE, "picks the hotel Casa Azul", "choose", "name", "Casa Azul")
    try:
        fleet.ask(_PHONE, "sync", _OFFLINE_SYNC_S)
    except NetworkError:
        step(_PHONE, "tries to sync and cannot; its {} steps are safe on its disk", "backlog")
    else:
        raise FlowStateError("the demo failed to cut the link")

    fleet.heal()
    heading("3. The link heals")
    fleet.ask(_LAPTOP, "sync", _SYNC_S)
    step(_PHONE, "receives the laptop's {} steps", "sync", _SYNC_S)
    step(_LAPTOP, "receives the phone's {} steps", "sync", _SYNC_S)
    states = {fleet.ask(device, "read") for device in _DEVICES} | {fleet.aggregator.flow("trip").get().id}
    verified = {fleet.ask(device, "verify") for device in _DEVICES} | {fleet.aggregator.verify()}
    if len(states) != 1 or len(verified) != 1:
        raise FlowStateError(f"the demo's replicas disagree: they hold {', '.join(map(short, sorted(states)))}")
    tell(_INDENT, f"Devices and aggregator now agree, and each verifies all {verified.pop()} signed steps.")


def _say_outcome(fleet: DemoFleet) -> None:
    from ...simulations import lost_to_last_write_wins

    def heading(title: str) -> None:
        say()
        say(Styled(title, "bold"))

    flow = fleet.aggregator.flow("trip")
    state, lost = flow.get(), lost_to_last_write_wins(flow)
    heading("The graph, newest first")
    say_history(flow.history(), lanes=True, brief=True, indent=_INDENT)
    heading("The merged state")
    say_values(state.to_dict(), state.conflicts, indent=_INDENT)
    heading(f"{plural(len(state.conflicts), 'true conflict')}, with both sides kept until someone decides")
    for path, candidates in state.conflicts.items():
        say_conflict(format_path(path), candidates, _INDENT)
    heading(f"In this same run, last-write-wins would have silently lost {plural(len(lost), 'write')}")
    say_table(
        (
            [Styled(w.author, "cyan"), format_operation(w.kind, w.path, w.value), f"overwritten by the {w.winner}"]
            for w in lost
        ),
        indent=_INDENT,
    )


def _outcome_to_json(fleet: DemoFleet) -> dict[str, Any]:
    from ...simulations import lost_to_last_write_wins

    flow = fleet.aggregator.flow("trip")
    state = flow.get()
    return {
        "network": "nats" if fleet.broker else "in-process",
        "state": state.id,
        "values": to_json(state.to_dict()),
        "conflicts": conflicts_to_json(state),
        "nodes": [node_to_json(node) for node in reversed(flow.history())],
        "lost_to_last_write_wins": [
            {
                "kind": w.kind,
                "path": path_to_json(w.path),
                "value": to_json(w.value),
                "author": w.author,
                "node": w.node,
            }
            for w in lost_to_last_write_wins(flow)
        ],
    }
