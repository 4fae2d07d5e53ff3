//! The list of keys. Its length limits how far the help scrolls.

use belay_themes::Role;
use belay_view::Row;

use super::App;
use crate::keys::{ACTIONS, Entry};
use crate::layout::CHROME;

pub(crate) const HELP_COLUMN: u16 = 68;

/// Lays out the list of keys in one column, or in two if they fit.
pub(crate) fn help(app: &App) -> Vec<Vec<Row>> {
    let row = |entry: &Entry| {
        let keys = app.setup.keymap.keys(entry.action).join(" ");
        (!keys.is_empty() && app.allows(entry.action))
            .then(|| Row::of(format!("  {keys:16} "), app.palette[Role::Focus]).text(entry.description))
    };
    let groups: Vec<Vec<Row>> = ACTIONS
        .chunk_by(|a, b| a.group == b.group)
        .map(|group| {
            std::iter::once(Row::of(group[0].group, ratatui::style::Style::new().bold()))
                .chain(group.iter().filter_map(row))
                .collect::<Vec<_>>()
        })
        .filter(|rows| rows.len() > 1)
        .collect();
    let first =
        if app.areas().body.width >= 2 * HELP_COLUMN + CHROME { groups.len() / 2 } else { groups.len() };
    [&groups[..first], &groups[first..]]
        .into_iter()
        .filter(|groups| !groups.is_empty())
        .map(|groups| groups.join(&Row::new()))
        .collect()
}

/// How many rows of the help do not fit.
pub(crate) fn help_overflow(app: &App) -> usize {
    help(app)
        .iter()
        .map(Vec::len)
        .max()
        .unwrap_or(0)
        .saturating_sub(app.areas().body.height.saturating_sub(2).into())
}
