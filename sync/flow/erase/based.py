"""Whether a base holds what is to be erased. Its nodes are gone, so no warrant could name them."""

from __future__ import annotations

from ....proto.records import Form, read_reference
from ....proto.values import Path
from ...document.base import decode_state, references_of
from ...history.values import Values
from .strings import Sought


def is_in_base(source: Values, positions: list[int], text: str | None, paths: set[Path] | None) -> bool:
    """Apart from the states that include one of these nodes, which the erasure takes out of the base."""
    flow, sought = source.flow, Sought(text) if text is not None else None
    kept = (part for one in (flow.base.named.values() if flow.base else ()) for part in (*one.edits, one.note) if part)
    if sought and any(map(sought.in_value, kept)):
        return True
    for heads, state in flow.base_states.items():
        if any(flow.graph.includes(heads, (position,)) for position in positions):
            continue
        if sought:
            large = (one for one in map(read_reference, references_of(state)) if one.form != Form.NUMBERS)
            if any(map(sought.in_value, [state.document, *state.pages, *(source.join(one.chunks) for one in large)])):
                return True
        else:
            root = decode_state(state)[0]
            # A dict that is stored as one value may have the path inside it.
            above = (write for path in paths or () for n in range(1, len(path)) for write in root.at(path[:n]).writes)
            if paths is None or any(root.at(path).visible for path in paths) or any(write.value for write in above):
                return True
    return False
