-- Times are nanoseconds since the Unix epoch.

CREATE TABLE IF NOT EXISTS spans (
    trace_id TEXT NOT NULL,
    span_id TEXT NOT NULL,
    parent_span_id TEXT,
    name TEXT NOT NULL,
    start_ns INTEGER NOT NULL,
    end_ns INTEGER,
    status INTEGER NOT NULL,
    status_message TEXT,
    attributes TEXT NOT NULL,
    events TEXT NOT NULL,
    writer_pid INTEGER NOT NULL,
    kind INTEGER NOT NULL,
    links TEXT NOT NULL,
    trace_state TEXT,
    -- Null for belay's own.
    origin INTEGER,
    -- When it was stored as it will stay.
    settled_ns INTEGER,
    PRIMARY KEY (trace_id, span_id)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS spans_settled ON spans (settled_ns) WHERE settled_ns IS NOT NULL;

CREATE TABLE IF NOT EXISTS sandbox_traces (
    sandbox TEXT NOT NULL,
    trace_id TEXT NOT NULL,
    PRIMARY KEY (sandbox, trace_id)
) WITHOUT ROWID;

-- The programs whose spans a sandbox has received, and how many bytes those take.
CREATE TABLE IF NOT EXISTS origins (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    sandbox TEXT NOT NULL,
    value TEXT NOT NULL,
    bytes INTEGER NOT NULL,
    UNIQUE (sandbox, value)
);

-- What has lately been sent to a collector, so that two processes do not both send it.
CREATE TABLE IF NOT EXISTS sent (
    collector TEXT NOT NULL,
    trace_id TEXT NOT NULL,
    span_id TEXT NOT NULL,
    time_ns INTEGER NOT NULL,
    PRIMARY KEY (collector, trace_id, span_id)
) WITHOUT ROWID;
