"""The handles, states and nodes that users hold, on a device and on the aggregator alike.

`FlowReader` and `FlowWriter` are the API. `Branch` and `WritableBranch` do their work, and are what FlowState's own
tools reach as `handle.internal`. It may import `history` and all below that, and never the protocol.
"""
