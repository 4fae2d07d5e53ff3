//! Accepts a run, or takes it back.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::course::Course;
use crate::agents::Run;
use crate::diff::FileChange;
use crate::error::Result;
use crate::log::{self, Event, LogKind};
use crate::path::TreePath;
use crate::risk::mask;
use crate::sandbox::Sandbox;
use crate::store::{Json, Time};
use crate::timeline::{Command, Moment, Moved, RewindOptions};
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
        let (timeline, head) = (self.timeline()?, self.head_number()?);
        let mut course = self.course(&timeline, run, run.ended_at)?;
        let live: HashSet<u64> = timeline.ancestry(head).collect();
        course.legs.iter_mut().for_each(|leg| leg.is_rewound = !live.contains(&leg.end()));
        let changing = || course.kept().filter(|leg| !leg.step.command.is_read_only());
        // One whose end was never saved has its changes in what came next.
        let is_open = changing().any(|leg| leg.step.command.after.is_none());
        let (Some(first), Some(last)) =
            (course.kept().next(), changing().rfind(|leg| is_open || leg.changes().is_some()))
        else {
            return Ok(Rejection::Nothing);
        };
        let (start, own) = (first.step.command.before, &first.step.command);
        let is_later = |other: &Command| {
            other.run != Some(run.number)
                && other.started_at > own.started_at
                && !other.is_read_only()
                && other.after != Some(other.before)
                && live.contains(&other.after.unwrap_or(other.before))
        };
        let is_on_host =
            |file: &FileChange| self.spec.folders().iter().any(|folder| file.path.starts_with(&folder.place));
        let since =
            self.changed_files(&self.view(Moment::Checkpoint(last.end()))?, &self.view(Moment::Now)?)?;
        let is_edited = !is_open && since.iter().any(|file| file.noise.is_none() && is_on_host(file));
        if is_edited || timeline.commands.iter().any(is_later) || (!is_open && since.iter().any(is_commit)) {
            self.plan_paths(&course, start)
        } else {
            Ok(Rejection::Rewind { start })
        }
    }

    fn plan_paths(&self, course: &Course, start: u64) -> Result<Rejection> {
        let changed = |from: u64, to: Moment| {
            self.changed_files(&self.view(Moment::Checkpoint(from))?, &self.view(to)?)
        };
        let (mut own, mut others, mut reached) = (HashSet::new(), HashSet::new(), start);
        let paths = |files: Vec<FileChange>| files.into_iter().map(|file| file.path);
        for [before, after] in
            course.kept().filter(|leg| !leg.step.command.is_read_only()).filter_map(|leg| leg.changes())
        {
            if before > reached {
                others.extend(paths(changed(reached, Moment::Checkpoint(before))?));
            }
            own.extend(paths(changed(before, Moment::Checkpoint(after))?));
            reached = reached.max(after);
        }
        others.extend(paths(changed(reached, Moment::Now)?));
        let (all, folders) = (changed(start, Moment::Now)?, self.spec.folders());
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
        let told = RewindOptions { note: Some(format!("{} was rejected{note}", run.id)), ..options.clone() };
        let trace = run
            .trace_id
            .as_ref()
            .zip(run.span_id.as_ref())
            .and_then(|(trace, span)| belay_tracing::TraceContext::with_ids(trace, span));
        let within = Self { engine: self.engine.with_host(|host| host.trace_parent = trace), ..self.clone() };
        let moved = match plan {
            Rejection::Rewind { start } => Some(within.rewind(*start, &told)?),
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
            let sql = "UPDATE runs SET decision = ?, decided_at = ?, decided_by = ? WHERE sandbox = ? AND number = ?";
            db.execute(sql, (Json(decision), Time::now(), actor, self.id, run.number))?;
            let event = Event::new(LogKind::Decision, actor, json!({"run": run.id, "decision": decision, "note": note.map(mask)}));
            log::append(db, self.id, Event { trace_id: run.trace_id.clone(), ..event })
        })
    }
}

fn git_directory(path: &TreePath) -> Option<TreePath> {
    path.ancestors().find(|own| own.name() == ".git")
}

fn is_commit(file: &FileChange) -> bool {
    git_directory(&file.path).is_some_and(|git| file.path.starts_with(&git.join("refs")))
}
