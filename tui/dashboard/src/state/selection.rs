//! Accessors for the current selection, and for the data that has been loaded for it.

use belay_catalog::kinship::Attempt;
use belay_history::sandbox::Sandbox;

use super::{App, Entry, FIRST_STEPS, FileTree, History, Listed, Log, Pane, RowId, Spans, Stream, Tab};

impl App {
    pub(crate) fn listed(&self) -> &[Listed] {
        self.sandboxes.as_deref().unwrap_or_default()
    }

    pub(crate) fn is_first_screen(&self) -> bool {
        self.sandboxes.as_ref().is_some_and(Vec::is_empty)
    }

    pub(super) fn sandbox_rows(&self) -> usize {
        if self.is_first_screen() { FIRST_STEPS.len() } else { self.listed().len() }
    }

    pub(crate) fn selected(&self) -> Option<&Listed> {
        self.listed().get(self.sandbox_cursor.at)
    }

    pub(crate) fn sandbox(&self) -> Option<&Sandbox> {
        self.selected().map(|listed| &listed.sandbox)
    }

    /// The marked sandbox, unless it is the selected one.
    pub(crate) fn compared_sandbox(&self) -> Option<&Sandbox> {
        let others = self.listed().iter().map(|listed| &listed.sandbox);
        others
            .filter(|other| self.sandbox().is_some_and(|own| !own.is(other)))
            .find(|other| Some(other.id) == self.marked_sandbox)
    }

    /// The selected sandbox's result, while all that the attempt has changed is shown.
    pub(crate) fn shown_attempt(&self) -> Option<&Attempt> {
        let is_overview = self.focus == Pane::Sandboxes || self.is_on_now();
        self.selected()?.info.attempt.as_ref().filter(|_| is_overview)
    }

    pub(crate) fn history(&self) -> Option<&History> {
        self.current.history.as_ref()?.as_deref().ok()
    }

    pub(crate) fn timeline_rows(&self) -> usize {
        self.history().map_or(0, |history| history.entries.len())
    }

    /// The selected row of the timeline.
    pub(crate) fn entry(&self) -> Option<(&History, &Entry)> {
        self.history().and_then(|history| Some((history, history.entries.get(self.current.cursor.at)?)))
    }

    pub(super) fn entry_id(&self) -> Option<RowId> {
        self.entry().and_then(|(history, entry)| history.id(entry))
    }

    pub(crate) fn stream(&self) -> Option<&Stream> {
        self.current.changes.as_ref()?.1.as_deref().ok()
    }

    pub(crate) fn tree(&self) -> Option<&FileTree> {
        self.stream().map(|stream| &stream.tree)
    }

    /// The stream, if it is in view and is that of the selected row.
    pub(super) fn shown_stream(&self) -> Option<&Stream> {
        self.stream().filter(|_| self.tab == Tab::Files && !self.is_comparing())
    }

    pub(crate) fn is_on_now(&self) -> bool {
        self.entry_id() == Some(RowId::Now) && self.current.mark.is_none()
    }

    pub(super) fn history_mut(&mut self) -> Option<&mut History> {
        self.current.history.as_mut()?.as_deref_mut().ok()
    }

    pub(super) fn stream_mut(&mut self) -> Option<&mut Stream> {
        self.current.changes.as_mut()?.1.as_deref_mut().ok()
    }

    pub(super) fn log(&self) -> Option<&Log> {
        self.current.log.as_ref()?.as_deref().ok()
    }

    /// Returns the host to allow, if the selected log entry is a refused connection that allowing would fix.
    pub(crate) fn remedy(&self) -> Option<&str> {
        self.log()
            .filter(|_| self.tab == Tab::Log)?
            .entries
            .get(self.current.list_cursor.at)?
            .detail("remedy")
    }

    pub(crate) fn spans(&self) -> Option<&Spans> {
        self.current.spans.as_ref()?.as_ref().ok()
    }

    pub(super) fn spans_mut(&mut self) -> Option<&mut Spans> {
        self.current.spans.as_mut()?.as_mut().ok()
    }
}
