-- Times are microseconds since the Unix epoch. Checkpoints are referred to by number.
-- The store adds the table `packs`.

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
    -- The journal of a rewind of host directories, from before its first write until after its last.
    pending_move TEXT,
    -- Whether `belay watch` was turned on or off. Null leaves a machine's mounts watched, and nothing else.
    is_watched INTEGER,
    -- For each host directory, its last scan under a watcher. The next one starts from that, so it is kept.
    watch_bases TEXT NOT NULL DEFAULT '[]',
    -- Null for the default.
    retention TEXT,
    -- The head of its log, and a keyed hash of that.
    log_length INTEGER NOT NULL DEFAULT 0,
    log_hash TEXT NOT NULL DEFAULT '',
    log_seal TEXT NOT NULL DEFAULT '',
    last_step INTEGER NOT NULL DEFAULT 0,
    last_comment INTEGER NOT NULL DEFAULT 0,
    -- The checkpoint up to which a reviewer has seen the changes.
    last_look INTEGER NOT NULL DEFAULT 0,
    -- The shell line that the dashboard offers as a check.
    check_line TEXT,
    -- A random id that survives export, push and pull.
    identity TEXT NOT NULL DEFAULT '',
    -- For a fork, the sandbox that it was forked from.
    origin INTEGER,
    -- For an attempt or a trial, how it has fared.
    attempt TEXT,
    -- For a mirror, where it is pulled from.
    mirror TEXT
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
    -- How many that lay between its parent and it were removed.
    joined INTEGER NOT NULL DEFAULT 0,
    -- In a machine's mounts, the paths that only the host changed since its parent. Null if there are none.
    host_edits TEXT,
    PRIMARY KEY (sandbox, number)
) WITHOUT ROWID;
CREATE INDEX checkpoints_by_label ON checkpoints (sandbox, label) WHERE label IS NOT NULL;

-- Steps. One is open while it has no `ended_at`.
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
    -- The process that waits for it: belay, a shell or an agent. For one inside a machine, the supervisor.
    waiter_pid INTEGER NOT NULL,
    -- What its text says that it does.
    risk TEXT NOT NULL,
    session INTEGER,
    run INTEGER,
    -- Its number in its sandbox.
    step INTEGER NOT NULL DEFAULT 0,
    state TEXT NOT NULL DEFAULT '"ended"',
    -- The evidence by which its changes are told from others'.
    footprint TEXT NOT NULL DEFAULT '{}',
    -- The paths outside the folder that it names, with their snapshots before and after it.
    outside TEXT,
    -- The host's processes that it has left running.
    processes TEXT NOT NULL DEFAULT '[]'
);
CREATE INDEX commands_open ON commands (sandbox) WHERE ended_at IS NULL;
CREATE INDEX commands_awaited ON commands (waiter_pid) WHERE ended_at IS NULL;
CREATE INDEX commands_by_checkpoint ON commands (sandbox, before);
CREATE INDEX commands_by_run ON commands (sandbox, run) WHERE run IS NOT NULL;

-- An agent's conversation in one sandbox, or a shell inside a machine.
CREATE TABLE sessions (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    -- Null once it has been told that it is outside every sandbox.
    sandbox INTEGER REFERENCES sandboxes ON DELETE CASCADE,
    actor TEXT NOT NULL,
    key TEXT NOT NULL,
    -- It runs in the machine, and is rewound with it.
    is_inside INTEGER NOT NULL,
    -- The run that its next command belongs to.
    run INTEGER,
    -- When the conversation last came here. Of those on the host with one key, the latest is where it is now.
    bound_at INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX sessions_by_key ON sessions (key);

CREATE TABLE runs (
    sandbox INTEGER NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    number INTEGER NOT NULL,
    session INTEGER NOT NULL,
    actor TEXT NOT NULL,
    prompt TEXT NOT NULL,
    started_at INTEGER NOT NULL,
    ended_at INTEGER,
    last_message TEXT,
    trace_id TEXT,
    span_id TEXT,
    -- The trace that its agent was started in.
    outer_trace_id TEXT,
    -- The path of the agent's own record, if that is on the host.
    transcript TEXT,
    -- What the review found. Null until it has ended and been looked at.
    review TEXT,
    decision TEXT,
    decided_at INTEGER,
    decided_by TEXT,
    decision_note TEXT,
    -- How many of its commands went with checkpoints that were removed.
    missing_steps INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (sandbox, number)
);

-- What a session's command has beyond any other.
CREATE TABLE calls (
    command INTEGER PRIMARY KEY REFERENCES commands ON DELETE CASCADE,
    session INTEGER NOT NULL,
    -- What pairs its end with its beginning.
    key TEXT NOT NULL,
    -- The end of what it printed. Null until its end is reported, which may be never.
    output TEXT
);
CREATE INDEX calls_unanswered ON calls (session) WHERE output IS NULL;

-- The start and the end of what a command printed, as one zstd frame. A call whose `output` has it all has none.
CREATE TABLE outputs (
    command INTEGER PRIMARY KEY REFERENCES commands ON DELETE CASCADE,
    packed BLOB NOT NULL
);

-- What a session has yet to be told about a move.
CREATE TABLE notices (
    session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE,
    move INTEGER NOT NULL,
    text TEXT NOT NULL,
    -- The subagents that have heard it.
    told TEXT NOT NULL DEFAULT '',
    PRIMARY KEY (session, move)
) WITHOUT ROWID;

-- Rewinds, undos, restores and redos. Those of the first three kinds that were not taken back are redo's stack.
CREATE TABLE moves (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    sandbox INTEGER NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    time INTEGER NOT NULL,
    actor TEXT NOT NULL,
    saved INTEGER NOT NULL,
    target INTEGER NOT NULL,
    note TEXT,
    can_redo INTEGER NOT NULL,
    trace_id TEXT,
    -- For a rejection, the number of the run.
    rejected INTEGER,
    -- The numbers of the steps that it took back, or as a redo brought back.
    steps TEXT,
    is_redo INTEGER NOT NULL DEFAULT 0,
    -- If it changed only some files: the checkpoint that differs from `saved` in just those.
    planned INTEGER,
    -- As for a command.
    outside TEXT,
    -- The paths at which the changes of `steps` stayed.
    kept TEXT NOT NULL DEFAULT '[]'
);
CREATE INDEX moves_by_sandbox ON moves (sandbox, id);

-- A reviewer's comment on some lines of a file.
CREATE TABLE comments (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    sandbox INTEGER NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    -- Its number in its sandbox.
    number INTEGER NOT NULL,
    path TEXT NOT NULL,
    text TEXT NOT NULL,
    actor TEXT NOT NULL,
    created_at INTEGER NOT NULL,
    -- The lines that it was written on, and what is needed to find them again.
    anchor TEXT NOT NULL,
    -- The session and the run that wrote those lines.
    session INTEGER,
    run INTEGER
);
CREATE INDEX comments_by_sandbox ON comments (sandbox);

-- The sessions that have been given each comment.
CREATE TABLE deliveries (
    comment INTEGER NOT NULL REFERENCES comments ON DELETE CASCADE,
    session INTEGER NOT NULL,
    time INTEGER NOT NULL,
    PRIMARY KEY (comment, session)
) WITHOUT ROWID;

-- The versions of files that a reviewer has viewed.
CREATE TABLE viewed (
    sandbox INTEGER NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    path TEXT NOT NULL,
    -- Identifies what the path held.
    content TEXT NOT NULL,
    -- A checkpoint that has this version.
    checkpoint INTEGER NOT NULL,
    PRIMARY KEY (sandbox, path, content)
) WITHOUT ROWID;

CREATE TABLE log (
    sandbox INTEGER NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    seq INTEGER NOT NULL,
    -- The JSON that was hashed.
    body TEXT NOT NULL,
    hash TEXT NOT NULL,
    PRIMARY KEY (sandbox, seq)
) WITHOUT ROWID;

-- What a machine has tried to reach. Attempts that are alike and lie between two checkpoints share a row.
CREATE TABLE contacts (
    sandbox INTEGER NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    -- The number of the checkpoint that came next.
    before INTEGER NOT NULL,
    host TEXT NOT NULL,
    port INTEGER NOT NULL,
    -- JSON, which is null if it was allowed.
    refusal TEXT NOT NULL,
    count INTEGER NOT NULL,
    last_at INTEGER NOT NULL,
    PRIMARY KEY (sandbox, before, host, port, refusal)
) WITHOUT ROWID;

-- Images, and for each what was made from it: its disks, and the machines booted from those.
CREATE TABLE images (
    name TEXT PRIMARY KEY,
    created_at INTEGER NOT NULL,
    is_default INTEGER NOT NULL DEFAULT 0,
    value TEXT NOT NULL
) WITHOUT ROWID;

CREATE TABLE artifacts (
    image TEXT NOT NULL REFERENCES images ON DELETE CASCADE,
    key TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (image, key)
) WITHOUT ROWID;

-- The kernel for images that bring none. There is one at most.
CREATE TABLE kernel (
    is_supplied INTEGER NOT NULL,
    value TEXT NOT NULL
);
