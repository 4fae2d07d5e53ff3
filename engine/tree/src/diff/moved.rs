//! Finds blocks of lines that a diff removes in one place and adds in another, in the same file or in another one.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use super::TextDiff;

/// A smaller block is likely to be a coincidence, such as two closing brackets.
const MIN_LINES: usize = 3;
const MIN_LETTERS: u32 = 20;
/// How many places of a very common line are tried as the start of a block.
const MAX_CANDIDATES: usize = 50;

/// The old place and the new place of a block: the caller's number for each file, and the indices of the lines.
#[derive(Clone, Debug, PartialEq)]
pub struct Move(pub [(usize, Range<u32>); 2]);

#[derive(Clone, Copy)]
struct Line {
    file: u32,
    hunk: u32,
    index: u32,
    letters: u32,
    /// A hash of the line without its indentation.
    hash: u64,
}

/// Collects the removed lines and the added lines of a diff's files.
#[derive(Default)]
pub struct MoveFinder {
    sides: [Vec<Line>; 2],
    hunks: u32,
    hasher: RandomState,
}

impl MoveFinder {
    pub fn add(&mut self, file: usize, diff: &TextDiff) {
        for hunk in diff.rows.chunk_by(|a, b| a.changed == b.changed).filter(|rows| rows[0].changed) {
            self.hunks += 1;
            for (side, text) in [&diff.old, &diff.new].into_iter().enumerate() {
                self.sides[side].extend(hunk.iter().filter_map(|row| [row.old, row.new][side]).map(
                    |index| {
                        let line = text.line(index).trim();
                        let letters =
                            line.chars().filter(|c| c.is_alphanumeric()).take(MIN_LETTERS as usize).count()
                                as u32;
                        Line {
                            file: file as u32,
                            hunk: self.hunks,
                            index,
                            letters,
                            hash: self.hasher.hash_one(line),
                        }
                    },
                ));
            }
        }
    }

    pub fn lines(&self) -> usize {
        self.sides[0].len() + self.sides[1].len()
    }

    pub fn finish(self) -> Vec<Move> {
        let ([removed, added], mut moves) = (&self.sides, Vec::new());
        let mut places = HashMap::<u64, Vec<usize>>::from_iter(
            removed.iter().filter(|line| line.letters > 0).map(|line| (line.hash, Vec::new())),
        );
        for (place, line) in added.iter().enumerate() {
            places
                .get_mut(&line.hash)
                .into_iter()
                .filter(|own| own.len() < MAX_CANDIDATES)
                .for_each(|own| own.push(place));
        }
        let (mut is_taken, mut from) = (vec![false; added.len()], 0);
        while let Some(first) = removed.get(from) {
            let length = |to: usize| {
                let is_same = |(offset, (old, new)): &(usize, (&Line, &Line))| {
                    old.hash == new.hash
                        && (old.hunk, new.hunk) == (first.hunk, added[to].hunk)
                        && !is_taken[to + offset]
                };
                removed[from..].iter().zip(&added[to..]).enumerate().take_while(is_same).count()
            };
            // Lines that stay in their hunk were only indented.
            let candidates =
                places.get(&first.hash).into_iter().flatten().filter(|&&to| added[to].hunk != first.hunk);
            let is_block = |&(length, _): &(usize, usize)| {
                length >= MIN_LINES
                    && removed[from..from + length].iter().map(|line| line.letters).sum::<u32>()
                        >= MIN_LETTERS
            };
            let Some((length, to)) = candidates.map(|&to| (length(to), to)).max().filter(is_block) else {
                from += 1;
                continue;
            };
            is_taken[to..to + length].fill(true);
            moves.push(Move(
                [first, &added[to]].map(|line| (line.file as usize, line.index..line.index + length as u32)),
            ));
            from += length;
        }
        moves
    }
}

#[test]
fn a_block_is_found_in_another_file_but_not_where_it_was_only_indented() {
    let block = "def total(lines):\n    amount = subtotal(lines)\n    return amount\n";
    let moves = |files: &[[&str; 2]]| {
        let mut finder = MoveFinder::default();
        for (file, sides) in files.iter().enumerate() {
            let content =
                super::ContentDiff::of_converted("", sides.map(|text| Some(text.into())), Default::default());
            finder.add(file, &content.text.unwrap());
        }
        finder.finish()
    };
    let indented = String::from_iter(block.lines().map(|line| format!("  {line}\n")));
    assert_eq!(
        moves(&[[&format!("a\n{block}"), "a\n"], ["b\n", &format!("b\nc\n{indented}")]]),
        [Move([(0, 1..4), (1, 2..5)])]
    );
    assert_eq!(moves(&[[block, &indented]]), []);
    assert_eq!(moves(&[["x\n}\n}\n", ""], ["", "x\n}\n}\n"]]), []);
}
