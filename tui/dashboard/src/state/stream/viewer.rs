//! The diff of one file in the stream, with its comments, its moved blocks and the authors of its lines.

use std::collections::BTreeSet;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use belay_base::ids::CommentNumber;
use belay_engine::file_history::{Author, Blame};
use belay_themes::{Palette, Role};
use belay_tree::diff::{ContentDiff, Side, TextDiff};
use belay_view::Row;
use belay_view::document::{Document, Marks, NEW, Note, OLD, Shape};
use belay_view::syntax::Colours;

/// A file's diff as a job delivers it.
pub(crate) struct Loaded {
    pub(crate) content: Arc<ContentDiff>,
    pub(crate) comments: Vec<ShownComment>,
}

/// A comment, at its lines in this diff.
pub(crate) struct ShownComment {
    pub(crate) number: CommentNumber,
    pub(crate) side: usize,
    pub(crate) lines: Range<u32>,
    pub(crate) text: String,
    pub(crate) is_outdated: bool,
    pub(crate) is_delivered: bool,
}

/// One end of a moved block.
pub(crate) struct MoveEnd {
    pub(crate) side: usize,
    pub(crate) lines: Range<u32>,
    /// Where the other end is, such as "to app.py:12".
    pub(crate) label: String,
    /// The file and the first line of the other end.
    pub(crate) other: (usize, u32),
}

/// What a row among the lines stands for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Subject {
    /// An index into the file's comments.
    Comment(usize),
    /// The other end of a moved block: its file, its side and its first line.
    Move(usize, usize, u32),
}

/// The settings that decide which items a diff has.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Form {
    pub(crate) split: bool,
    pub(crate) context: usize,
    pub(crate) width: usize,
    pub(crate) recode_with: String,
    /// Counts the changes of theme.
    pub(crate) theme: u32,
}

pub(crate) struct Viewer {
    pub(crate) content: Arc<ContentDiff>,
    pub(crate) comments: Vec<ShownComment>,
    pub(crate) colours: Colours,
    /// Whether all the colours have arrived.
    pub(crate) is_coloured: bool,
    /// The authors of each side's lines, once they have been looked for.
    pub(crate) blame: Option<[Option<Blame>; 2]>,
    pub(crate) document: Document,
    /// What each of the document's notes stands for.
    subjects: Vec<Subject>,
    pub(super) unfolded: BTreeSet<usize>,
}

impl Viewer {
    /// `older` is the viewer that this one replaces. The result must be laid out before it is shown.
    pub(super) fn new(Loaded { content, comments }: Loaded, older: Option<Self>, palette: &Palette) -> Self {
        let is_same = |older: &Self| {
            older.text().zip(content.text.as_ref()).is_some_and(|(old, new)| {
                old.old.text() == new.old.text() && old.new.text() == new.new.text()
            })
        };
        let document = Document::new(Arc::default(), &Shape::default(), Marks::default(), palette);
        match older {
            Some(older) if is_same(&older) => Self { content, comments, document, ..older },
            older => {
                let unfolded = older.map(|older| older.unfolded).unwrap_or_default();
                Self {
                    content,
                    comments,
                    colours: Colours::default(),
                    is_coloured: false,
                    blame: None,
                    document,
                    subjects: Vec::new(),
                    unfolded,
                }
            }
        }
    }

    pub(crate) fn text(&self) -> Option<&TextDiff> {
        self.content.text.as_ref()
    }

    pub(crate) fn side(&self, side: usize) -> Option<&Side> {
        self.text().map(|text| [&text.old, &text.new][side])
    }

    pub(super) fn lay_out(&mut self, form: &Form, moves: &[MoveEnd], palette: &Palette) {
        let (mut marks, mut subjects) = (Marks::default(), Vec::new());
        for end in moves {
            marks.moved[end.side].push(end.lines.clone());
            marks.notes.push(Note {
                side: end.side,
                line: end.lines.start,
                is_above: true,
                row: Row::of(format!("⇅ moved {}", end.label), palette[Role::Renamed]),
            });
            subjects.push(Subject::Move(end.other.0, 1 - end.side, end.other.1));
        }
        let columns = (if form.split { form.width / 2 } else { form.width }).saturating_sub(10);
        for (index, comment) in self.comments.iter().enumerate() {
            let range = (comment.lines.len() > 1)
                .then(|| format!("lines {}-{}", comment.lines.start + 1, comment.lines.end));
            let facts = [
                range.as_deref(),
                Some(if comment.is_delivered { "sent" } else { "not sent yet" }),
                comment.is_outdated.then_some("outdated"),
            ];
            let text = Row::of(belay_view::words::one_line(&comment.text), palette[Role::Changed]);
            let facts = format!("  ({})", Vec::from_iter(facts.into_iter().flatten()).join(", "));
            for row in text.and(facts, palette[Role::Dim]).wrap(columns) {
                marks.notes.push(Note {
                    side: comment.side,
                    line: comment.lines.end - 1,
                    is_above: false,
                    row: Row::of("┃ ", palette[Role::Changed]).then(row),
                });
                subjects.push(Subject::Comment(index));
            }
        }
        let shape = Shape {
            split: form.split,
            context: form.context,
            unfolded: self.unfolded.clone(),
            recode_with: form.recode_with.clone(),
        };
        (self.document, self.subjects) =
            (Document::new(Arc::clone(&self.content), &shape, marks, palette), subjects);
    }

    pub(crate) fn subject_at(&self, item: usize) -> Option<Subject> {
        self.document.note_at(item).map(|note| self.subjects[note])
    }

    /// The side and the index of the line that an item shows, hides or is next to. The new side is preferred.
    pub(crate) fn line_near(&self, item: usize) -> Option<(usize, u32)> {
        let row = self.text()?.rows[self.document.text_row(item)?];
        let lines = Some(self.document.lines_at(item))
            .filter(|lines| *lines != [None; 2])
            .unwrap_or([row.old, row.new]);
        [NEW, OLD].into_iter().find_map(|side| Some((side, lines[side]?)))
    }

    pub(crate) fn author_at(&self, item: usize) -> Option<&Arc<Author>> {
        let lines = self.document.lines_at(item);
        let side = if lines[NEW].is_some() { NEW } else { OLD };
        self.blame.as_ref()?[side].as_ref()?.authors.get(lines[side]? as usize)?.as_ref()
    }

    /// The items of the hunk that is at `item`, or else of the nearest one within `reach` items.
    pub(crate) fn hunk_near(&self, item: usize, reach: usize) -> Option<RangeInclusive<usize>> {
        let is_changed = |item: &usize| self.document.is_changed(*item);
        let inside = (0..=reach)
            .flat_map(|distance| [item + distance, item.saturating_sub(distance)])
            .find(is_changed)?;
        Some((0..=inside).rev().take_while(is_changed).last()?..=(inside..).take_while(is_changed).last()?)
    }

    /// The indices of the removed lines and of the added lines among `items`.
    pub(crate) fn changed_lines(&self, items: RangeInclusive<usize>) -> [BTreeSet<u32>; 2] {
        let changed = items.filter(|&item| self.document.is_changed(item));
        [OLD, NEW].map(|side| changed.clone().filter_map(|item| self.document.lines_at(item)[side]).collect())
    }

    /// The side and the lines that `items` span: those of the new side, unless only removed lines are among them.
    pub(crate) fn lines_of(&self, items: RangeInclusive<usize>) -> Option<(usize, Range<u32>)> {
        [NEW, OLD].into_iter().find_map(|side| {
            let lines = items.clone().filter_map(|item| self.document.lines_at(item)[side]);
            Some((side, lines.clone().min()?..lines.max()? + 1))
        })
    }
}
