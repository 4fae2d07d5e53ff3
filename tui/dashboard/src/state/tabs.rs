//! The labels of the detail pane's tabs, and which of them a click hits.

use super::{App, Tab};
use crate::keys::Action;

pub(crate) const TAB_GAP: &str = " │ ";

pub(crate) fn tab_label(app: &App, tab: Tab) -> String {
    let tally = app.tree().map(|tree| tree.tally).unwrap_or_default();
    let number = match tab {
        Tab::Files => tally.files(),
        Tab::Packages => tally.packages,
        Tab::Processes if app.is_on_now() => 0,
        Tab::Processes => tally.started + tally.exited,
        Tab::Review => app.review().map_or(0, |review| review.open_findings()),
        Tab::Output | Tab::Trace | Tab::Log => 0,
    };
    if number > 0 { format!("{tab:?} {number}") } else { format!("{tab:?}") }
}

/// The tab whose label is at `column` of the pane's top border.
pub(crate) fn tab_at(app: &App, column: u16) -> Option<Tab> {
    let mut end = 2 + app.setup.keymap.keys(Action::FocusDetail).first().map_or(0, |key| key.len() + 1);
    Tab::ALL.into_iter().find(|&tab| {
        end += tab_label(app, tab).len() + TAB_GAP.chars().count();
        usize::from(column) < end - 1
    })
}
