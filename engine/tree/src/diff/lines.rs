//! Finds the lines of one version of a text in another version, as git does.

use std::hash::Hash;
use std::ops::Range;

use gix_imara_diff::{Algorithm, Diff, InternedInput};

/// The places where two versions differ, each as the indices of the old lines and of the new lines.
pub struct LineMap(Vec<[Range<u32>; 2]>);

impl LineMap {
    /// Compares two texts. Where a change could be in several places, indentation decides.
    pub fn of_texts(old: &str, new: &str) -> Self {
        let input = InternedInput::new(old, new);
        let mut diff = Diff::compute(Algorithm::Myers, &input);
        diff.postprocess_lines(&input);
        Self::of(&diff)
    }

    /// Compares two lists that have one key for each line.
    pub fn of_keys<Key: Copy + Eq + Hash + Default>(old: &[Key], new: &[Key]) -> Self {
        let mut input = InternedInput::default();
        input.update_before(old.iter().copied());
        input.update_after(new.iter().copied());
        let mut diff = Diff::compute(Algorithm::Myers, &input);
        diff.postprocess_no_heuristic(&input);
        Self::of(&diff)
    }

    fn of(diff: &Diff) -> Self {
        Self(diff.hunks().map(|hunk| [hunk.before, hunk.after]).collect())
    }

    /// The index of an old line in the new version. If the line is gone, the error holds the lines in its place.
    pub fn forward(&self, line: u32) -> Result<u32, Range<u32>> {
        self.find(line, [0, 1])
    }

    /// The index of a new line in the old version, if it was there.
    pub fn backward(&self, line: u32) -> Option<u32> {
        self.find(line, [1, 0]).ok()
    }

    fn find(&self, line: u32, [from, to]: [usize; 2]) -> Result<u32, Range<u32>> {
        match self.0[..self.0.partition_point(|hunk| hunk[from].start <= line)].last() {
            None => Ok(line),
            Some(hunk) if line < hunk[from].end => Err(hunk[to].clone()),
            Some(hunk) => Ok(hunk[to].end + (line - hunk[from].end)),
        }
    }
}

#[test]
fn lines_are_found_in_both_directions() {
    let map = LineMap::of_texts("a\nb\nc\nd\n", "0\na\nB\nB\nd\n");
    assert_eq!([0, 1, 3].map(|line| map.forward(line)), [Ok(1), Err(2..4), Ok(4)]);
    assert_eq!([0, 1, 2, 4].map(|line| map.backward(line)), [None, Some(0), None, Some(3)]);
}
