//! Taking back some of the lines of a diff. They may belong to any step, to several, or to none.

use std::collections::BTreeSet;
use std::sync::Arc;

use belay_base::error::{Error, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::path::TreePath;
use belay_tree::diff::TextDiff;
use bstr::ByteSlice;

use crate::merge::{byte_order_mark, lines, newline_of};

/// An edit to one file, which is merged with whatever has changed in the file since it was shown.
#[derive(Clone, Debug, PartialEq)]
pub struct LineEdit {
    pub path: TreePath,
    /// The checkpoint of the diff's old side.
    pub from: CheckpointNumber,
    /// The file as the user saw it, on the diff's new side.
    pub(crate) shown: Arc<[u8]>,
    /// The same, with the picked lines taken back.
    pub(crate) wanted: Arc<[u8]>,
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
        from: CheckpointNumber,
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
        for row in &diff.rows {
            let [returning, leaving] = [(row.old, &picked[0]), (row.new, &picked[1])]
                .map(|(line, picked)| line.filter(|line| row.changed && picked.contains(line)));
            first = first.or(returning.or(leaving).map(|_| passed + 1));
            passed += u32::from(row.new.is_some());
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
        // What was the last line may have no ending.
        kept.iter_mut()
            .rev()
            .skip(1)
            .filter(|line| !line.ends_with(newline))
            .for_each(|line| line.extend(ending));
        let texts = |side: usize| {
            picked[side].iter().map(|&line| [&diff.old, &diff.new][side].line(line).to_owned()).collect()
        };
        let line = first.ok_or_else(|| Error::usage("none of these lines has changed"))?;
        Ok(Self {
            path,
            from,
            shown: new.into(),
            wanted: [mark, &kept.concat()].concat().into(),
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

#[cfg(test)]
mod tests {
    use belay_tree::diff::{ContentDiff, DiffOptions};

    use super::*;
    use crate::merge::{Merged, Scope, reverse_noting};

    fn taken_back([old, new, live]: [&[u8]; 3], picked: [&[u32]; 2]) -> Merged {
        let diff =
            ContentDiff::of_converted("", [Some(old.to_vec()), Some(new.to_vec())], DiffOptions::default());
        let picked = picked.map(|lines| lines.iter().copied().collect());
        let edit = LineEdit::new(TreePath::default(), CheckpointNumber::FIRST, &diff.text.unwrap(), &picked)
            .unwrap();
        reverse_noting([&edit.wanted, &edit.shown, live], Scope::PickedLines, &mut Vec::new())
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
