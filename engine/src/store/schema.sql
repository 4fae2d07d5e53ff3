-- Times are microseconds since the Unix epoch. Checkpoints are referred to by number.

CREATE TABLE packs (
    id INTEGER PRIMARY KEY,
    bytes INTEGER NOT NULL
);

CREATE TABLE sandboxes (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL UNIQUE,
    spec TEXT NOT NULL,
    head INTEGER NOT NULL DEFAULT 0,
    next_number INTEGER NOT NULL DEFAULT 0,
    -- A machine's supervisor sets this and clears it on a clean stop, so that a crash can be told.
    is_running INTEGER NOT NULL DEFAULT 0,
    -- A running machine's disk as it was last looked at. The machine reads from it, so it is kept.
    live_disk TEXT,
    -- The journal of a folder's rewind, from before its first write until after its last.
    pending_move TEXT
);

CREATE TABLE checkpoints (
    sandbox INTEGER NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    number INTEGER NOT NULL,
    parent INTEGER,
    label TEXT,
    cause TEXT NOT NULL,
    actor TEXT NOT NULL,
    created_at INTEGER NOT NULL,
    duration_ms INTEGER NOT NULL,
    pause_ms INTEGER NOT NULL,
    stored_bytes INTEGER NOT NULL,
    trace_id TEXT,
    span_id TEXT,
    warnings TEXT NOT NULL,
    is_forced INTEGER NOT NULL,
    state TEXT NOT NULL,
    PRIMARY KEY (sandbox, number)
) WITHOUT ROWID;
CREATE INDEX checkpoints_by_label ON checkpoints (sandbox, label) WHERE label IS NOT NULL;

CREATE TABLE commands (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    sandbox INTEGER NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    actor TEXT NOT NULL,
    line TEXT NOT NULL,
    started_at INTEGER NOT NULL,
    ended_at INTEGER,
    exit_code INTEGER,
    -- Head when it started, and whether that was saved for it.
    before INTEGER NOT NULL,
    is_saved INTEGER NOT NULL,
    after INTEGER,
    trace_id TEXT,
    span_id TEXT,
    -- The belay process that waits for it.
    waiter_pid INTEGER NOT NULL
);
CREATE INDEX commands_by_checkpoint ON commands (sandbox, before);

-- Rewinds and redos. The rewinds that were not taken back are redo's stack.
CREATE TABLE moves (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    sandbox INTEGER NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    time INTEGER NOT NULL,
    actor TEXT NOT NULL,
    saved INTEGER NOT NULL,
    target INTEGER NOT NULL,
    note TEXT,
    can_redo INTEGER NOT NULL,
    trace_id TEXT
);
CREATE INDEX moves_by_sandbox ON moves (sandbox, id);

-- Root filesystems as archives, the disks unpacked from them, and machines booted from those.
CREATE TABLE artifacts (
    key TEXT PRIMARY KEY,
    value TEXT NOT NULL
) WITHOUT ROWID;
