//! Computes where the panes are. Drawing, paging and mouse handling all use this layout.

use ratatui::layout::{Constraint, Layout, Margin, Rect};

use super::state::Pane;

/// On a screen narrower than this, the detail pane goes below the other panes.
const SIDE_BY_SIDE_FROM: u16 = 110;
/// In an area narrower than this, a diff is unified unless the user chooses side by side.
pub(super) const SPLIT_FROM: u16 = 80;
const MIN_TREE: u16 = 18;

/// The screen area of each pane. A hidden pane has an empty area.
#[derive(Clone, Copy, Default)]
pub(super) struct Areas {
    pub(super) header: Rect,
    pub(super) body: Rect,
    /// `sandboxes`, `timeline` and `detail` include their borders.
    pub(super) sandboxes: Rect,
    pub(super) timeline: Rect,
    pub(super) detail: Rect,
    /// Inside `detail`, `heading` is the line that says what is compared, and `tab` is the area below it.
    pub(super) heading: Rect,
    pub(super) tab: Rect,
    /// The Files tab divides `tab` into `tree` and `diff`. The file's name is on the row above `diff`.
    pub(super) tree: Rect,
    pub(super) diff: Rect,
    /// The Trace tab divides `tab` into `spans` and `attributes`. The ruler is on the row above `spans`.
    pub(super) spans: Rect,
    pub(super) attributes: Rect,
    /// All of `detail` within its border.
    pub(super) terminal: Rect,
    pub(super) footer: Rect,
}

pub(super) fn inside(area: Rect) -> Rect {
    area.inner(Margin::new(1, 1))
}

impl Areas {
    /// Lays out the screen. `tree` is the width that the file tree needs to show its rows in full.
    pub(super) fn new(screen: Rect, focus: Pane, is_zoomed: bool, sandboxes: usize, tree: u16) -> Self {
        use Constraint::{Fill, Length};
        let [header, body, footer] = Layout::vertical([Length(1), Fill(1), Length(1)]).areas(screen);
        let mut areas = Self { header, body, footer, ..Self::default() };
        // Half of a narrow screen is too small for a terminal, so the terminal pane takes all of it.
        let zoomed =
            (is_zoomed || (focus == Pane::Terminal && screen.width < SIDE_BY_SIDE_FROM)).then_some(focus);
        match zoomed {
            Some(Pane::Sandboxes) => areas.sandboxes = body,
            Some(Pane::Timeline) => areas.timeline = body,
            Some(Pane::Detail | Pane::Diff | Pane::Terminal) => areas.detail = body,
            None if screen.width >= SIDE_BY_SIDE_FROM => {
                let side;
                [side, areas.detail] =
                    Layout::horizontal([Length((screen.width / 3).clamp(40, 64)), Fill(1)]).areas(body);
                let listed = sandboxes.clamp(1, usize::from(body.height / 5).max(1)) as u16;
                [areas.sandboxes, areas.timeline] =
                    Layout::vertical([Length(listed + 2), Fill(1)]).areas(side);
            }
            None => {
                let top;
                [top, areas.detail] =
                    Layout::vertical([Length(body.height / 5 * 2 + 1), Fill(1)]).areas(body);
                [areas.sandboxes, areas.timeline] =
                    Layout::horizontal([Length((screen.width / 4).min(24)), Fill(1)]).areas(top);
            }
        }
        areas.terminal = inside(areas.detail);
        [areas.heading, areas.tab] = Layout::vertical([Length(1), Fill(1)]).areas(inside(areas.detail));
        let tree = if zoomed == Some(Pane::Diff) {
            0
        } else {
            tree.clamp(MIN_TREE, (areas.tab.width / 4).clamp(MIN_TREE, 48))
        };
        let file;
        [areas.tree, _, file] =
            Layout::horizontal([Length(tree), Length(tree.min(1)), Fill(1)]).areas(areas.tab);
        [_, areas.diff] = Layout::vertical([Length(1), Fill(1)]).areas(file);
        [_, areas.spans, areas.attributes] =
            Layout::vertical([Length(1), Fill(1), Length((areas.tab.height / 3).min(10))]).areas(areas.tab);
        areas
    }
}

/// The columns that a dialog's frame takes: a border and a space on each side.
pub(crate) const CHROME: u16 = 4;
