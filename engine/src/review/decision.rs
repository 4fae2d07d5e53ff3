//! Accepts a run, or takes it back.

use std::collections::HashSet;

use belay_wire::Process;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::agents::Run;
use crate::diff::FileChange;
use crate::error::{Error, ErrorKind, Result};
use crate::log::{self, Event, LogKind};
use crate::path::TreePath;
use crate::risk::mask;
use crate::sandbox::Sandbox;
use crate::store::{Json, Time};
use crate::timeline::{Command, Moment, Moved, Rewind, RewindOptions, Timeline};
use crate::tree::FileKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Decision {
    Accepted,
    Rejected,
}

impl std::fmt::Display for Decision {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.pad(&format!("{self:?}").to_lowercase())
    }
}

/// How a run would be taken back.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Rejection {
    /// The live state has none of its changes.
    Nothing,
    /// Nothing came later.
    Rewind { start: u64 },
    Paths {
        start: u64,
        /// From the start to now.
        changes: Vec<FileChange>,
        /// What others have changed too, and git's own data. These stay as they are.
        left: Vec<TreePath>,
    },
}

impl Sandbox {
    pub fn accept(&self, run: &Run, note: Option<&str>) -> Result<()> {
        self.decide(run, Decision::Accepted, note)
    }

    /// Changes nothing.
    pub fn plan_rejection(&self, run: &Run) -> Result<Rejection> {
        if run.missing_steps > 0 {
            let message = format!("{} cannot be taken back: some of its checkpoints were removed", run.id);
            return Err(Error::new(ErrorKind::UnknownRef, message)
                .with_hint("`belay restore` and `belay rewind` return to those that are left"));
        }
        let (timeline, head) = (self.timeline()?, self.head_number()?);
        let mut course = self.course(&timeline, run, run.ended_at)?;
        let live: HashSet<u64> = timeline.ancestry(head).collect();
        course.legs.iter_mut().for_each(|leg| leg.is_rewound = !live.contains(&leg.end()));
        let changing = Vec::from_iter(course.kept().filter(|leg| !leg.step.command.is_read_only()));
        // One whose end was never saved has its changes among those that came next.
        let is_open = changing.iter().any(|leg| leg.step.command.after.is_none());
        let spans = Vec::from_iter(changing.iter().filter_map(|leg| leg.changes()));
        let Some(first) =
            course.kept().next().map(|leg| &leg.step.command).filter(|_| is_open || !spans.is_empty())
        else {
            return Ok(Rejection::Nothing);
        };
        let start = first.before;
        // One that is of no run and began earlier is what started the agent.
        let is_beside = |other: &&Command| {
            let end = other.after.unwrap_or(other.before);
            other.run != Some(run.number)
                && (other.started_at > first.started_at
                    || (other.run.is_some() && (end > start || other.running)))
                && !other.is_read_only()
                && other.after != Some(other.before)
                && live.contains(&end)
        };
        let beside = Vec::from_iter(timeline.commands.iter().filter(is_beside));
        let (mut between, mut reached) = (Vec::new(), start);
        for &[before, after] in &spans {
            if before > reached {
                between.extend(self.changed(reached, Moment::Checkpoint(before))?);
            }
            reached = reached.max(after);
        }
        between.extend(self.changed(reached, Moment::Now)?);
        let folders = self.spec.folders();
        let is_edit = |file: &FileChange| {
            is_commit(file)
                || (file.noise.is_none() && folders.iter().any(|folder| file.path.starts_with(&folder.place)))
        };
        if beside.is_empty() && !between.iter().any(is_edit) {
            return Ok(Rejection::Rewind { start });
        }
        let mut others: HashSet<TreePath> = between.into_iter().map(|file| file.path).collect();
        let mut own = if is_open { others.clone() } else { HashSet::new() };
        for [before, after] in spans {
            own.extend(self.changed(before, Moment::Checkpoint(after))?.into_iter().map(|file| file.path));
        }
        for other in beside {
            let until = other.after.map(Moment::Checkpoint).or(other.running.then_some(Moment::Now));
            let changes = until.map(|until| self.changed(other.before, until));
            others.extend(changes.transpose()?.into_iter().flatten().map(|file| file.path));
        }
        self.plan_paths(start, &own, &others)
    }

    fn changed(&self, from: u64, to: Moment) -> Result<Vec<FileChange>> {
        self.changed_files(&self.view(Moment::Checkpoint(from))?, &self.view(to)?)
    }

    /// Whether a process that lived through all of the run has ended since, as its agent would have.
    fn has_lost_agent(&self, run: &Run, start: u64) -> Result<bool> {
        let end = self.course(&self.timeline()?, run, run.ended_at)?.ends.map_or(start, |[_, end]| end);
        let [first, last, now] = [Moment::Checkpoint(start), Moment::Checkpoint(end), Moment::Now]
            .map(|moment| Ok::<_, Error>(self.view(moment)?.into_processes()));
        let (last, now) = (last?, now?);
        let is_in = |all: &[Process], one: &Process| {
            all.iter().any(|own| (own.pid, own.started) == (one.pid, one.started))
        };
        Ok(first?.iter().any(|one| is_in(&last, one) && !is_in(&now, one)))
    }

    fn plan_paths(
        &self,
        start: u64,
        own: &HashSet<TreePath>,
        others: &HashSet<TreePath>,
    ) -> Result<Rejection> {
        let (all, folders) = (self.changed(start, Moment::Now)?, self.spec.folders());
        let must_stay = |path: &TreePath| {
            others.contains(path)
                || git_directory(path).is_some()
                || folders.iter().any(|mount| {
                    mount.place.starts_with(path) || (mount.is_read_only && path.starts_with(&mount.place))
                })
        };
        let is_free = |file: &FileChange| own.contains(&file.path) && !must_stay(&file.path);
        // A directory goes back as a whole.
        let held: HashSet<TreePath> =
            all.iter().filter(|file| !is_free(file)).flat_map(|file| file.path.ancestors()).collect();
        let (changes, rest): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|file| is_free(file) && !held.contains(&file.path));
        let rest = rest.into_iter().filter(|file| own.contains(&file.path) && file.kind != FileKind::Dir);
        let mut left: Vec<TreePath> =
            rest.map(|file| git_directory(&file.path).unwrap_or(file.path)).collect();
        left.dedup();
        Ok(if changes.is_empty() && left.is_empty() {
            Rejection::Nothing
        } else {
            Rejection::Paths { start, changes, left }
        })
    }

    /// Saves the live state, carries out `plan`, and records the decision. [`redo`](Self::redo) takes the change back.
    pub fn reject(&self, run: &Run, plan: &Rejection, options: &RewindOptions) -> Result<Option<Moved>> {
        let note = options.note.as_ref().map(|note| format!(": {note}")).unwrap_or_default();
        let told = RewindOptions {
            note: Some(format!("{} was rejected{note}", run.id)),
            rejects: Some(run.number),
            ..options.clone()
        };
        let trace = run
            .trace_id
            .as_ref()
            .zip(run.span_id.as_ref())
            .and_then(|(trace, span)| belay_tracing::TraceContext::with_ids(trace, span));
        let within = Self { engine: self.engine.with_host(|host| host.trace_parent = trace), ..self.clone() };
        let moved = match plan {
            Rejection::Rewind { start } => {
                // A machine too broken to look at is just the one that needs a rewind.
                let ends_agents =
                    self.folder().is_none() && self.has_lost_agent(run, *start).unwrap_or(false);
                Some(within.rewind(*start, &RewindOptions { ends_agents, ..told })?)
            }
            Rejection::Paths { start, changes, .. } if !changes.is_empty() => {
                let mut paths: Vec<TreePath> = changes.iter().map(|file| file.path.clone()).collect();
                paths.dedup_by(|inner, outer| inner.starts_with(outer));
                Some(within.restore_exactly(paths, *start, &told)?)
            }
            _ => None,
        };
        self.decide(run, Decision::Rejected, options.note.as_deref()).map(|()| moved)
    }

    fn decide(&self, run: &Run, decision: Decision, note: Option<&str>) -> Result<()> {
        let actor = &self.engine.host.actor;
        self.engine.store.write(|db| {
            let sql = "UPDATE runs SET decision = ?, decided_at = ?, decided_by = ?, decision_note = ? WHERE sandbox = ? AND number = ?";
            db.execute(sql, (Json(decision), Time::now(), actor, note.map(mask), self.id, run.number))?;
            let event = Event::new(LogKind::Decision, actor, json!({"run": run.id, "decision": decision, "note": note.map(mask)}));
            log::append(db, self.id, Event { trace_id: run.trace_id.clone(), ..event })
        })
    }
}

/// Whether a rejection has put its paths back, and was not redone. One that rewound is told by its end.
pub(super) fn is_put_back(run: &Run, timeline: &Timeline, live: &HashSet<u64>) -> bool {
    let has_changes =
        |own: &Command| own.run == Some(run.number) && own.after.is_some_and(|after| after != own.before);
    let has_put_back = |own: &Rewind| {
        own.rejected == Some(run.number) && own.target > own.saved && live.contains(&own.target)
    };
    run.decision == Some(Decision::Rejected)
        && (!timeline.commands.iter().any(has_changes) || timeline.rewinds.iter().any(has_put_back))
}

fn git_directory(path: &TreePath) -> Option<TreePath> {
    path.ancestors().find(|own| own.name() == ".git")
}

fn is_commit(file: &FileChange) -> bool {
    git_directory(&file.path).is_some_and(|git| file.path.starts_with(&git.join("refs")))
}
