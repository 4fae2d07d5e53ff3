//! Reads a sandbox's history from the catalog.

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::masking::mask;
use belay_catalog::checkpoints::Checkpoint;
use belay_catalog::contacts::Contact;
use belay_catalog::log::{LogEntry, Verdict};
use belay_catalog::moves::Journal;
use belay_catalog::retention::Retention;
use belay_catalog::runs::{Decision, Run, RunStep};
use belay_catalog::steps::Step;
use belay_catalog::timeline::Timeline;
use belay_catalog::{Rows, Transaction, log};
use belay_tracing::TraceSummary;

use crate::sandbox::Sandbox;
use crate::state::State;

const MAX_LABEL_BYTES: usize = 1000;

impl Sandbox {
    /// This sandbox's rows in an open transaction.
    pub fn rows<'a>(&'a self, db: &'a Transaction) -> Rows<'a> {
        Rows::new(db, self.id, &self.name, self.capabilities().saved_reach())
    }

    /// Runs `query` on one consistent view of this sandbox's rows. `query` must not call back into the store.
    pub fn read<T>(&self, query: impl FnOnce(Rows) -> Result<T>) -> Result<T> {
        self.engine.store.read(|db| query(self.rows(db)))
    }

    /// Runs `change` in one write transaction. `change` must not call back into the store.
    pub fn write<T>(&self, change: impl FnOnce(Rows) -> Result<T>) -> Result<T> {
        self.check_owned().and_then(|()| self.write_for_reader(change))
    }

    /// Like [`write`](Self::write), for what a mirror keeps too: what its reader has seen, and what reviews have found.
    pub fn write_for_reader<T>(&self, change: impl FnOnce(Rows) -> Result<T>) -> Result<T> {
        self.engine.store.write(|db| change(self.rows(db)))
    }

    /// The sandbox that this one was forked from. `None` if it is no fork, or if that sandbox has been removed.
    pub fn origin(&self) -> Result<Option<Self>> {
        match self.read(|rows| rows.origin())?.map(|id| self.engine.sandbox_by_id(id)) {
            Some(Err(error)) if error.kind() == ErrorKind::UnknownSandbox => Ok(None),
            found => found.transpose(),
        }
    }

    pub fn timeline(&self) -> Result<Timeline> {
        self.read(|rows| rows.timeline())
    }

    pub fn head_number(&self) -> Result<CheckpointNumber> {
        self.read(|rows| rows.head())
    }

    /// All checkpoints, oldest first.
    pub fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        self.read(|rows| rows.checkpoints_from(CheckpointNumber::FIRST))
    }

    pub fn checkpoint_at(&self, number: CheckpointNumber) -> Result<Checkpoint> {
        self.read(|rows| rows.checkpoint(number))?.ok_or_else(|| self.unknown_ref(&number.to_string()))
    }

    pub fn state(&self, number: CheckpointNumber) -> Result<State> {
        let json =
            self.read(|rows| rows.state(number))?.ok_or_else(|| self.unknown_ref(&number.to_string()))?;
        self.backend.read_state(&json)
    }

    /// The state that was saved last, on any branch.
    pub fn newest_state(&self) -> Result<State> {
        self.backend.read_state(&self.read(|rows| rows.newest_state())?.ok_or_else(|| self.unknown_ref("@"))?)
    }

    /// Each checkpoint's number and state, oldest first.
    pub fn states(&self) -> Result<Vec<(CheckpointNumber, State)>> {
        self.read(|rows| self.states_in(rows))
    }

    pub fn states_in(&self, rows: Rows) -> Result<Vec<(CheckpointNumber, State)>> {
        rows.states()?
            .into_iter()
            .map(|(number, json)| Ok((number, self.backend.read_state(&json)?)))
            .collect()
    }

    /// Sets a checkpoint's label. Blank text removes it.
    pub fn label(&self, number: CheckpointNumber, text: &str) -> Result<Checkpoint> {
        let label = check_label(text)?;
        self.checkpoint_at(number)?;
        self.write(|rows| rows.set_label(number, label.as_deref(), &self.engine.host.actor))?;
        self.checkpoint_at(number)
    }

    /// The record of a rewind that is in progress, or that was interrupted.
    pub fn journal(&self) -> Result<Option<Journal>> {
        self.read(|rows| rows.journal())
    }

    pub fn retention(&self) -> Result<Retention> {
        self.read(|rows| rows.retention())
    }

    /// Sets the retention rules. No checkpoint is removed until the next thinning.
    pub fn set_retention(&self, retention: Retention) -> Result<()> {
        self.write(|rows| rows.set_retention(retention, &self.engine.host.actor))
    }

    /// All runs, oldest first.
    pub fn runs(&self) -> Result<Vec<Run>> {
        self.read(|rows| rows.runs())
    }

    /// The steps of `run`, oldest first.
    pub fn steps(&self, run: &Run) -> Result<Vec<RunStep>> {
        self.read(|rows| rows.steps_of_run(run.number))
    }

    pub fn decide(&self, run: &Run, decision: Decision, note: Option<&str>) -> Result<()> {
        self.write(|rows| rows.decide(run.number, Some(decision), &self.engine.host.actor, note))
    }

    /// A step's output as plain text, with credentials masked. If the output was over 1 MiB, only its start and its end.
    pub fn output_of(&self, step: &Step) -> Result<Option<String>> {
        Ok(self.read(|rows| rows.output(step.id))?.map(|text| belay_base::escapes::strip(&text)))
    }

    /// The hosts that the sandbox has tried to reach in its whole life, the latest first.
    pub fn contacts(&self) -> Result<Vec<Contact>> {
        self.read(|rows| rows.contacts_since(CheckpointNumber::FIRST))
    }

    /// The contacts that were allowed, on any branch, after checkpoint `number` was taken.
    pub fn reached_since(&self, number: CheckpointNumber) -> Result<Vec<Contact>> {
        Ok(self
            .read(|rows| rows.contacts_since(number))?
            .into_iter()
            .filter(|contact| contact.allowed)
            .collect())
    }

    /// Calls `visit` on the last `limit` entries of the log, oldest first. The entries are not verified.
    pub fn read_log(&self, limit: u64, visit: impl FnMut(LogEntry) -> Result<()>) -> Result<()> {
        log::read_log(&self.engine.store, (self.id, &self.name), &*self.engine.reporter, limit, visit)
    }

    /// Verifies the log. `known` is the hash of an earlier head, which the log must still contain.
    pub fn verify_log(&self, known: Option<&str>) -> Result<Verdict> {
        log::verify_log(&self.engine.store, self.id, &*self.engine.reporter, known)
    }

    /// This sandbox's traces, oldest first.
    pub fn traces(&self) -> Result<Vec<TraceSummary>> {
        self.engine.traces_of(self.name.as_str())
    }

    pub(crate) fn unknown_ref(&self, text: &str) -> Error {
        Error::new(ErrorKind::UnknownRef, format!("{} has no checkpoint {text:?}", self.name)).with_hint(format!(
            "`belay checkpoint ls {}` lists them; give a number, a label, @, @~2 or a time such as \"10m ago\"",
            self.name
        ))
    }
}

/// Returns the label to store for `text`, with credentials masked. `None` if the text is blank.
pub fn check_label(text: &str) -> Result<Option<String>> {
    if text.len() > MAX_LABEL_BYTES {
        return Err(Error::usage("that label is too long")
            .with_hint(format!("keep it within {MAX_LABEL_BYTES} bytes")));
    }
    Ok((!text.trim().is_empty()).then(|| mask(text)))
}
