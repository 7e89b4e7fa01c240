"""The tables of a node store, on a device and in the aggregator. docs/format.md describes them."""

SCHEMA = (
    "CREATE TABLE settings (name TEXT PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID",
    "CREATE TABLE flows (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, shared BLOB, receipt BLOB)",
    """CREATE TABLE segments (
        id INTEGER PRIMARY KEY, flow INTEGER NOT NULL, rewind INTEGER NOT NULL, shape BLOB NOT NULL)""",
    "CREATE INDEX segments_by_flow ON segments (flow, rewind)",
    """CREATE TABLE nodes (
        position INTEGER PRIMARY KEY, id BLOB NOT NULL, header BLOB NOT NULL, body BLOB NOT NULL, signature BLOB)""",
    "CREATE INDEX nodes_by_id ON nodes (substr(id, 1, 6))",
    """CREATE TABLE heads (
        flow INTEGER, position INTEGER, id BLOB NOT NULL, branch TEXT NOT NULL, tip INTEGER NOT NULL,
        unsent INTEGER NOT NULL, PRIMARY KEY (flow, position)) WITHOUT ROWID""",
    "CREATE INDEX heads_unsent ON heads (flow) WHERE unsent",
    """CREATE TABLE chunks (
        flow INTEGER NOT NULL, id BLOB NOT NULL, content BLOB NOT NULL, data BLOB NOT NULL, UNIQUE (flow, id))""",
    "CREATE INDEX chunks_by_content ON chunks (flow, content)",
    """CREATE TABLE partial_chunks (
        sender BLOB NOT NULL, flow INTEGER NOT NULL, id BLOB NOT NULL, data BLOB NOT NULL,
        UNIQUE (sender, flow, id))""",
    """CREATE TABLE snapshots (
        flow INTEGER NOT NULL, heads BLOB NOT NULL, generation INTEGER NOT NULL, position INTEGER,
        data BLOB NOT NULL, UNIQUE (flow, heads))""",
    "CREATE INDEX snapshots_by_generation ON snapshots (flow, generation, position)",
    "CREATE TABLE pages (flow INTEGER NOT NULL, id BLOB NOT NULL, data BLOB NOT NULL, UNIQUE (flow, id))",
    """CREATE TABLE certificates (
        key BLOB, sealed BLOB, serial INTEGER NOT NULL, name TEXT NOT NULL, PRIMARY KEY (key, sealed)) WITHOUT ROWID""",
    "CREATE INDEX certificates_by_name ON certificates (name)",
)

DEVICE_SCHEMA = (
    *SCHEMA,
    """CREATE TABLE follows (
        number INTEGER PRIMARY KEY, is_pattern INTEGER NOT NULL, text TEXT NOT NULL, UNIQUE (is_pattern, text))""",
)
