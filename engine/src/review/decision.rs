//! Records whether a run was accepted or rejected. [`undo`](crate::undo) takes back the changes of a rejected run.

use std::collections::HashSet;

use belay_base::error::Result;
use belay_base::masking::mask;
use belay_base::names::SandboxName;
use belay_store::{Json, Time};
use rusqlite::{Connection, OptionalExtension};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::agents::Run;
use crate::log::{
    Event, LogKind, {self},
};
use crate::sandbox::{Sandbox, SandboxId};
use crate::timeline::{Command, Rewind, Timeline};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Decision {
    Accepted,
    Rejected,
}

/// A decision that is to be recorded.
pub(crate) struct Ruling<'a> {
    pub(crate) sandbox: (SandboxId, &'a SandboxName),
    pub(crate) run: u64,
    pub(crate) actor: &'a str,
    /// `None` makes the run undecided again.
    pub(crate) decision: Option<Decision>,
    pub(crate) note: Option<&'a str>,
}

impl Ruling<'_> {
    pub(crate) fn record(&self, db: &Connection) -> Result<()> {
        let Self { sandbox: (sandbox, name), run, actor, decision, note } = *self;
        let sql = "UPDATE runs SET decision = ?, decided_at = ?, decided_by = ?, decision_note = ?
                   WHERE sandbox = ? AND number = ? RETURNING trace_id";
        let values = (
            decision.map(Json),
            decision.map(|_| Time::now()),
            decision.map(|_| actor),
            note.map(mask),
            sandbox,
            run,
        );
        let trace_id = db.query_row(sql, values, |row| row.get(0)).optional()?.flatten();
        let details = json!({"run": name.run(run), "decision": decision, "note": note.map(mask)});
        log::append(db, sandbox, Event { trace_id, ..Event::new(LogKind::Decision, actor, details) })
    }
}

impl Sandbox {
    pub fn accept(&self, run: &Run, note: Option<&str>) -> Result<()> {
        self.decide(run, Decision::Accepted, note)
    }

    pub(crate) fn decide(&self, run: &Run, decision: Decision, note: Option<&str>) -> Result<()> {
        let (sandbox, actor) = ((self.id, &self.name), &self.engine.host.actor);
        self.engine
            .store
            .write(|db| Ruling { sandbox, run: run.number, actor, decision: Some(decision), note }.record(db))
    }
}

/// Whether the run was rejected and its changes are still undone. A rejection by rewind is not detected here: the
/// caller recognises it by the run's last checkpoint.
pub(super) fn is_put_back(run: &Run, timeline: &Timeline, live: &HashSet<u64>) -> bool {
    let has_changes =
        |own: &Command| own.run == Some(run.number) && own.after.is_some_and(|after| after != own.before);
    let has_put_back = |own: &Rewind| own.rejected == Some(run.number) && own.is_in(live);
    run.decision == Some(Decision::Rejected)
        && (!timeline.commands.iter().any(has_changes) || timeline.rewinds.iter().any(has_put_back))
}
