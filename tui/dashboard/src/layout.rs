//! Computes where the panes are. Drawing, paging and mouse handling all use this layout.

use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Margin, Rect};

use super::state::Pane;

/// On a screen narrower than this, the detail pane goes below the other panes, where a diff has the whole width.
const COLUMNS_FROM: u16 = 160;
/// From this width the terminal pane goes beside the timeline. Below it, the terminal pane takes the whole screen.
const TERMINAL_BESIDE_FROM: u16 = 110;
/// On a screen narrower than this, a diff is unified unless the user chooses side by side.
pub(super) const SPLIT_FROM: u16 = 120;
/// On a screen narrower than this, the file tree is shown only while it has the focus.
const TREE_FROM: u16 = 100;
/// With fewer rows than this, the detail pane takes the whole screen while it has the focus.
const STACK_FROM: u16 = 28;
/// The columns beside a name in the list of sandboxes: the borders, the cursor, a mark, and an attempt's result.
const BESIDE_NAME: u16 = 13;
/// The columns that a dialog's frame takes: a border and a space on each side.
pub(crate) const CHROME: u16 = 4;

/// What the layout depends on, besides the size of the screen.
#[derive(Clone, Copy)]
pub(super) struct Needs {
    pub(super) focus: Pane,
    /// Whether the focus is on the file tree, which is the Files tab's list.
    pub(super) is_on_tree: bool,
    pub(super) is_zoomed: bool,
    pub(super) sandboxes: usize,
    /// The length of the longest name among them.
    pub(super) longest_name: usize,
}

/// The screen area of each pane. A hidden pane has an empty area.
#[derive(Clone, Copy, Default)]
pub(super) struct Areas {
    pub(super) header: Rect,
    pub(super) body: Rect,
    /// `sandboxes`, `timeline`, `tree` and `detail` include their borders.
    pub(super) sandboxes: Rect,
    pub(super) timeline: Rect,
    pub(super) tree: Rect,
    pub(super) detail: Rect,
    /// Inside `detail`, `heading` is the line that says what is compared, and `tab` is the area below it.
    pub(super) heading: Rect,
    pub(super) tab: Rect,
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
    pub(super) fn new(screen: Rect, needs: Needs) -> Self {
        let [header, body, footer] = Layout::vertical([Length(1), Fill(1), Length(1)]).areas(screen);
        let mut areas = Self { header, body, footer, ..Self::default() };
        let is_stacked = screen.width < COLUMNS_FROM;
        match needs.focus {
            Pane::Sandboxes if needs.is_zoomed => areas.sandboxes = body,
            Pane::Timeline if needs.is_zoomed => areas.timeline = body,
            _ if needs.is_zoomed && needs.is_on_tree => {
                [areas.tree, areas.detail] = Layout::horizontal([Length(body.width / 3), Fill(1)]).areas(body)
            }
            _ if needs.is_zoomed => areas.detail = body,
            Pane::Terminal if screen.width < TERMINAL_BESIDE_FROM => areas.detail = body,
            Pane::Terminal => areas.place_in_columns(needs),
            Pane::Detail | Pane::Diff if is_stacked && body.height < STACK_FROM && !needs.is_on_tree => {
                areas.detail = body
            }
            _ if is_stacked => areas.place_stacked(needs),
            _ => areas.place_in_columns(needs),
        }
        areas.terminal = inside(areas.detail);
        [areas.heading, areas.tab] = Layout::vertical([Length(1), Fill(1)]).areas(inside(areas.detail));
        [_, areas.spans, areas.attributes] =
            Layout::vertical([Length(1), Fill(1), Length((areas.tab.height / 3).min(10))]).areas(areas.tab);
        areas
    }

    fn place_in_columns(&mut self, needs: Needs) {
        let body = self.body;
        let side;
        [side, self.detail] =
            Layout::horizontal([Length((body.width / 3).clamp(40, 72)), Fill(1)]).areas(body);
        let listed = needs.sandboxes.min(usize::from(body.height / 6).max(1)) as u16;
        let sandboxes = if needs.sandboxes > 1 || needs.focus == Pane::Sandboxes { listed + 2 } else { 0 };
        let tree = if needs.focus == Pane::Terminal { 0 } else { body.height / 3 };
        [self.sandboxes, self.timeline, self.tree] =
            Layout::vertical([Length(sandboxes), Fill(1), Length(tree)]).areas(side);
    }

    fn place_stacked(&mut self, needs: Needs) {
        let body = self.body;
        let top;
        [top, self.detail] = Layout::vertical([Length(body.height / 3 + 1), Fill(1)]).areas(body);
        let shows_sandboxes =
            needs.focus == Pane::Sandboxes || (needs.sandboxes > 1 && body.width >= SPLIT_FROM);
        let tree = match body.width {
            TREE_FROM.. => body.width / 4,
            _ if needs.is_on_tree => body.width / 2,
            _ => 0,
        };
        let whole_names = (needs.longest_name as u16 + BESIDE_NAME).max(20);
        let sandboxes = if shows_sandboxes { (body.width / 4).min(whole_names) } else { 0 };
        [self.sandboxes, self.timeline, self.tree] =
            Layout::horizontal([Length(sandboxes), Fill(1), Length(tree)]).areas(top);
    }
}
