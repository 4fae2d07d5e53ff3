//! What the fuzz targets share. Each parser of untrusted input has a target, in a module called `fuzz`.
//!
//! `tests/fuzz` runs the targets under libFuzzer. A unit test beside each target calls [`replay`].

use std::path::Path;

/// A fuzz target returns whether the input was understood. It must not panic or hang on any input.
pub type Target = fn(&[u8]) -> bool;

/// Applies `input` as edits to `pieces`, a valid original, since random bytes would fail a parser's first check.
///
/// Each edit has a piece index (u8), an offset (u16), the numbers of bytes to remove and to insert (4 bits each), and
/// then the bytes to insert.
pub fn edit(pieces: &mut [Vec<u8>], mut input: &[u8]) {
    while let Some((&[piece, low, high, lengths], rest)) = input.split_first_chunk() {
        let (new, rest) = rest.split_at(rest.len().min(usize::from(lengths & 15)));
        let piece = &mut pieces[usize::from(piece) % pieces.len()];
        let start = usize::from(u16::from_le_bytes([low, high])) % (piece.len() + 1);
        piece.splice(start..piece.len().min(start + usize::from(lengths >> 4)), new.iter().copied());
        input = rest;
    }
}

/// Splits `input` into messages, each of which follows a one-byte length.
pub fn messages(mut input: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (&length, rest) = input.split_first()?;
        let message;
        (message, input) = rest.split_at(rest.len().min(length.into()));
        Some(message)
    })
}

/// Runs `target` on the files in `tests/fixtures/fuzz/NAME`: its seeds, which it must understand, and every input that
/// once made it fail.
pub fn replay(name: &str, target: Target) {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/fuzz");
    let mut seeds = 0;
    for entry in std::fs::read_dir(fixtures.join(name)).unwrap().map(Result::unwrap) {
        let is_understood = target(&std::fs::read(entry.path()).unwrap());
        if entry.file_name().as_encoded_bytes().starts_with(b"seed") {
            assert!(is_understood, "{:?}", entry.path());
            seeds += 1;
        }
    }
    assert!(seeds > 0, "{name} has no seeds");
}
