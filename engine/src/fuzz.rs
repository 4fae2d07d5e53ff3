//! Fuzz targets: one for each parser of untrusted input.
//!
//! `tests/fuzz` runs the targets under libFuzzer. A unit test replays `tests/fixtures/fuzz`, which has the seeds and
//! every input that once made a target fail.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use belay_store::Limits;
use belay_tree::packages;

use crate::engine::{Engine, Host};
use crate::{agents, archive, machine, review};

/// A fuzz target returns whether the input was understood. It must not panic or hang on any input.
pub(crate) type Target = fn(&[u8]) -> bool;

const TARGETS: [(&str, Target); 7] = [
    ("ext4", machine::ext4::fuzz::run),
    ("channel", machine::network::fuzz::run),
    ("fuse", machine::mount::fuzz::run),
    ("archive", archive::fuzz::run),
    ("packages", |input| with_engine(|engine, _| packages::fuzz::run(&engine.store, input))),
    ("transcript", review::fuzz::run),
    ("hook", agents::fuzz::run),
];
/// How many inputs share one store. A store slows down as it fills, but creating one costs more than running an input.
const USES: u32 = 40;

#[cfg(fuzzing)]
pub fn fuzz_target(name: &str) -> Option<fn(&[u8]) -> bool> {
    TARGETS.iter().find(|(own, _)| *own == name).map(|(_, target)| *target)
}

/// Gives `work` an engine, and an empty directory.
pub(crate) fn with_engine<T>(work: impl FnOnce(&Engine, &Path) -> T) -> T {
    thread_local!(static KEPT: RefCell<Option<(Engine, tempfile::TempDir, u32)>> = const { RefCell::new(None) });
    KEPT.with_borrow_mut(|kept| {
        kept.take_if(|(_, _, uses)| *uses == USES);
        let (engine, directory, uses) = kept.get_or_insert_with(|| {
            let directory = tempfile::tempdir().unwrap();
            let mut host = Host::new(directory.path().join("store"), PathBuf::new());
            host.limits = Limits { max_bytes: 64 << 20, min_free_bytes: 0, ..host.limits };
            (Engine::open(host).unwrap(), directory, 0)
        });
        *uses += 1;
        work(engine, tempfile::tempdir_in(directory.path()).unwrap().path())
    })
}

/// Applies `input` as edits to `pieces`, a valid original, since random bytes would fail a parser's first check.
///
/// Each edit has a piece index (u8), an offset (u16), the numbers of bytes to remove and to insert (4 bits each), and
/// then the bytes to insert.
pub(crate) fn edit(pieces: &mut [Vec<u8>], mut input: &[u8]) {
    while let Some((&[piece, low, high, lengths], rest)) = input.split_first_chunk() {
        let (new, rest) = rest.split_at(rest.len().min(usize::from(lengths & 15)));
        let piece = &mut pieces[usize::from(piece) % pieces.len()];
        let start = usize::from(u16::from_le_bytes([low, high])) % (piece.len() + 1);
        piece.splice(start..piece.len().min(start + usize::from(lengths >> 4)), new.iter().copied());
        input = rest;
    }
}

/// Splits `input` into messages, each of which follows a one-byte length.
pub(crate) fn messages(mut input: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (&length, rest) = input.split_first()?;
        let message;
        (message, input) = rest.split_at(rest.len().min(length.into()));
        Some(message)
    })
}

#[test]
fn seeds_are_understood_and_past_findings_do_no_harm() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/fuzz");
    for (name, target) in TARGETS {
        let mut seeds = 0;
        for entry in std::fs::read_dir(fixtures.join(name)).unwrap().map(Result::unwrap) {
            let is_understood = target(&std::fs::read(entry.path()).unwrap());
            if entry.file_name().as_encoded_bytes().starts_with(b"seed") {
                assert!(is_understood, "{:?}", entry.path());
                seeds += 1;
            }
        }
        assert!(seeds > 0, "{name}");
    }
}
