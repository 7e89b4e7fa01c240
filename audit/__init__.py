"""Signed bundles that anyone can check offline, the graph as JSON, and the repair of a damaged replica.

It works on a replica's or an aggregator's `Host`, and adds nodes only through the checks that sync applies.
Only `repair` uses the network or reads a database's file itself.
"""

from ..proto.bundles import InvalidBundle
from ..sync.document.json_form import from_json, to_json
from .checking import Bundle, check
from .exporting import Exported, export_history, export_nodes, export_state, writers_of
from .graph_json import export_json, graph_schema
from .loading import Loaded, certify, load
from .proofs import Proof
from .repairing import Repair, repair
from .signed_nodes import Missing, SignedNode

__all__ = [
    "Bundle",
    "Exported",
    "InvalidBundle",
    "Loaded",
    "Missing",
    "Proof",
    "Repair",
    "SignedNode",
    "certify",
    "check",
    "export_history",
    "export_json",
    "export_nodes",
    "export_state",
    "from_json",
    "graph_schema",
    "load",
    "repair",
    "to_json",
    "writers_of",
]
