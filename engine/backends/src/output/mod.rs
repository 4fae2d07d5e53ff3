//! Collects what a program prints. Only the start and the end are kept, with credentials masked.

mod relay;

use std::collections::VecDeque;
use std::io;
use std::io::Write;

use belay_base::escapes;
use belay_base::masking::mask;
pub use relay::Relay;

const MAX_BYTES: usize = belay_catalog::PackedOutput::MAX_BYTES;
/// How many bytes are kept of the start, and of the end. This leaves room for the line that marks the gap.
const HALF: usize = MAX_BYTES / 2 - 32;
/// Extra bytes that are read beyond the kept ones, so that a credential that spans a cut is still recognised.
const MARGIN: usize = 8 << 10;

/// A writer that keeps only the start and the end of its input.
#[derive(Clone, Default)]
pub struct Excerpt {
    start: Vec<u8>,
    end: VecDeque<u8>,
    /// How many bytes were dropped between `start` and `end`.
    skipped: u64,
}

impl Excerpt {
    pub fn of(text: &str) -> Self {
        let mut excerpt = Self::default();
        excerpt.add(text.as_bytes());
        excerpt
    }

    fn add(&mut self, bytes: &[u8]) {
        let (start, rest) = bytes.split_at(bytes.len().min(HALF + MARGIN - self.start.len()));
        self.start.extend(start);
        self.end.extend(rest);
        self.skipped += self.end.drain(..self.end.len().saturating_sub(HALF + MARGIN)).len() as u64;
    }

    /// How many bytes have been written.
    pub fn written(&self) -> u64 {
        (self.start.len() + self.end.len()) as u64 + self.skipped
    }

    /// Drops the last line if it is unfinished. It may end in part of a credential, which would not be recognised.
    pub fn drop_unfinished_line(&mut self) {
        let whole = |last: Option<usize>| last.map_or(0, |at| at + 1);
        self.end.truncate(whole(self.end.iter().rposition(|byte| b"\r\n".contains(byte))));
        if self.end.is_empty() {
            self.start.truncate(whole(self.start.iter().rposition(|byte| b"\r\n".contains(byte))));
        }
    }

    /// Returns the text with credentials masked, at most [`MAX_BYTES`] long. `hide` masks the credentials that only the
    /// caller can recognise.
    pub fn into_text(mut self, hide: impl Fn(String) -> String) -> String {
        let masked =
            |bytes: &[u8]| escapes::masked(&String::from_utf8_lossy(bytes), |text| hide(mask(&text)));
        let parts = match self.skipped {
            0 => vec![masked(&[&self.start[..], self.end.make_contiguous()].concat())],
            _ => vec![masked(&self.start), masked(self.end.make_contiguous())],
        };
        match &parts[..] {
            [whole] if whole.len() <= MAX_BYTES => whole.clone(),
            _ => {
                let (first, last) = (&parts[0], &parts[parts.len() - 1]);
                let kept = |text: &str| HALF.min(text.len().saturating_sub(MARGIN));
                let start = &first[..first.floor_char_boundary(kept(first))];
                let end = &last[last.ceil_char_boundary(last.len() - kept(last))..];
                let left_out = self.skipped + (parts.concat().len() - start.len() - end.len()) as u64;
                format!("{start}\n[{left_out} bytes are left out]\n{end}")
            }
        }
    }
}

impl Write for Excerpt {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.add(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_long_output_keeps_both_ends_and_no_part_of_a_credential_at_a_cut() {
    let line = "password = \"correct-horse-battery\"\n";
    for repeats in [10, 29_000, 100_000] {
        let text = Excerpt::of(&format!("first\n{}last\n", line.repeat(repeats))).into_text(|text| text);
        assert!(text.starts_with("first\n") && text.ends_with("last\n") && text.len() <= MAX_BYTES);
        assert!(!text.contains("correct") && !text.contains("battery"));
        assert_eq!(text.contains("bytes are left out"), repeats == 100_000);
    }
}
