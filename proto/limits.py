"""Every limit of the format and the protocol."""

# Names and values
MAX_NAME_BYTES = 256
MAX_KEY_BYTES = 4096
MAX_DEPTH = 64
"""Levels of nesting, in a value and in a path."""
MAX_VALUE_BYTES = 256 << 20
MAX_TENSOR_BYTES = 2 << 30
"""An array that is assigned or appended by itself is streamed, and may be this large."""
INLINE_VALUE_BYTES = 16 << 10
"""A larger value is stored as chunks."""
CHUNK_BYTES = 128 << 10
MAX_VALUE_CHUNKS = MAX_TENSOR_BYTES // CHUNK_BYTES + 32

# Nodes
MAX_PARENTS = 16
MAX_GENERATION = (1 << 32) - 2
MAX_RECORDS = 200_000
MAX_EDITED_VERSIONS = 256
"""Concurrent versions of a text that one edit builds on, and undone ones that it skips. Beyond it, it assigns."""
MAX_BODY_BYTES = 16 << 20
INLINE_BODY_BYTES = 32 << 10
"""A larger body travels, and is stored, as chunks."""
MAX_ERASED_BODY_BYTES = 48 << 20
"""Erasing part of a body spells out the salts of the rest."""
INLINE_ERASED_BODY_BYTES = 1 << 10
MAX_BASE_BYTES = 256 << 20
"""Before compression. A flow whose present state is larger, without its large values, cannot be shortened."""

# Claims
MAX_CLAIMS = 10_000
"""Leases of one flow that have not been ended."""
MAX_LEASE_S = 365 * 86400
MAX_ENDED_LEASES = 1000
"""By one decision."""
REMEMBERED_CLAIMS = 512
"""The latest decisions of a flow, by which a request that comes again is known."""

# Membership
MAX_PATTERNS = 16
"""In one list of an invitation or certificate."""
MAX_FOLLOWS = 100_000
MAX_FOLLOWED_PATTERNS = 256
MAX_TOKEN_CHARS = 16_384

# Sync
MAX_MESSAGE_BYTES = 256 << 10
"""On the wire, and again after decompression."""
MAX_PACKED_RUNS_BYTES = 512 << 10
"""What the runs of one parcel in a message may expand to, if they are compressed by themselves."""
MAX_BATCH_BYTES = 160 << 10
MIN_BATCH_BYTES = 2 << 10
MAX_REQUESTS_IN_FLIGHT = 32
MAX_WINDOW_BYTES = 4 << 20
"""Of one device's requests in flight, and the replies that they expect."""
MAX_PAGES = 24
"""Of one flow's history, in flight or waiting for their parents."""
MAX_PUSHED_BYTES = 8 << 10
"""Of nodes that a notice carries."""
MAX_RUN_NODES = 64
"""Nodes under one signature. With INLINE_BODY_BYTES it bounds what a relay cannot split."""
MAX_SYNC_TIPS = 4096
"""Childless nodes of one flow that a device can tell the other side about."""
MAX_FLOWS_PER_MESSAGE = 64
DIGEST_BYTES = 16
"""Of a flow or a range of flows, in a comparison."""
MAX_BASE_STATES = 64
"""Earlier states, for reading and again for writing, that one base holds."""
MAX_WANTS = 256
"""Missing chunks named in one message."""
MAX_REQUESTS_PER_S = 500
"""From one device, as are the bytes."""
MAX_BYTES_PER_S = 64 << 20
MIN_UPLINK_BYTES_PER_S = 500
MAX_GUESTS = 256
"""Devices that one device serves while the aggregator is away."""
RELAY_AFTER_S = 60.0
"""How long the aggregator must be away before a hub passes on flows that it does not follow. A restart takes less."""
CARRY_AFTER_S = 600.0
"""The same, before a hub takes unacknowledged work that no other guest follows, to carry it up."""
MAX_CARRIED_BYTES = 64 << 20
"""Of such work, in one outage."""

# A device's disk
MIN_RESERVE_BYTES = 1 << 20
MAX_RESERVE_BYTES = 16 << 20
"""An eighth of the room, within these two, is kept for opening, sending and evicting."""
MAX_OWN_ROOM_BYTES = 256 << 20
"""A quarter of the room, up to this, is kept from received data for the device's own writes."""
