//! Sessions and their calls. A session is an agent's conversation in one sandbox, or a shell inside a machine. A call is
//! a step that a session has made.

use std::collections::HashMap;

use belay_base::error::Result;
use belay_base::ids::{CheckpointNumber, SandboxId, SessionId, StepId};
use belay_store::Time;
use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension};

use crate::rows::Rows;
use crate::sql;
use crate::steps::Step;

/// An SQL query for session `?1` and the sessions of the same conversation in other sandboxes. A session without a key
/// matches only itself.
pub(crate) const CONVERSATION: &str = "SELECT other.id FROM sessions own JOIN sessions other USING (key, actor)
    WHERE own.id = ?1 AND (other.id = own.id OR (own.key != '' AND NOT own.is_inside AND NOT other.is_inside))";

/// The session in which a conversation on the host is working now.
#[derive(Clone, Copy)]
pub struct Binding {
    pub id: SessionId,
    /// `None` if the conversation is outside every sandbox.
    pub sandbox: Option<SandboxId>,
}

/// The binding of the conversation that `actor` calls `key`.
pub fn binding(db: &Connection, actor: &str, key: &str) -> Result<Option<Binding>> {
    let query = "SELECT id, sandbox FROM sessions WHERE key = ? AND actor = ? AND NOT is_inside ORDER BY bound_at DESC, id DESC";
    sql::first(db, query, (key, actor), |row| Ok(Binding { id: row.get(0)?, sandbox: row.get(1)? }))
}

/// Binds the conversation to `sandbox`, and returns its session there.
pub fn bind(db: &Connection, actor: &str, key: &str, sandbox: Option<SandboxId>) -> Result<SessionId> {
    let update = "UPDATE sessions SET bound_at = ?4 WHERE id =
                  (SELECT max(id) FROM sessions WHERE sandbox IS ?1 AND actor = ?2 AND key = ?3 AND NOT is_inside) RETURNING id";
    let insert =
        "INSERT INTO sessions (sandbox, actor, key, bound_at, is_inside) VALUES (?, ?, ?, ?, 0) RETURNING id";
    let run = |sql| db.query_row(sql, (sandbox, actor, key, Time::now()), |row| row.get(0));
    Ok(run(update).optional()?.map_or_else(|| run(insert), Ok)?)
}

impl Rows<'_> {
    /// Finds or creates a session that runs inside the sandbox.
    pub fn session_inside(&self, actor: &str, key: &str) -> Result<SessionId> {
        let query = "SELECT id FROM sessions WHERE sandbox = ? AND actor = ? AND key = ? AND is_inside";
        let insert = "INSERT INTO sessions (sandbox, actor, key, is_inside) VALUES (?, ?, ?, 1) RETURNING id";
        let run = |sql| self.db.query_row(sql, (self.id, actor, key), |row| row.get(0));
        Ok(run(query).optional()?.map_or_else(|| run(insert), Ok)?)
    }

    /// The sessions of the same conversation in other sandboxes.
    pub fn sibling_sessions(&self, session: SessionId) -> Result<Vec<(SessionId, SandboxId)>> {
        let query = format!(
            "SELECT id, sandbox FROM sessions WHERE id IN ({CONVERSATION}) AND id != ?1 AND sandbox IS NOT NULL"
        );
        sql::all(self.db, &query, [session], |row| row.try_into())
    }

    /// Maps each session to the id that its agent uses for it.
    pub fn session_keys(&self) -> Result<HashMap<SessionId, String>> {
        sql::all(self.db, "SELECT id, key FROM sessions WHERE sandbox = ?", [self.id], |row| row.try_into())
            .map(HashMap::from_iter)
    }

    /// Records that a hook has just run for the session.
    pub fn touch_session(&self, session: SessionId) -> Result<()> {
        sql::change(self.db, "UPDATE sessions SET bound_at = ? WHERE id = ?", (Time::now(), session))
    }

    /// Whether a hook of the agent `actor` has run at `since` or later.
    pub fn has_heard_from(&self, actor: &str, since: Timestamp) -> Result<bool> {
        let query = "SELECT 1 FROM sessions WHERE sandbox = ?1 AND actor = ?2 AND bound_at >= ?3
                     UNION ALL SELECT 1 FROM runs WHERE sandbox = ?1 AND actor = ?2 AND started_at >= ?3
                     UNION ALL SELECT 1 FROM commands WHERE sandbox = ?1 AND actor = ?2 AND started_at >= ?3 AND session IS NOT NULL";
        sql::exists(self.db, query, (self.id, actor, Time(since)))
    }

    /// Marks `step` as a call. `key` matches the end of the call with its beginning.
    pub fn add_call(&self, step: StepId, session: SessionId, key: &str) -> Result<()> {
        sql::change(
            self.db,
            "INSERT INTO calls (command, session, key) VALUES (?, ?, ?)",
            (step, session, key),
        )
    }

    /// Makes a step that has ended part of the session's current run, as a call with this output.
    pub fn adopt_step(&self, step: StepId, session: SessionId, output: &str) -> Result<()> {
        let update =
            "UPDATE commands SET session = ?1, run = (SELECT run FROM sessions WHERE id = ?1) WHERE id = ?2";
        sql::change(self.db, update, (session, step))?;
        self.add_call(step, session, &step.to_string())?;
        self.answer_call(step, output).map(drop)
    }

    /// Whether a call with this key is open, and started from checkpoint `before`.
    pub fn has_open_call(
        &self,
        session: SessionId,
        key: &str,
        before: Option<CheckpointNumber>,
    ) -> Result<bool> {
        let query = "SELECT 1 FROM calls JOIN commands ON id = command
                     WHERE calls.session = ? AND output IS NULL AND key = ? AND before = ? AND ended_at IS NULL";
        sql::exists(self.db, query, (session, key, before))
    }

    /// The open calls whose keys start with `prefix`.
    pub fn open_calls(&self, session: SessionId, prefix: &str) -> Result<Vec<Step>> {
        let query = "SELECT command FROM calls JOIN commands ON id = command
                     WHERE calls.session = ? AND output IS NULL AND ended_at IS NULL AND key GLOB ? || '*'";
        sql::all(self.db, query, (session, prefix), |row| row.get(0))?
            .into_iter()
            .map(|id| self.step(id))
            .collect()
    }

    /// The newest call with this key whose end has not been reported.
    pub fn unanswered_call(&self, session: SessionId, key: &str) -> Result<Option<Step>> {
        let query = "SELECT max(command) FROM calls WHERE session = ? AND key = ? AND output IS NULL";
        sql::first(self.db, query, (session, key), |row| row.get::<_, Option<StepId>>(0))?
            .flatten()
            .map(|id| self.step(id))
            .transpose()
    }

    /// Records that a call's end was reported, with the end of its output. Returns false if it was reported before.
    pub fn answer_call(&self, step: StepId, output: &str) -> Result<bool> {
        Ok(sql::count_changed(
            self.db,
            "UPDATE calls SET output = ? WHERE command = ? AND output IS NULL",
            (output, step),
        )? > 0)
    }
}
