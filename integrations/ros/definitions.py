"""A recorded message's bytes as a value, by the definition in the bag, the user's own, or the standard one."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, TypesysError, get_types_from_idl, get_types_from_msg, get_typestore

from ...edge import InvalidValue
from .bags import Channel
from .messages import to_value

DISTROS = [store.value.removeprefix("ros2_") for store in Stores if store.value.startswith("ros2_")]
_LAST_WITHOUT_DEFINITIONS = "humble"
_MAX_DEPTH = 64  # that of any value, which `check_size` leaves to the write


def _from_json(data: bytes) -> Any:
    value = json.loads(data)
    level = [value]
    for _ in range(_MAX_DEPTH):
        nested = (one.values() if type(one) is dict else one for one in level if type(one) in (dict, list))
        if not (level := [item for items in nested for item in items]):
            return value
    raise InvalidValue(f"it is nested more than {_MAX_DEPTH} levels deep")


class Definitions:
    def __init__(self, folders: Iterable[Path], distro: str | None) -> None:
        if distro is not None and distro not in DISTROS:
            raise InvalidValue(f"the distro must be one of {', '.join(DISTROS)}, not {distro!r:.80}")
        self._standard = get_typestore(Stores(f"ros2_{distro or _LAST_WITHOUT_DEFINITIONS}")).fielddefs
        self._files: dict[str, Path] = {}
        for folder in folders:
            if not (files := sorted(one for one in folder.resolve().rglob("*.msg") if one.parent.name == "msg")):
                raise InvalidValue(f"{folder} holds no definitions: they are found as PACKAGE/msg/NAME.msg")
            self._files |= {f"{file.parents[1].name}/msg/{file.stem}": file for file in files}
        self._decoders: dict[Channel, Callable[[bytes], Any]] = {}

    def decode(self, channel: Channel, data: bytes) -> Any:
        if channel not in self._decoders:
            self._decoders[channel] = self._decoder(channel)
        return self._decoders[channel](data)

    def _decoder(self, channel: Channel) -> Callable[[bytes], Any]:
        if channel.encoding == "json":
            return _from_json
        if channel.encoding != "cdr":
            raise InvalidValue(f"it is encoded as {channel.encoding!r:.40}, and only cdr and json are read")
        recorded: dict[str, Any] = {}
        name = channel.type
        if channel.definition_format == "ros2idl":
            for text in re.split(r"(?m)^={80}\r?\nIDL: .*\n", channel.definition):
                recorded |= get_types_from_idl(text) if text.strip() else {}
        elif channel.definition_format == "ros2msg" and channel.definition.strip():
            recorded = get_types_from_msg(channel.definition, name)
            name = name if name in recorded else next(iter(recorded))  # `pkg/Name` is `pkg/msg/Name`
        needed: dict[str, Any] = {}
        self._collect(name, recorded, needed)
        # A store for each channel, since two publishers may have different versions of one type.
        store = get_typestore(Stores.EMPTY)
        store.register(needed)
        return lambda data: to_value(store.deserialize_cdr(data, name), store)

    def _collect(self, name: str, recorded: dict[str, Any], needed: dict[str, Any]) -> None:
        if name in needed:
            return
        needed[name] = recorded.get(name) or self._read(name) or self._standard.get(name)
        if needed[name] is None:
            raise InvalidValue(f"the bag does not define {name!r:.200}: give its package's folder as definitions")
        for _, (form, detail) in needed[name][1]:
            if form in (Nodetype.ARRAY, Nodetype.SEQUENCE):
                form, detail = detail[0]
            if form == Nodetype.NAME:
                self._collect(detail, recorded, needed)
            elif detail[0] in ("wstring", "wchar"):
                raise InvalidValue(f"{name} has a {detail[0]}, whose bytes depend on the middleware")

    def _read(self, name: str) -> Any:
        if not (file := self._files.get(name)):
            return None
        try:
            return get_types_from_msg(file.read_text("utf-8-sig", "replace"), name)[name]
        except TypesysError as error:
            raise InvalidValue(f"{file} is no message definition in UTF-8: {error}") from None
