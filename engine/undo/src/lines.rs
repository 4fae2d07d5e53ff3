//! Taking back some of the lines of a diff. They may belong to any step, to several, or to none.

use std::collections::BTreeSet;
use std::sync::Arc;

use belay_base::error::{Error, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::path::TreePath;
use belay_history::view::Moment;
use belay_tree::diff::TextDiff;
use bstr::ByteSlice;

use crate::merge::{Clash, Merged, Scope, byte_order_mark, lines, newline_of, reverse_noting};

/// An edit to one file, which is merged with whatever has changed in the file since it was shown.
#[derive(Clone, Debug, PartialEq)]
pub struct LineEdit {
    pub path: TreePath,
    /// The checkpoint of the diff's old side.
    pub from: CheckpointNumber,
    /// The moment of the diff's new side.
    pub to: Moment,
    /// The file as the user saw it, on the diff's new side.
    shown: Arc<[u8]>,
    /// The same, with the picked lines taken back.
    wanted: Arc<[u8]>,
    /// The bytes that end the file's lines.
    ending: Vec<u8>,
    /// The removed lines that come back, and the added lines that go.
    pub picked: [Vec<String>; 2],
    /// The number on the new side of the first line that changes.
    pub line: u32,
    /// Whether the file is removed if none of its lines is left.
    pub(crate) removes_empty_file: bool,
}

impl LineEdit {
    /// `picked` has the indices of the removed lines to bring back, and of the added lines to remove.
    pub fn new(
        path: TreePath,
        (from, to): (CheckpointNumber, Moment),
        diff: &TextDiff,
        picked: &[BTreeSet<u32>; 2],
    ) -> Result<Self> {
        let [old, new] = [&diff.old, &diff.new].map(|side| side.bytes());
        let mark = byte_order_mark(if new.is_empty() { old } else { new });
        let newline = newline_of(if new.is_empty() { old } else { new });
        let Some(newline) = newline.filter(|own| old.is_empty() || newline_of(old) == Some(own)) else {
            return Err(Error::usage(format!(
                "{path} has changed its encoding, so its lines cannot be mixed"
            ))
            .with_hint("take back the whole file"));
        };
        let [old_lines, new_lines] =
            [old, new].map(|text| lines(&text[byte_order_mark(text).len()..], newline));
        let crlf = [&newline.replace("\n", "\r")[..], newline].concat();
        let ending_of = |all: &[&[u8]]| {
            all.first()
                .filter(|line| line.ends_with(newline))
                .map(|line| if line.ends_with(&crlf) { &crlf[..] } else { newline })
        };
        let ending = ending_of(&new_lines).or(ending_of(&old_lines)).unwrap_or(newline);
        // A line that comes back into a file whose line endings were converted gets the new ending.
        let replaced_ending = ending_of(&old_lines).filter(|&own| own != ending);
        let (mut kept, mut passed, mut first) = (Vec::<Vec<u8>>::new(), 0, None);
        // Whether the result ends in the last line of the old side, and not in that of the new side.
        let mut ends_as_before = false;
        for row in &diff.rows {
            let [returning, leaving] = [(row.old, &picked[0]), (row.new, &picked[1])]
                .map(|(line, picked)| line.filter(|line| row.changed && picked.contains(line)));
            first = first.or(returning.or(leaving).map(|_| passed + 1));
            passed += u32::from(row.new.is_some());
            let is_last =
                |line: Option<u32>, all: &[&[u8]]| line.is_some_and(|line| line as usize + 1 == all.len());
            ends_as_before = match row.new.filter(|_| leaving.is_none()) {
                Some(_) => !row.changed && is_last(row.old, &old_lines) && !is_last(row.new, &new_lines),
                None => returning.map_or(ends_as_before, |_| is_last(returning, &old_lines)),
            };
            kept.extend(returning.and_then(|line| old_lines.get(line as usize)).map(|line| {
                replaced_ending
                    .and_then(|own| line.strip_suffix(own))
                    .map_or_else(|| line.to_vec(), |bare| [bare, ending].concat())
            }));
            kept.extend(
                row.new
                    .filter(|_| leaving.is_none())
                    .and_then(|line| new_lines.get(line as usize))
                    .map(|line| line.to_vec()),
            );
        }
        kept.iter_mut().filter(|line| !line.ends_with(newline)).for_each(|line| line.extend(ending));
        let wanted = Ended::of(&[mark, &kept.concat()].concat(), ending)
            .bytes(Ended::of(if ends_as_before { old } else { new }, ending).was_open);
        let texts = |side: usize| {
            picked[side].iter().map(|&line| [&diff.old, &diff.new][side].line(line).to_owned()).collect()
        };
        let line = first.ok_or_else(|| Error::usage("none of these lines has changed"))?;
        Ok(Self {
            path,
            from,
            to,
            shown: new.into(),
            wanted: wanted.into(),
            ending: ending.to_vec(),
            picked: [texts(0), texts(1)],
            line,
            removes_empty_file: false,
        })
    }

    /// The same edit, for a file that the diff adds. Such a file goes with its last line.
    #[must_use]
    pub fn in_added_file(self) -> Self {
        Self { removes_empty_file: true, ..self }
    }

    /// Makes the edit in `live`. Whether the last line has an ending is merged by itself, so it is never a conflict.
    pub(crate) fn merge_into(&self, live: &[u8], clashes: &mut Vec<Clash>) -> Merged {
        let [wanted, shown, live] =
            [&self.wanted, &self.shown, live].map(|text| Ended::of(text, &self.ending));
        let is_open = if wanted.was_open == shown.was_open { live.was_open } else { wanted.was_open };
        let finish = |text: Vec<u8>| Ended::of(&text, &self.ending).bytes(is_open);
        match reverse_noting([&wanted.text, &shown.text, &live.text], Scope::PickedLines, clashes) {
            Merged::Clean(text) => Merged::Clean(finish(text)),
            Merged::Conflict(text) => Merged::Conflict(finish(text)),
            other => other,
        }
    }

    /// Says what is taken back, such as "2 lines at app.py:12".
    pub fn describe(&self) -> String {
        format!(
            "{} at {}:{}",
            belay_base::words::count(self.picked[0].len().max(self.picked[1].len()), "line"),
            self.path,
            self.line
        )
    }
}

/// A text whose last line has an ending.
struct Ended<'a> {
    text: Vec<u8>,
    ending: &'a [u8],
    /// Whether that ending had to be added.
    was_open: bool,
}

impl<'a> Ended<'a> {
    fn of(text: &[u8], ending: &'a [u8]) -> Self {
        let was_open =
            text != byte_order_mark(text) && newline_of(text).is_some_and(|newline| !text.ends_with(newline));
        Self { text: [text, if was_open { ending } else { &[] }].concat(), ending, was_open }
    }

    /// The text, without its last ending if it is to be `open`.
    fn bytes(self, open: bool) -> Vec<u8> {
        self.text.strip_suffix(self.ending).filter(|_| open).unwrap_or(&self.text).to_vec()
    }
}

#[cfg(test)]
mod tests {
    use belay_tree::diff::{ContentDiff, DiffOptions};

    use super::*;

    fn taken_back([old, new, live]: [&[u8]; 3], picked: [&[u32]; 2]) -> Merged {
        let diff =
            ContentDiff::of_converted("", [Some(old.to_vec()), Some(new.to_vec())], DiffOptions::default());
        let picked = picked.map(|lines| lines.iter().copied().collect());
        let edit = LineEdit::new(
            TreePath::default(),
            (CheckpointNumber::FIRST, Moment::Now),
            &diff.text.unwrap(),
            &picked,
        )
        .unwrap();
        edit.merge_into(live, &mut Vec::new())
    }

    #[test]
    fn picked_lines_go_back_alone_however_the_file_was_saved() {
        let plain = |words: &str| words.replace(' ', "\n").into_bytes();
        let crlf = |words: &str| format!("\u{feff}{}", words.replace(' ', "\r\n")).into_bytes();
        let latin =
            |words: &str| words.replace('a', "\u{e9}").replace(' ', "\n").chars().map(|c| c as u8).collect();
        let wide = |words: &str| {
            format!("\u{feff}{}", words.replace(' ', "\r\n"))
                .encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect()
        };
        for encode in [&plain as &dyn Fn(&str) -> Vec<u8>, &crlf, &latin, &wide] {
            for (versions, picked, expected) in [
                (["a b", "x y a b", "x y a b"], [&[][..], &[0][..]], "y a b"),
                (["a b", "a x y b", "a y b"], [&[], &[2]], "a b"),
                (["a b", "a x y b", "a y b"], [&[], &[1]], "a y b"),
                (["a b c d", "a d", "0 a d"], [&[2], &[]], "0 a c d"),
                (["a b", "a x", "a x"], [&[1], &[]], "a b x"),
                (["a b", "a x", "a x"], [&[1], &[1]], "a b"),
                (["a b", "a b x y", "a b x y"], [&[], &[2, 3]], "a b"),
                (["a b", "a b x y", "a b x"], [&[], &[2]], "a b"),
                (["a b", "a b x ", "a b x "], [&[], &[2]], "a b"),
                (["a b ", "a x", "a x"], [&[1], &[1]], "a b "),
            ] {
                let versions = versions.map(encode);
                assert_eq!(
                    taken_back(versions.each_ref().map(Vec::as_slice), picked),
                    Merged::Clean(encode(expected)),
                    "{expected}"
                );
            }
        }
    }

    #[test]
    fn a_line_comes_back_with_the_files_new_ending_and_an_edited_one_conflicts() {
        assert_eq!(
            taken_back([b"a\nb\n", b"a\r\n", b"a\r\n"], [&[1], &[]]),
            Merged::Clean(b"a\r\nb\r\n".to_vec())
        );
        assert_eq!(taken_back([b"a\n", b"x\n", b"y\n"], [&[0], &[0]]), Merged::Conflict(b"a\n".to_vec()));
    }
}
