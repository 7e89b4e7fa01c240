"""The tables of a node store, on a device and in the aggregator, by version. docs/format.md describes them.

PostgreSQL follows a migration that creates or drops a table, adds a column or an index, or changes rows with SQL that
both databases take.
"""

STORE_1 = (
    "CREATE TABLE settings (name TEXT PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID",
    "CREATE TABLE counters (name TEXT PRIMARY KEY, value INTEGER NOT NULL) WITHOUT ROWID",
    """CREATE TABLE flows (
        id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, manifest BLOB NOT NULL, revision INTEGER NOT NULL DEFAULT 0,
        lacking INTEGER NOT NULL DEFAULT 0, shared BLOB, receipt BLOB, audited INTEGER NOT NULL DEFAULT 0,
        on_demand INTEGER NOT NULL DEFAULT 0, evicted BLOB)""",
    """CREATE TABLE segments (
        id INTEGER PRIMARY KEY, flow INTEGER NOT NULL, rewind INTEGER NOT NULL, shape BLOB NOT NULL)""",
    "CREATE INDEX segments_by_flow ON segments (flow, rewind)",
    """CREATE TABLE nodes (
        position INTEGER PRIMARY KEY, flow INTEGER NOT NULL, id BLOB NOT NULL, header BLOB NOT NULL,
        body BLOB NOT NULL, signature BLOB)""",
    "CREATE INDEX nodes_by_id ON nodes (substr(id, 1, 6), flow)",
    """CREATE TABLE packed (
        position INTEGER PRIMARY KEY, flow INTEGER NOT NULL, id BLOB NOT NULL, pack INTEGER NOT NULL)""",
    "CREATE INDEX packed_by_id ON packed (substr(id, 1, 6), flow)",
    "CREATE TABLE packs (id INTEGER PRIMARY KEY, flow INTEGER NOT NULL, data BLOB NOT NULL)",
    "CREATE INDEX packs_by_flow ON packs (flow)",
    """CREATE TABLE heads (
        flow INTEGER, position INTEGER, id BLOB NOT NULL, branch TEXT NOT NULL, tip INTEGER NOT NULL,
        unsent INTEGER NOT NULL, tag BLOB NOT NULL, PRIMARY KEY (flow, position)) WITHOUT ROWID""",
    "CREATE INDEX heads_unsent ON heads (flow) WHERE unsent = 1",
    "CREATE TABLE writers (key BLOB, flow INTEGER, PRIMARY KEY (key, flow)) WITHOUT ROWID",
    """CREATE TABLE chunks (
        number INTEGER PRIMARY KEY, flow INTEGER NOT NULL, id BLOB NOT NULL, content BLOB, uses INTEGER NOT NULL,
        state INTEGER NOT NULL, UNIQUE (flow, id))""",
    "CREATE INDEX chunks_by_content ON chunks (flow, content)",
    "CREATE INDEX chunks_by_state ON chunks (state, flow, number)",
    "CREATE TABLE chunk_data (number INTEGER PRIMARY KEY, flow INTEGER NOT NULL, data BLOB NOT NULL)",
    """CREATE TABLE partial_chunks (
        sender BLOB NOT NULL, flow INTEGER NOT NULL, id BLOB NOT NULL, number INTEGER NOT NULL, data BLOB NOT NULL,
        UNIQUE (sender, flow, id))""",
    "CREATE TABLE erasures (flow INTEGER, node BLOB, warrant BLOB, PRIMARY KEY (flow, node, warrant)) WITHOUT ROWID",
    "CREATE TABLE deferred_erasures (flow INTEGER, position INTEGER, PRIMARY KEY (flow, position)) WITHOUT ROWID",
    """CREATE TABLE snapshots (
        flow INTEGER NOT NULL, heads BLOB NOT NULL, generation INTEGER NOT NULL, position INTEGER,
        data BLOB NOT NULL, UNIQUE (flow, heads))""",
    "CREATE INDEX snapshots_by_generation ON snapshots (flow, generation, position)",
    "CREATE TABLE pages (flow INTEGER NOT NULL, id BLOB NOT NULL, data BLOB NOT NULL, UNIQUE (flow, id))",
    """CREATE TABLE certificates (
        key BLOB, sealed BLOB, serial INTEGER NOT NULL, name TEXT NOT NULL, PRIMARY KEY (key, sealed)) WITHOUT ROWID""",
    "CREATE INDEX certificates_by_name ON certificates (name)",
    """CREATE TABLE scopes (
        device BLOB, id BLOB, previous BLOB NOT NULL, added BLOB NOT NULL, PRIMARY KEY (device, id)) WITHOUT ROWID""",
)

STORE_2 = (
    """CREATE TABLE warrants (
        flow INTEGER, id BLOB, erase_node INTEGER, key BLOB NOT NULL,
        PRIMARY KEY (flow, id, erase_node)) WITHOUT ROWID""",
    "CREATE TABLE incomplete (flow INTEGER, position INTEGER, body BLOB, PRIMARY KEY (flow, position)) WITHOUT ROWID",
    "ALTER TABLE flows ADD deleted INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE flows ADD trims INTEGER NOT NULL DEFAULT 0",
    "CREATE TABLE bases (flow INTEGER NOT NULL, data BLOB NOT NULL, UNIQUE (flow))",
    """CREATE TABLE unswept (
        flow INTEGER, position INTEGER, last INTEGER NOT NULL, PRIMARY KEY (flow, position)) WITHOUT ROWID""",
    """CREATE TABLE staged (
        flow INTEGER NOT NULL, name BLOB NOT NULL, number INTEGER NOT NULL, data BLOB NOT NULL,
        UNIQUE (flow, name, number))""",
    """CREATE TABLE update_keys (
        flow INTEGER, name BLOB, number INTEGER NOT NULL, node BLOB NOT NULL, delta BLOB,
        PRIMARY KEY (flow, name)) WITHOUT ROWID""",
    "CREATE INDEX update_keys_by_age ON update_keys (flow, number)",
    "CREATE TABLE unlisted_warrants (flow INTEGER, PRIMARY KEY (flow)) WITHOUT ROWID",
    "INSERT INTO unlisted_warrants SELECT DISTINCT flow FROM chunks WHERE state = 0",  # a warrant is a pinned chunk
)

_DEVICE_1 = (
    *STORE_1,
    """CREATE TABLE follows (
        number INTEGER PRIMARY KEY, is_pattern INTEGER NOT NULL, text TEXT NOT NULL, UNIQUE (is_pattern, text))""",
)
_DEVICE_2 = (
    *STORE_2,
    "ALTER TABLE follows ADD keep_s REAL",
    "ALTER TABLE flows ADD pinned INTEGER NOT NULL DEFAULT 0",
    "CREATE TABLE dropped (name TEXT PRIMARY KEY, record BLOB NOT NULL) WITHOUT ROWID",
    "CREATE TABLE relayed (name TEXT PRIMARY KEY, tag BLOB NOT NULL) WITHOUT ROWID",
)

DEVICE_MIGRATIONS = (_DEVICE_1, _DEVICE_2)
