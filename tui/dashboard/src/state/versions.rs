//! The dialog that lists the versions of one file, and the action that restores a file.

use belay_base::error::Result;
use belay_base::ids::CheckpointNumber;
use belay_base::path::TreePath;
use belay_engine::file_history::Version;
use belay_history::view::Moment;
use belay_tree::changes::{Change, FileChange};
use belay_undo::request::{Goal, Request};
use ratatui::layout::Rect;

use super::{App, Cursor, Dialog, Effect, Pane, Query};
use crate::keys::Action;

pub(crate) struct Versions {
    pub(crate) path: TreePath,
    /// The file's versions, newest first. `None` until they have been read.
    pub(crate) found: Option<Result<Vec<Version>>>,
    pub(crate) cursor: Cursor,
}

impl Versions {
    pub(crate) fn all(&self) -> &[Version] {
        self.found.as_ref().and_then(|found| found.as_deref().ok()).unwrap_or_default()
    }

    /// Returns how many rows the list of versions takes on screen.
    pub(crate) fn height(&self, body: Rect) -> u16 {
        self.all().len().min(body.height.saturating_sub(4).into()) as u16
    }
}

impl App {
    pub(super) fn selected_change(&self) -> Option<&FileChange> {
        let tree = &self.shown_stream()?.tree;
        Some(&tree.diff.files[tree.nodes[tree.outline.selected()?].file?])
    }

    pub(super) fn show_versions(&mut self) {
        let Some((sandbox, file)) = self.sandbox().zip(self.selected_change()) else {
            return self.warn("select a file first");
        };
        let (query, path) = (Query::Versions(sandbox.clone(), file.path.clone()), file.path.clone());
        self.effects.push(Effect::Query(query));
        self.dialog = Some(Dialog::Versions(Versions { path, found: None, cursor: Cursor::default() }));
    }

    /// Offers to restore the selected file as it was before the change in view, or after it if that change added it.
    pub(super) fn restore_selected(&mut self) {
        let Some((file, pair)) = self.selected_change().zip(self.pair()) else {
            return self.warn("select a file first");
        };
        match (file.old.is_some(), pair.to) {
            (true, _) => self.offer_restore(file.source().clone(), pair.from),
            (false, Moment::Checkpoint(number)) => self.offer_restore(file.path.clone(), number),
            (false, Moment::Now) => self.warn(format!("{} is new, and not saved yet", file.path)),
        }
    }

    fn offer_restore(&mut self, path: TreePath, from: CheckpointNumber) {
        self.confirm_request(Request::new(Goal::Restore { paths: vec![path], from }));
    }

    pub(super) fn act_on_versions(&mut self, mut versions: Versions, action: Option<Action>) {
        match (action, versions.all().get(versions.cursor.at)) {
            (Some(Action::Open), Some(version)) => {
                let row = self.history().and_then(|history| history.position_of(version.checkpoint.number()));
                (self.current.cursor.at, self.current.mark) = (row.unwrap_or(self.current.cursor.at), None);
                return self.focus = Pane::Timeline;
            }
            (Some(Action::Restore), Some(version)) if self.allows(Action::Restore) => {
                let own = version.checkpoint.number();
                let before = self.history().and_then(|history| history.parent(own));
                let from = before.filter(|_| version.change == Change::Removed).unwrap_or(own);
                return self.offer_restore(version.path.clone(), from);
            }
            (Some(Action::Quit | Action::Versions), _) => return,
            _ => {}
        }
        let by = action.and_then(|action| self.distance(action, versions.height(self.areas().body)));
        versions.cursor.step(by.unwrap_or(0), versions.all().len());
        self.dialog = Some(Dialog::Versions(versions));
    }
}
