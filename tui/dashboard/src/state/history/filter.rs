//! Narrows the timeline to the rows of one session, actor or path, or to those that failed.

use std::collections::HashSet;

use belay_base::ids::{CheckpointNumber, SessionId, StepNumber};
use belay_base::path::TreePath;
use belay_view::words::actor;

use super::{Entry, History, Kind};

/// A row is shown if it meets all the conditions that are set.
#[derive(Default)]
pub(crate) struct Filter {
    pub(crate) failed: bool,
    pub(crate) session: Option<SessionId>,
    pub(crate) actor: Option<String>,
    pub(crate) path: Option<PathFilter>,
}

/// A path, and what has changed it.
#[derive(Default)]
pub(crate) struct PathFilter {
    pub(crate) path: TreePath,
    pub(crate) steps: HashSet<StepNumber>,
    /// The checkpoints with a change that no step made.
    pub(crate) checkpoints: HashSet<CheckpointNumber>,
}

impl Filter {
    pub(crate) fn is_set(&self) -> bool {
        self.failed || self.session.is_some() || self.actor.is_some() || self.path.is_some()
    }
}

impl History {
    pub(in crate::state) fn change_filter(&mut self, change: impl FnOnce(&mut Filter)) {
        change(&mut self.filter);
        self.lay_out();
    }

    /// Names the conditions that are set.
    pub(crate) fn describe_filter(&self) -> String {
        let Filter { failed, session, actor: name, path } = &self.filter;
        let session = session.and_then(|id| Some(self.sessions.get(&id)?.name.clone()));
        let parts = [
            failed.then(|| "failed".to_owned()),
            session,
            name.as_deref().map(|name| actor(name).to_owned()),
            path.as_ref().map(|own| own.path.to_string()),
        ];
        Vec::from_iter(parts.into_iter().flatten()).join(", ")
    }

    pub(super) fn passes(&self, entry: &Entry) -> bool {
        let Filter { failed, session, actor, path } = &self.filter;
        match (self.command(entry), entry.number.and_then(|number| self.checkpoint(number))) {
            _ if entry.kind == Kind::Now || !self.filter.is_set() => true,
            (Some(step), _) => {
                (!failed || self.has_failed(step))
                    && session.is_none_or(|own| step.session == Some(own))
                    && actor.as_ref().is_none_or(|own| *own == step.actor)
                    && path.as_ref().is_none_or(|own| own.steps.contains(&step.step))
            }
            (None, Some(checkpoint)) => {
                let maker = if entry.kind == Kind::Outside { "human" } else { &checkpoint.actor };
                !failed
                    && session.is_none()
                    && actor.as_ref().is_none_or(|own| own == maker)
                    && path.as_ref().is_none_or(|own| own.checkpoints.contains(&checkpoint.id.number()))
            }
            (None, None) => false,
        }
    }
}
