"""`flowstate demo`: two agents plan one trip through an outage. All that it shows is read back from the run."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...proto.errors import FlowStateError, NetworkError
from ..arguments import Args, Commands, folder_name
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
from ..display.values import format_path, path_to_json, to_json
from ..mistakes import Mistake
from ..signals import on_stop

if TYPE_CHECKING:
    from .stage import Stage

_DEVICES = _LAPTOP, _PHONE = "laptop", "phone"
_SYNC_S = 20
_OFFLINE_SYNC_S = 0.3
_INDENT = "   "


def register(commands: Commands) -> None:
    parser = commands.add(
        "demo",
        _demo,
        "watch two devices work through an outage and merge",
        details="It starts a broker, an aggregator and two device processes on loopback, and stops them again.",
        example="flowstate demo\nflowstate demo --keep trip-demo",
    )
    parser.add_argument("--keep", metavar="DIR", type=folder_name, help="leave the folders in DIR, to look into them")


def _demo(args: Args) -> None:
    from tempfile import TemporaryDirectory

    from ...cloud.broker.process import find_nats_server
    from .stage import real_stage, simulated_stage

    def interrupt() -> None:
        raise KeyboardInterrupt

    with on_stop(interrupt), ExitStack() as stack:
        root = (
            _make_empty(args.keep) if args.keep else Path(stack.enter_context(TemporaryDirectory(prefix="flowstate-")))
        )
        stage = stack.enter_context((real_stage if find_nats_server() else simulated_stage)(root, _DEVICES))
        _play(stage, (lambda *_, **__: None) if args.json else say)
        if args.json:
            say_json(_outcome_to_json(stage))
            return
        _say_outcome(stage)
    say()
    if args.keep:
        laptop = shlex.quote(str(root / _LAPTOP))
        say("The folders are kept. Try:")
        say(_INDENT, f"flowstate log {laptop} trip --graph")
        say(_INDENT, f"flowstate resolve {laptop} trip hotel.name --take {_PHONE}")
    else:
        say("To look around afterwards: flowstate demo --keep DIR")


def _make_empty(folder: str) -> Path:
    root = Path(folder)
    if root.exists() and (not root.is_dir() or any(root.iterdir())):
        raise Mistake(f"{folder} is in use", "give --keep a new or empty folder")
    root.mkdir(parents=True, exist_ok=True)
    return root


def _play(stage: Stage, tell: Callable[..., None]) -> None:
    def scene(title: str) -> None:
        tell()
        tell(Styled(title, "bold"), flush=True)

    def act(device: str, story: str, *request: Any) -> Any:
        result = stage.ask(device, *request)
        tell(_INDENT, Styled(f"{device:<8}", "cyan"), story.format(result), flush=True)
        return result

    tell("Two agents plan one trip, on a laptop and a phone.")
    if stage.broker:
        tell("Each is a process with its own folder. They sync with an aggregator")
        tell(f"through a real nats-server at {stage.broker}.")
    else:
        tell("There is no nats-server on PATH, so this runs on the in-process network,")
        tell("with the same storage and sync code.")

    scene("1. Online")
    act(_LAPTOP, "books the flight for 420", "book", "flight", 420)
    stage.ask(_LAPTOP, "sync", _SYNC_S)
    act(_PHONE, "syncs, and sees it", "sync", _SYNC_S)
    stage.ask(_PHONE, "read")

    stage.cut()
    scene("2. The link is cut. Both go on working")
    act(_LAPTOP, "books the train for 60", "book", "train", 60)
    before_the_car = act(_LAPTOP, "picks the hotel Miramar", "choose", "name", "Miramar")
    act(_LAPTOP, "books a car for 150", "book", "car", 150)
    act(_LAPTOP, "thinks again, and rewinds to before the car", "rewind", before_the_car)
    act(_PHONE, "books the museum for 40", "book", "museum", 40)
    act(_PHONE, "asks for 3 nights", "choose", "nights", 3)
    act(_PHONE, "picks the hotel Casa Azul", "choose", "name", "Casa Azul")
    try:
        stage.ask(_PHONE, "sync", _OFFLINE_SYNC_S)
    except NetworkError:
        act(_PHONE, "tries to sync and cannot; its {} steps are safe on its disk", "backlog")
    else:
        raise FlowStateError("the demo failed to cut the link")

    stage.heal()
    scene("3. The link heals")
    stage.ask(_LAPTOP, "sync", _SYNC_S)
    act(_PHONE, "receives the laptop's {} steps", "sync", _SYNC_S)
    act(_LAPTOP, "receives the phone's {} steps", "sync", _SYNC_S)
    states = {stage.ask(device, "read") for device in _DEVICES} | {stage.aggregator.flow("trip").get().id}
    verified = {stage.ask(device, "verify") for device in _DEVICES} | {stage.aggregator.verify()}
    if len(states) != 1 or len(verified) != 1:
        raise FlowStateError(f"the demo's replicas disagree: they hold {', '.join(map(short, sorted(states)))}")
    tell(_INDENT, f"Devices and aggregator now agree, and each verifies all {verified.pop()} signed steps.")


def _say_outcome(stage: Stage) -> None:
    from ...simulations import lost_to_last_write_wins

    def heading(title: str) -> None:
        say()
        say(Styled(title, "bold"))

    flow = stage.aggregator.flow("trip")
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


def _outcome_to_json(stage: Stage) -> dict[str, Any]:
    from ...simulations import lost_to_last_write_wins

    flow = stage.aggregator.flow("trip")
    state = flow.get()
    return {
        "network": "nats" if stage.broker else "in-process",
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
