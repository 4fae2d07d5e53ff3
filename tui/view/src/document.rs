//! One file's diff as a list of [`Item`]s. Only the items in view are ever turned into rows.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use belay_themes::{Palette, Role};
use belay_tree::diff::{ContentDiff, Detail, LinePair, TextDiff};
use ratatui::style::Style;

use super::code::Code;
use super::syntax::Colours;
use super::words::count;
use super::{Needle, Row, code, tables};

/// The indices of a diff's two sides.
pub const OLD: usize = 0;
pub const NEW: usize = 1;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Shape {
    pub split: bool,
    /// How many unchanged lines are shown around each change.
    pub context: usize,
    /// The folds that the user opened, each identified by the first row of its run of unchanged rows.
    pub unfolded: BTreeSet<usize>,
    /// The option or the key with which the user chooses an encoding.
    pub recode_with: String,
}

/// What is shown in a file's diff besides its lines.
#[derive(Default)]
pub struct Marks {
    pub notes: Vec<Note>,
    /// For each side, the lines that were moved.
    pub moved: [Vec<Range<u32>>; 2],
}

/// A row of text among the lines, such as a comment.
pub struct Note {
    pub side: usize,
    /// The index of the line that the note is next to.
    pub line: u32,
    pub is_above: bool,
    pub row: Row,
}

#[derive(Clone, Debug, PartialEq)]
enum Item {
    /// One of the [`Marks::notes`], and the row of the text that it is next to.
    Note(usize, usize),
    /// A row that is not part of the file's text, such as a detail or a database table's row.
    Fixed(usize),
    /// The old and the new side of a row of the text, next to each other.
    Pair(usize),
    /// One side of a row of the text, at full width. The fields are the row and the side.
    Single(usize, usize),
    /// Hidden unchanged rows. `run` is the first row of the unchanged run that they belong to.
    Fold { rows: Range<usize>, run: usize },
}

pub struct Document {
    content: Arc<ContentDiff>,
    fixed: Vec<Row>,
    items: Vec<Item>,
    is_split: bool,
    marks: Marks,
}

/// The display settings for turning items into rows.
#[derive(Clone, Copy)]
pub struct Look<'a> {
    pub width: usize,
    pub wrap: bool,
    /// Columns scrolled off to the left.
    pub pan: usize,
    pub colours: &'a Colours,
    pub needle: Option<&'a Needle>,
    pub palette: &'a Palette,
}

impl Document {
    pub fn new(content: Arc<ContentDiff>, shape: &Shape, marks: Marks, palette: &Palette) -> Self {
        let detail = |detail: &Detail| {
            Row::of(format!("{}: ", detail.subject), palette[Role::Changed]).text(&detail.description)
        };
        let invalid = content.invalid_in.map(|encoding| {
            Row::of(format!("not {encoding}: "), palette[Role::Changed]).text(format!(
                "invalid bytes show as \\xNN; {} reads it in another encoding",
                shape.recode_with
            ))
        });
        let fixed: Vec<Row> = content
            .details
            .iter()
            .map(detail)
            .chain(invalid)
            .chain(tables::rows(&content, palette))
            .map(|row| Row::plain(" ").then(row))
            .collect();
        let mut items: Vec<Item> = (0..fixed.len()).map(Item::Fixed).collect();
        // An added or deleted file has only one side, so it is never shown side by side.
        let is_split = shape.split
            && content
                .text
                .as_ref()
                .is_some_and(|text| text.old.line_count() > 0 && text.new.line_count() > 0);
        let rows = content.text.as_ref().map_or(&[][..], |text| &text.rows);
        let mut notes = HashMap::<(usize, u32), Vec<usize>>::new();
        marks
            .notes
            .iter()
            .enumerate()
            .for_each(|(index, note)| notes.entry((note.side, note.line)).or_default().push(index));
        let notes_of = |row: usize, side: usize| {
            line_of(rows[row], side)
                .filter(|_| !notes.is_empty())
                .and_then(|line| notes.get(&(side, line)))
                .into_iter()
                .flatten()
        };
        let push = |items: &mut Vec<Item>, item: Item, row: usize, sides: &[usize]| {
            let own = |is_above| {
                sides.iter().flat_map(move |&side| notes_of(row, side)).filter({
                    let notes = &marks.notes;
                    move |&&note| notes[note].is_above == is_above
                })
            };
            items.extend(own(true).map(|&note| Item::Note(note, row)));
            items.push(item);
            items.extend(own(false).map(|&note| Item::Note(note, row)));
        };
        let push_whole = |items: &mut Vec<Item>, range: Range<usize>| {
            range.for_each(|row| {
                push(items, if is_split { Item::Pair(row) } else { Item::Single(row, NEW) }, row, &[OLD, NEW])
            })
        };
        // An unchanged row that has a note is never folded away.
        let kind = |row: usize| {
            (
                rows[row].changed,
                !rows[row].changed && [OLD, NEW].iter().any(|&side| notes_of(row, side).next().is_some()),
            )
        };
        let mut start = 0;
        while start < rows.len() {
            let (is_changed, has_note) = kind(start);
            let range = start
                ..(start..rows.len()).find(|&row| kind(row) != (is_changed, has_note)).unwrap_or(rows.len());
            start = range.end;
            let after = if range.start == 0 { 0 } else { shape.context };
            let before = if range.end == rows.len() { 0 } else { shape.context };
            if is_changed && !is_split {
                for side in [OLD, NEW] {
                    range
                        .clone()
                        .filter(|&row| line_of(rows[row], side).is_some())
                        .for_each(|row| push(&mut items, Item::Single(row, side), row, &[side]));
                }
            } else if is_changed
                || has_note
                || shape.unfolded.contains(&range.start)
                || range.len() <= after + before + 1
            {
                push_whole(&mut items, range);
            } else {
                let hidden = range.start + after..range.end - before;
                push_whole(&mut items, range.start..hidden.start);
                items.push(Item::Fold { rows: hidden.clone(), run: range.start });
                push_whole(&mut items, hidden.end..range.end);
            }
        }
        Self { content, fixed, items, is_split, marks }
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub fn len(&self) -> usize {
        self.items.len()
    }

    /// The row of the text at which an item begins.
    pub fn text_row(&self, index: usize) -> Option<usize> {
        match self.items.get(index)? {
            Item::Fixed(_) => None,
            Item::Pair(row) | Item::Single(row, _) | Item::Note(_, row) => Some(*row),
            Item::Fold { rows, .. } => Some(rows.start),
        }
    }

    /// The indices of the old line and the new line that an item shows.
    pub fn lines_at(&self, index: usize) -> [Option<u32>; 2] {
        match (self.items.get(index), &self.content.text) {
            (Some(&Item::Pair(row)), Some(text)) => [text.rows[row].old, text.rows[row].new],
            (Some(&Item::Single(row, side)), Some(text)) => [OLD, NEW]
                .map(|own| line_of(text.rows[row], own).filter(|_| own == side || !text.rows[row].changed)),
            _ => [None; 2],
        }
    }

    /// The item that shows or hides a line of one side.
    pub fn item_of(&self, side: usize, line: u32) -> Option<usize> {
        let rows = &self.content.text.as_ref()?.rows;
        let row = rows.iter().position(|&row| line_of(row, side) == Some(line))?;
        (0..self.items.len()).find(|&index| match &self.items[index] {
            Item::Fold { rows, .. } => rows.contains(&row),
            _ => self.lines_at(index)[side] == Some(line),
        })
    }

    /// For a note, its index in [`Marks::notes`].
    pub fn note_at(&self, index: usize) -> Option<usize> {
        if let Item::Note(note, _) = self.items.get(index)? { Some(*note) } else { None }
    }

    /// Whether an item is part of a hunk.
    pub fn is_changed(&self, index: usize) -> bool {
        self.text_row(index).zip(self.content.text.as_ref()).is_some_and(|(row, text)| text.rows[row].changed)
    }

    /// For a fold, what to add to [`Shape::unfolded`] to open it.
    pub fn fold_at(&self, index: usize) -> Option<usize> {
        if let Item::Fold { run, .. } = self.items.get(index)? { Some(*run) } else { None }
    }

    pub fn starts_hunk(&self, index: usize) -> bool {
        self.is_changed(index) && (index == 0 || !self.is_changed(index - 1))
    }

    /// Returns the text of an item's lines, for searching and measuring.
    pub fn texts(&self, index: usize) -> Vec<std::borrow::Cow<'_, str>> {
        match (&self.items[index], &self.content.text) {
            (Item::Fixed(row), _) => vec![self.fixed[*row].to_string().into()],
            (Item::Pair(row), Some(text)) => {
                [NEW, OLD].into_iter().filter_map(|side| text_of(text, *row, side)).map(Into::into).collect()
            }
            (Item::Single(row, side), Some(text)) => {
                text_of(text, *row, *side).into_iter().map(Into::into).collect()
            }
            _ => Vec::new(),
        }
    }

    /// The first row that a fold hides and that holds `needle`, or the last if `backwards`.
    pub fn hidden_match(&self, index: usize, needle: &Needle, backwards: bool) -> Option<usize> {
        let (Item::Fold { rows, .. }, Some(text)) = (&self.items[index], &self.content.text) else {
            return None;
        };
        let mut matches =
            rows.clone().filter(|&row| text_of(text, row, NEW).is_some_and(|line| needle.is_in(line)));
        if backwards { matches.next_back() } else { matches.next() }
    }

    /// Returns the column to scroll to in an item: the first search match, or else the first changed word.
    pub fn point_of_interest(&self, index: usize, needle: Option<&Needle>) -> usize {
        let found = |line: &str| Some(code::columns(&line[..needle?.find(line).first()?.start]));
        let changed = || {
            let (row, text) = (self.text_row(index)?, self.content.text.as_ref()?);
            [NEW, OLD].into_iter().find_map(|side| {
                Some(code::columns(&text_of(text, row, side)?[..text.emphasis(row)[side].first()?.start]))
            })
        };
        self.texts(index).iter().find_map(|line| found(line)).or_else(changed).unwrap_or(0)
    }

    /// Returns how many columns of a line's text fit in `width`.
    pub fn stride(&self, width: usize) -> usize {
        // One column stays free, for a wide character at the edge or the mark that the line continues.
        self.cell_width(width).saturating_sub(self.gutter_width() + 1).max(1)
    }

    pub fn height(&self, index: usize, look: Look) -> usize {
        match self.items[index] {
            _ if !look.wrap => 1,
            Item::Fixed(row) => self.fixed[row].clone().wrap(look.width).len(),
            Item::Note(..) => 1,
            _ => self
                .texts(index)
                .iter()
                .map(|line| code::columns(line).div_ceil(self.stride(look.width)))
                .max()
                .unwrap_or(1)
                .max(1),
        }
    }

    /// Renders the rows `part` of an item, each exactly `look.width` wide. `part` must lie within the item's height.
    pub fn rows(&self, index: usize, part: Range<usize>, look: Look) -> Vec<Row> {
        let palette = look.palette;
        let rows = match (&self.items[index], &self.content.text) {
            (Item::Fixed(row), _) => {
                let row = self.fixed[*row].clone().marking(look.needle, palette[Role::Match]);
                if look.wrap { row.wrap(look.width)[part].to_vec() } else { vec![row.split_at(look.pan).1] }
            }
            (Item::Note(note, _), _) => {
                let Note { side, row, .. } = &self.marks.notes[*note];
                let beside = (self.is_split && *side == NEW)
                    .then(|| Row::new().fit(self.cell_width(look.width)).and("│", palette[Role::Border]));
                vec![beside.unwrap_or_default().text(" ".repeat(self.gutter_width() - 2)).then(row.clone())]
            }
            (Item::Fold { rows, .. }, _) => {
                let label = format!("··· {} ···", count(rows.len(), "unchanged line"));
                vec![
                    Row::plain(" ".repeat(look.width.saturating_sub(label.chars().count()) / 2))
                        .and(label, palette[Role::Dim]),
                ]
            }
            (Item::Single(row, side), Some(text)) => self.cells(text, *row, *side, part, look),
            (Item::Pair(row), Some(text)) => {
                let [old, new] = [OLD, NEW].map(|side| self.cells(text, *row, side, part.clone(), look));
                old.into_iter()
                    .zip(new)
                    .map(|(old, new)| old.and("│", palette[Role::Border]).then(new))
                    .collect()
            }
            _ => Vec::new(),
        };
        rows.into_iter().map(|row| row.fit(look.width)).collect()
    }

    fn digits(&self) -> usize {
        self.content
            .text
            .as_ref()
            .map_or(1, |text| text.old.line_count().max(text.new.line_count()).max(10).ilog10() as usize + 1)
    }

    /// Whether rows show both the old and the new line number, as they do in a unified diff with two sides.
    fn has_two_numbers(&self) -> bool {
        !self.is_split
            && self
                .content
                .text
                .as_ref()
                .is_some_and(|text| text.old.line_count() > 0 && text.new.line_count() > 0)
    }

    fn gutter_width(&self) -> usize {
        (self.digits() + 1) * (1 + usize::from(self.has_two_numbers())) + 2
    }

    fn cell_width(&self, width: usize) -> usize {
        if self.is_split { width.saturating_sub(1) / 2 } else { width }
    }

    /// Renders one side of a row: its gutter (line numbers and sign) and its code.
    fn cells(&self, text: &TextDiff, row: usize, side: usize, part: Range<usize>, look: Look) -> Vec<Row> {
        let (pair, palette, width) = (text.rows[row], look.palette, self.cell_width(look.width));
        let Some((number, line)) = line_of(pair, side).zip(text_of(text, row, side)) else {
            return vec![Row::new().fit(width); part.len()];
        };
        let (sign, [ink, ground, word]) = match side {
            _ if !pair.changed => (' ', [palette[Role::Dim], Style::new(), Style::new()]),
            _ if self.marks.moved[side].iter().any(|lines| lines.contains(&number)) => {
                (['<', '>'][side], [palette[Role::Renamed], palette[Role::MovedLine], Style::new()])
            }
            OLD => ('−', [Role::Removed, Role::RemovedLine, Role::RemovedWord].map(|role| palette[role])),
            _ => ('+', [Role::Added, Role::AddedLine, Role::AddedWord].map(|role| palette[role])),
        };
        // If the theme gives a changed line no background colour, colour its text instead, in place of syntax colour.
        let is_inked = pair.changed && ground.bg.is_none();
        let code = Code {
            text: line,
            base: if is_inked { ink } else { Style::new() },
            syntax: look.colours[side].get(number as usize).filter(|_| !is_inked).map_or(&[], |runs| runs),
            emphasis: (text.emphasis(row)[side], word),
            matches: &look.needle.map(|needle| needle.find(line)).unwrap_or_default(),
        };

        let (digits, stride) = (self.digits(), self.stride(look.width));
        let sides = if self.has_two_numbers() { vec![OLD, NEW] } else { vec![side] };
        let label = |shown: usize| {
            line_of(pair, shown)
                .filter(|_| shown == side || !pair.changed)
                .map_or_else(String::new, |line| (line + 1).to_string())
        };
        let numbers: String = sides.into_iter().map(|shown| format!("{:>digits$} ", label(shown))).collect();
        let first = if look.wrap { part.start * stride } else { look.pan };
        let goes_on = !look.wrap && line.len() > first + stride && code::columns(line) > first + stride;
        let finish = |(code, index): (Row, usize)| {
            let gutter = match index {
                0 => format!(
                    "{numbers}{sign}{}",
                    if first > 0 && !look.wrap && !line.is_empty() { '‹' } else { ' ' }
                ),
                _ => " ".repeat(self.gutter_width()),
            };
            let code = if goes_on && code.width() <= stride {
                code.fit(stride).and("›", palette[Role::Dim])
            } else {
                code
            };
            Row::of(gutter, ink).then(code).fit(width).on(ground)
        };
        code.rows(first, stride, part.len(), palette).into_iter().zip(part).map(finish).collect()
    }
}

fn line_of(pair: LinePair, side: usize) -> Option<u32> {
    [pair.old, pair.new][side]
}

fn text_of(text: &TextDiff, row: usize, side: usize) -> Option<&str> {
    line_of(text.rows[row], side).map(|line| [&text.old, &text.new][side].line(line))
}
