//! A line diff, as rows that align the two sides, with the changed words marked.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::time::Instant;

use belay_base::text::Text;
use similar::{Algorithm, DiffTag, capture_diff_slices_deadline};

/// In a block of replaced lines with more possible pairs than this, lines are paired by position. Pairing by similarity
/// has to compare every pair.
const MAX_ALIGNED_PAIRS: usize = 2500;
const MAX_ALIGNED_LINE: usize = 500;
const MIN_LIKENESS: f32 = 0.4;
const MAX_WORD_DIFF_BYTES: usize = 10_000;

/// One version of a text.
#[derive(Debug, Default)]
pub struct Side {
    text: String,
    /// The byte range of each line, without its line ending.
    lines: Vec<Range<u32>>,
    /// The offsets in `text` where the escapes of invalid bytes begin, as in [`Text`].
    escapes: Vec<usize>,
    /// The file's bytes, if they are not those of `text`.
    raw: Option<Vec<u8>>,
}

/// One row of a diff: an old line, a new line or both. Line numbers start at 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinePair {
    pub old: Option<u32>,
    pub new: Option<u32>,
    pub changed: bool,
}

#[derive(Debug)]
#[non_exhaustive]
pub struct TextDiff {
    pub old: Side,
    pub new: Side,
    /// Every line of both sides, in order.
    pub rows: Vec<LinePair>,
    pub added: usize,
    pub removed: usize,
    /// For each row, the byte ranges of the changed words in the old line and in the new line.
    emphasis: HashMap<usize, [Vec<Range<usize>>; 2]>,
}

impl Side {
    pub(super) fn new(Text { string: text, escapes, .. }: Text) -> Self {
        let offset = |line: &str| (line.as_ptr() as usize - text.as_ptr() as usize) as u32;
        let lines = text.lines().map(|line| offset(line)..offset(line) + line.len() as u32).collect();
        Self { text, lines, escapes, raw: None }
    }

    /// Records the bytes that the text was decoded from.
    pub(super) fn decoded_from(self, bytes: Vec<u8>) -> Self {
        Self { raw: (bytes != self.text.as_bytes()).then_some(bytes), ..self }
    }

    /// The file's bytes, in its own encoding.
    pub fn bytes(&self) -> &[u8] {
        self.raw.as_deref().unwrap_or(self.text.as_bytes())
    }

    /// Returns the key by which each line is compared. A key includes the positions of escapes, so that an invalid byte
    /// differs from literal text that looks like its escape.
    fn keys(&self, ignore_whitespace: bool) -> Vec<(Cow<'_, str>, Vec<usize>)> {
        let key = |range: &Range<u32>| {
            let [start, end] = [range.start as usize, range.end as usize];
            let [first, last] = [start, end].map(|edge| self.escapes.partition_point(|&at| at < edge));
            let escapes =
                self.escapes[first..last].iter().map(|at| if ignore_whitespace { 0 } else { at - start });
            let line = &self.text[start..end];
            (
                if ignore_whitespace { line.split_whitespace().collect() } else { line.into() },
                escapes.collect(),
            )
        };
        self.lines.iter().map(key).collect()
    }

    pub fn line(&self, number: u32) -> &str {
        self.lines
            .get(number as usize)
            .map_or("", |range| &self.text[range.start as usize..range.end as usize])
    }

    pub fn line_count(&self) -> u32 {
        self.lines.len() as u32
    }

    /// Names the style of line endings. `None` if no line has an ending.
    pub(super) fn line_endings(&self) -> Option<&'static str> {
        match (self.text.matches('\n').count(), self.text.matches("\r\n").count()) {
            (0, _) => None,
            (_, 0) => Some("LF"),
            (all, crlf) if all == crlf => Some("CRLF"),
            _ => Some("mixed"),
        }
    }

    pub(super) fn lacks_final_newline(&self) -> bool {
        !self.text.is_empty() && !self.text.ends_with('\n')
    }

    pub fn text(&self) -> &str {
        &self.text
    }
}

impl TextDiff {
    /// Compares two texts. If the deadline passes, the result is less precise but still correct.
    pub(super) fn new(old: Side, new: Side, ignore_whitespace: bool, deadline: Instant) -> Self {
        let keys = [&old, &new].map(|side| side.keys(ignore_whitespace));
        let operations =
            capture_diff_slices_deadline(Algorithm::Patience, &keys[0], &keys[1], Some(deadline));
        drop(keys);
        let mut diff = Self { old, new, rows: Vec::new(), added: 0, removed: 0, emphasis: HashMap::new() };
        for operation in operations {
            let (tag, old, new) = operation.as_tag_tuple();
            let (old, new) = (old.start as u32..old.end as u32, new.start as u32..new.end as u32);
            if tag == DiffTag::Equal {
                diff.rows.extend(old.zip(new).map(|(old, new)| LinePair {
                    old: Some(old),
                    new: Some(new),
                    changed: false,
                }));
                continue;
            }
            diff.removed += old.len();
            diff.added += new.len();
            let (mut next_old, mut next_new) = (old.start, new.start);
            for (a, b) in diff.anchors(old.clone(), new.clone(), deadline) {
                diff.push_changed(next_old..a, next_new..b, deadline);
                diff.push_changed(a..a + 1, b..b + 1, deadline);
                (next_old, next_new) = (a + 1, b + 1);
            }
            diff.push_changed(next_old..old.end, next_new..new.end, deadline);
        }
        diff
    }

    /// The changed bytes of a row's old line, and of its new one. Empty where the lines have little in common.
    pub fn emphasis(&self, row: usize) -> [&[Range<usize>]; 2] {
        self.emphasis.get(&row).map_or([&[], &[]], |[old, new]| [old, new])
    }

    fn push_changed(&mut self, mut old: Range<u32>, mut new: Range<u32>, deadline: Instant) {
        while !old.is_empty() || !new.is_empty() {
            let pair = LinePair { old: old.next(), new: new.next(), changed: true };
            if let Some(marks) = pair
                .old
                .zip(pair.new)
                .and_then(|(a, b)| changed_words(self.old.line(a), self.new.line(b), deadline))
            {
                self.emphasis.insert(self.rows.len(), marks);
            }
            self.rows.push(pair);
        }
    }

    /// Finds the old and new lines in a replaced block that are edits of each other. Returns the pairing with the
    /// highest total similarity that keeps the lines in order.
    fn anchors(&self, old: Range<u32>, new: Range<u32>, deadline: Instant) -> Vec<(u32, u32)> {
        if !(2..=MAX_ALIGNED_PAIRS).contains(&(old.len() * new.len())) || Instant::now() > deadline {
            return Vec::new();
        }
        fn vocabulary(side: &Side, lines: Range<u32>) -> Vec<HashSet<&str>> {
            let start =
                |number| &side.line(number)[..side.line(number).floor_char_boundary(MAX_ALIGNED_LINE)];
            lines
                .map(|number| words(start(number)).filter(|word| !word.trim().is_empty()).collect())
                .collect()
        }
        let (a, b) = (vocabulary(&self.old, old.clone()), vocabulary(&self.new, new.clone()));
        let likeness = |i: usize, j: usize| {
            2.0 * a[i].intersection(&b[j]).count() as f32 / (a[i].len() + b[j].len()).max(1) as f32
        };
        let mut best = vec![vec![0.0_f32; b.len() + 1]; a.len() + 1];
        for i in (0..a.len()).rev() {
            for j in (0..b.len()).rev() {
                let paired = Some(likeness(i, j))
                    .filter(|&score| score >= MIN_LIKENESS)
                    .map_or(0.0, |score| score + best[i + 1][j + 1]);
                best[i][j] = paired.max(best[i + 1][j]).max(best[i][j + 1]);
            }
        }
        let (mut i, mut j, mut anchors) = (0, 0, Vec::new());
        while best[i][j] > 0.0 {
            if best[i][j] <= best[i + 1][j] {
                i += 1;
            } else if best[i][j] <= best[i][j + 1] {
                j += 1;
            } else {
                anchors.push((old.start + i as u32, new.start + j as u32));
                (i, j) = (i + 1, j + 1);
            }
        }
        anchors
    }
}

/// Splits a line into runs of word characters and single other characters.
fn words(mut line: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let first = line.chars().next()?;
        let end =
            if is_word(first) { line.find(|c| !is_word(c)).unwrap_or(line.len()) } else { first.len_utf8() };
        let word;
        (word, line) = line.split_at(end);
        Some(word)
    })
}

fn is_word(c: char) -> bool {
    // Exclude scripts that use no spaces, such as Chinese, where a whole line would become one word.
    c == '_' || (c.is_alphanumeric() && c < '\u{2e80}')
}

fn changed_words(old: &str, new: &str, deadline: Instant) -> Option<[Vec<Range<usize>>; 2]> {
    // Removing the common prefix and suffix first keeps a small change in a huge line cheap.
    let start: usize =
        words(old).zip(words(new)).take_while(|(a, b)| a == b).map(|(word, _)| word.len()).sum();
    let common = old[start..].chars().rev().zip(new[start..].chars().rev()).take_while(|(a, b)| a == b);
    let end =
        old[old.len() - common.map(|(c, _)| c.len_utf8()).sum::<usize>()..].trim_start_matches(is_word).len();
    let middles = [old, new].map(|line| &line[start..line.len() - end]);

    let mut marks = [Vec::<Range<usize>>::new(), Vec::new()];
    if middles.iter().any(|middle| middle.len() > MAX_WORD_DIFF_BYTES) || Instant::now() > deadline {
        marks = middles.map(|middle| std::iter::once(start..start + middle.len()).collect());
    } else {
        let tokens = middles.map(|middle| words(middle).collect::<Vec<_>>());
        let mut offsets = [start; 2];
        for operation in
            capture_diff_slices_deadline(Algorithm::Myers, &tokens[0], &tokens[1], Some(deadline))
        {
            for (side, range) in [operation.old_range(), operation.new_range()].into_iter().enumerate() {
                let from = offsets[side];
                offsets[side] += tokens[side][range].iter().map(|word| word.len()).sum::<usize>();
                match marks[side].last_mut() {
                    _ if operation.tag() == DiffTag::Equal || from == offsets[side] => {}
                    // A single space or dot between two changed words is marked too, which is easier to read.
                    Some(last) if matches!(&[old, new][side][last.end..from], "" | " " | ".") => {
                        last.end = offsets[side]
                    }
                    _ => marks[side].push(from..offsets[side]),
                }
            }
        }
    }
    let kept = |side: usize, line: &str| {
        line.trim_start().len().saturating_sub(marks[side].iter().map(Range::len).sum())
    };
    let shorter = old.trim_start().len().min(new.trim_start().len());
    (kept(0, old).max(kept(1, new)) * 4 >= shorter).then_some(marks)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;

    use super::*;

    fn diff(old: impl AsRef<[u8]>, new: impl AsRef<[u8]>) -> TextDiff {
        TextDiff::new(
            Side::new(Text::of(old.as_ref())),
            Side::new(Text::of(new.as_ref())),
            false,
            Instant::now() + Duration::from_secs(60),
        )
    }

    fn emphasised(diff: &TextDiff, row: usize) -> Vec<&str> {
        diff.emphasis(row)[1]
            .iter()
            .map(|range| &diff.new.line(diff.rows[row].new.unwrap())[range.clone()])
            .collect()
    }

    #[test]
    fn an_edited_line_faces_its_old_self_and_only_its_changed_words_are_marked() {
        let diff =
            diff("a\nconnect(host, retries=3)\nz\n", "a\n# try harder\nconnect(primary, retries=30)\nz\n");
        let rows: Vec<_> = diff.rows.iter().map(|row| (row.old, row.new)).collect();
        assert_eq!(rows, [(Some(0), Some(0)), (None, Some(1)), (Some(1), Some(2)), (Some(2), Some(3))]);
        assert_eq!(emphasised(&diff, 2), ["primary", "30"]);
    }

    #[test]
    fn lines_are_compared_as_bytes() {
        let diff = diff(b"same \xe9\na \xe9\nb \xe9\n", b"same \xe9\na \xe8\nb \\xE9\n");
        assert_eq!(Vec::from_iter(diff.rows.iter().map(|row| row.changed)), [false, true, true]);
    }

    #[test]
    fn the_last_word_of_a_huge_line_is_marked() {
        let start = "word ".repeat(400_000);
        assert_eq!(emphasised(&diff(format!("{start}old"), format!("{start}new")), 0), ["new"]);
    }

    proptest! {
        #[test]
        fn rows_hold_every_line_once_and_in_order(old in "([ab é日]{0,6}\n){0,12}", new in "([ab é日]{0,6}\n){0,12}") {
            let diff = diff(&old, &new);
            prop_assert!(diff.rows.iter().filter_map(|row| row.old).eq(0..diff.old.line_count()));
            prop_assert!(diff.rows.iter().filter_map(|row| row.new).eq(0..diff.new.line_count()));
            for (index, row) in diff.rows.iter().enumerate() {
                let lines = [row.old.map(|line| diff.old.line(line)), row.new.map(|line| diff.new.line(line))];
                prop_assert!(row.changed || lines[0] == lines[1]);
                for (line, marks) in lines.into_iter().zip(diff.emphasis(index)) {
                    prop_assert!(marks.iter().all(|range| line.unwrap().get(range.clone()).is_some()));
                }
            }
        }
    }
}
