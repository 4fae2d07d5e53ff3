//! Chooses the conditions that the timeline is filtered by.

use std::collections::BTreeSet;

use belay_base::error::Result;
use belay_base::ids::SessionId;
use belay_base::path::TreePath;
use belay_engine::file_history::Version;
use belay_view::words::{actor, one_line};

use super::history::{Filter, PathFilter};
use super::picker::{Choice, Pick, Picker};
use super::{App, Pane};

#[derive(Clone)]
pub(crate) enum Condition {
    Failed,
    Session(SessionId),
    Actor(String),
    Path(TreePath),
    TypedPath(String),
}

impl App {
    pub(super) fn show_filters(&mut self) {
        let Some(history) = self.history() else { return };
        let (filter, steps) = (&history.filter, &history.timeline.steps);
        let choice = |label: String, is_set: bool, condition| Choice {
            label,
            remark: if is_set { "on" } else { "" }.to_owned(),
            pick: Pick::Condition(condition),
        };
        let mut choices = vec![choice("failed steps".to_owned(), filter.failed, Condition::Failed)];
        let paths = [
            filter.path.as_ref().map(|own| own.path.clone()),
            self.stream().and_then(|stream| stream.tree.path_of(stream.tree.outline.selected()?)),
        ];
        choices.extend(BTreeSet::from_iter(paths.iter().flatten()).into_iter().map(|path| {
            choice(format!("path {path}"), paths[0].as_ref() == Some(path), Condition::Path(path.clone()))
        }));
        let mut sessions = Vec::from_iter(&history.sessions);
        sessions.sort_by_key(|(_, session)| std::cmp::Reverse(session.index));
        choices.extend(sessions.into_iter().map(|(&id, session)| {
            let first_run = steps
                .iter()
                .find(|step| step.session == Some(id))
                .and_then(|step| history.run_numbered(step.run?));
            let prompt = first_run.map(|run| format!(": {}", one_line(&run.prompt))).unwrap_or_default();
            choice(
                format!("session {}{prompt}", session.name),
                filter.session == Some(id),
                Condition::Session(id),
            )
        }));
        let actors = BTreeSet::from_iter(steps.iter().map(|step| &*step.actor).chain(["human"]));
        choices.extend(actors.into_iter().map(|name| {
            choice(
                format!("actor {}", actor(name)),
                filter.actor.as_deref() == Some(name),
                Condition::Actor(name.to_owned()),
            )
        }));
        self.dialog = Some(Picker::dialog("Show only, or type a path", choices, true));
    }

    pub(super) fn toggle_condition(&mut self, condition: Condition) {
        fn toggle<T: PartialEq>(slot: &mut Option<T>, value: T) {
            *slot = Some(value).filter(|value| slot.as_ref() != Some(value));
        }
        let is_absolute = self.sandbox().is_some_and(|sandbox| sandbox.capabilities().isolates_programs);
        let root = if is_absolute { TreePath::machine_root() } else { TreePath::default() };
        self.focus = Pane::Timeline;
        self.change_filter(|filter| {
            let mut toggle_path = |path: TreePath| {
                let is_new = filter.path.as_ref().is_none_or(|own| own.path != path);
                filter.path = is_new.then(|| PathFilter { path, ..PathFilter::default() });
            };
            match condition {
                Condition::Path(path) => toggle_path(path),
                Condition::TypedPath(text) => {
                    root.resolve(text.trim_start_matches('/').as_bytes()).into_iter().for_each(toggle_path)
                }
                Condition::Failed => filter.failed ^= true,
                Condition::Session(id) => toggle(&mut filter.session, id),
                Condition::Actor(name) => toggle(&mut filter.actor, name),
            }
        });
    }

    /// Changes the filter, and keeps the selected row if that is still shown.
    pub(super) fn change_filter(&mut self, change: impl FnOnce(&mut Filter)) {
        let selected = self.entry_id();
        let Some(history) = self.history_mut() else { return };
        history.change_filter(change);
        let row = selected.and_then(|id| self.history()?.position(id));
        self.current.cursor.at = row.unwrap_or(1).min(self.timeline_rows().saturating_sub(1));
    }

    pub(super) fn receive_touching(&mut self, path: &TreePath, versions: Result<Vec<Version>>) {
        let versions = versions.inspect_err(|error| self.warn(error.to_string())).unwrap_or_default();
        self.change_filter(|filter| {
            if let Some(own) = filter.path.as_mut().filter(|own| own.path == *path) {
                own.steps = versions.iter().filter_map(|version| version.step).collect();
                own.checkpoints = versions
                    .iter()
                    .filter(|version| version.step.is_none())
                    .map(|version| version.checkpoint.number())
                    .collect();
            }
        });
    }
}
