//! Stores a step's output. The start and the end are kept, masked and compressed, for as long as the step is kept.

mod relay;

use std::collections::VecDeque;
use std::io::{
    Write, {self},
};

use anstream::adapter::strip_str;
use belay_base::error::{Context, Result};
use belay_base::masking::mask;
use belay_store::Limits;
pub(crate) use relay::Relay;
use rusqlite::{Connection, OptionalExtension};

use crate::sandbox::Sandbox;
use crate::timeline::Command;

const MAX_BYTES: usize = 1 << 20;
const SHARE_OF_STORE: u64 = 20;
/// How many bytes are kept of the start, and of the end. This leaves room for the line that marks the gap.
const HALF: usize = MAX_BYTES / 2 - 32;
/// Extra bytes that are read beyond the kept ones, so that a credential that spans a cut is still recognised.
const MARGIN: usize = 8 << 10;

/// A writer that keeps only the start and the end of its input.
#[derive(Default)]
pub(crate) struct Excerpt {
    start: Vec<u8>,
    end: VecDeque<u8>,
    /// How many bytes were dropped between `start` and `end`.
    skipped: u64,
}

impl Excerpt {
    pub(crate) fn of(text: &str) -> Self {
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

    /// Returns the text with terminal escape codes removed and credentials masked, at most [`MAX_BYTES`] long.
    pub(crate) fn into_text(mut self) -> String {
        let masked = |bytes: &[u8]| mask(&strip_str(&String::from_utf8_lossy(bytes)).to_string());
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

/// Compresses output for the catalog.
pub(crate) fn pack(text: &str) -> Result<Vec<u8>> {
    zstd::bulk::compress(&text.as_bytes()[..text.floor_char_boundary(MAX_BYTES)], 3)
        .doing("compress a step's output")
}

pub(crate) fn unpack(packed: &[u8]) -> Result<String> {
    let bytes = zstd::bulk::decompress(packed, MAX_BYTES).doing("read a step's output")?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Stores a step's output, unless the step has been removed. The oldest outputs are deleted when all outputs together
/// exceed their share of the store.
pub(crate) fn keep(db: &Connection, command: u64, packed: &[u8], limits: Limits) -> Result<()> {
    let sql = "INSERT OR REPLACE INTO outputs SELECT id, ? FROM commands WHERE id = ?";
    db.prepare_cached(sql)?.execute((packed, command))?;
    // Summing the sizes reads every row, so after a small output do it only for every 64th command.
    if packed.len() > 16 << 10 || command.is_multiple_of(64) {
        let sql = "DELETE FROM outputs WHERE command < ?1 AND command IN (SELECT command FROM
                   (SELECT command, sum(length(packed)) OVER (ORDER BY command DESC) AS bytes FROM outputs) WHERE bytes > ?2)";
        db.execute(sql, (command, limits.max_bytes / SHARE_OF_STORE))?;
    }
    Ok(())
}

impl Sandbox {
    /// A step's output, with credentials masked. If the output was over 1 MiB, only its start and its end.
    pub fn output_of(&self, step: &Command) -> Result<Option<String>> {
        self.engine.store.read(|db| {
            let mut query = db.prepare_cached("SELECT packed FROM outputs WHERE command = ?")?;
            match query.query_row([step.id], |row| row.get::<_, Vec<u8>>(0)).optional()? {
                Some(packed) => unpack(&packed).map(Some),
                // The short output of a tool call is stored only in the call's own row.
                None => {
                    let mut query = db.prepare_cached("SELECT output FROM calls WHERE command = ?")?;
                    Ok(query.query_row([step.id], |row| row.get(0)).optional()?.flatten())
                }
            }
        })
    }
}

#[test]
fn a_long_output_keeps_both_ends_and_no_part_of_a_credential_at_a_cut() {
    let line = "password = \"correct-horse-battery\"\n";
    for repeats in [10, 29_000, 100_000] {
        let text = Excerpt::of(&format!("first\n{}last\n", line.repeat(repeats))).into_text();
        assert!(text.starts_with("first\n") && text.ends_with("last\n") && text.len() <= MAX_BYTES);
        assert!(!text.contains("correct") && !text.contains("battery"));
        assert_eq!(text.contains("bytes are left out"), repeats == 100_000);
        assert_eq!(unpack(&pack(&text).unwrap()).unwrap(), text);
    }
}
