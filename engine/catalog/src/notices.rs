//! What agents have yet to be told about rewinds and undos.

use std::collections::BTreeSet;

use belay_base::error::Result;
use belay_base::ids::{CheckpointNumber, MoveId, SessionId};
use belay_store::{Json, Time};
use serde::{Deserialize, Serialize};

use crate::rows::Rows;
use crate::sessions::CONVERSATION;
use crate::sql;
use crate::steps::StepState;

const MAX_TOLD_AT_ONCE: usize = 10;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Notice {
    pub text: String,
    /// For a rewind, the checkpoint that the whole sandbox returns to, including the memory of agents inside it.
    pub target: Option<CheckpointNumber>,
    /// The sessions to tell.
    pub sessions: BTreeSet<SessionId>,
}

impl Rows<'_> {
    /// Queues the notice for its sessions, in the transaction that records move `id` away from checkpoint `saved`.
    pub(crate) fn queue_notice(
        &self,
        notice: &Notice,
        id: MoveId,
        takes_back: Option<MoveId>,
        saved: CheckpointNumber,
    ) -> Result<()> {
        notice.target.map_or(Ok(()), |target| self.rewind_sessions_inside([saved, target]))?;
        for session in &notice.sessions {
            // A session that was never told of the rewind does not need to be told that the rewind is reversed.
            if self.db.execute("DELETE FROM notices WHERE session = ? AND move = ?", (session, takes_back))?
                == 0
            {
                // Skip an agent inside a machine on the redo of a rewind, which restores the agent's memory. Skip
                // humans too, since they see the dashboard.
                let remembers = takes_back.is_some() && notice.target.is_some();
                let sql = "INSERT INTO notices (session, move, text) SELECT id, ?, ? FROM sessions
                           WHERE id = ? AND actor != 'human' AND NOT (is_inside AND ?)";
                self.db.execute(sql, (id, &notice.text, session, remembers))?;
            }
        }
        Ok(())
    }

    /// Updates the sessions inside a machine for a rewind, which resets their agents' memory to `target`. Each session
    /// returns to the run that it had then, and its open steps end as interrupted.
    fn rewind_sessions_inside(&self, [saved, target]: [CheckpointNumber; 2]) -> Result<()> {
        const INSIDE: &str = "(SELECT id FROM sessions WHERE sandbox = ?1 AND is_inside)";
        self.db.execute(&format!("DELETE FROM notices WHERE session IN {INSIDE}"), [self.id])?;
        let forgotten = "time > (SELECT created_at FROM checkpoints WHERE sandbox = ?1 AND number = ?2)";
        self.db.execute(
            &format!("DELETE FROM deliveries WHERE session IN {INSIDE} AND {forgotten}"),
            (self.id, target),
        )?;
        self.db.execute(
                &format!("UPDATE commands SET ended_at = ?2, after = iif(is_saved, ?3, NULL), state = ?4 WHERE ended_at IS NULL AND session IN {INSIDE}"),
                (self.id, Time::now(), saved, Json(StepState::Interrupted)),
            )?;
        self.db.execute(
            "UPDATE sessions SET run = coalesce(
                     (SELECT max(run) FROM commands WHERE sandbox = ?1 AND before = ?2 AND session = sessions.id),
                     (SELECT max(number) FROM runs WHERE sandbox = ?1 AND session = sessions.id
                      AND started_at <= (SELECT created_at FROM checkpoints WHERE sandbox = ?1 AND number = ?2)))
                 WHERE sandbox = ?1 AND is_inside",
            (self.id, target),
        )?;
        Ok(())
    }

    /// Returns the notices that the agent, or `subagent`, has not been given yet, and marks them as given.
    pub fn take_notices(&self, session: SessionId, subagent: Option<&str>) -> Result<Option<String>> {
        let untold = format!("session IN ({CONVERSATION}) AND (?2 IS NULL OR NOT instr(told, ?2))");
        let mut query = self.db.prepare(&format!("SELECT text FROM notices WHERE {untold} ORDER BY move"))?;
        let texts: Vec<String> =
            query.query_map((session, subagent), |row| row.get(0))?.collect::<Result<_, _>>()?;
        if texts.is_empty() {
            return Ok(None);
        }
        let change = if subagent.is_some() {
            "UPDATE notices SET told = told || ' ' || ?2"
        } else {
            "DELETE FROM notices"
        };
        self.db.execute(&format!("{change} WHERE {untold}"), (session, subagent))?;
        Ok(Some(texts[texts.len().saturating_sub(MAX_TOLD_AT_ONCE)..].join(" ")))
    }

    /// Drops the notices for the agent `actor` inside the sandbox.
    pub fn drop_notices_inside(&self, actor: &str) -> Result<()> {
        let delete = "DELETE FROM notices WHERE session IN (SELECT id FROM sessions WHERE sandbox = ? AND actor = ? AND is_inside)";
        sql::change(self.db, delete, (self.id, actor))
    }
}
