//! Formats a change as `git diff` does. The patch uses the files' exact bytes, so that `git apply` reproduces them.

use std::borrow::Cow;
use std::collections::HashMap;
use std::io::{self, Write};
use std::ops::Range;

use belay_base::error::{Context, Result};
use belay_base::masking::{begins_private_key, is_for_credentials, mask_lines};
use belay_base::path::{TreePath, path_bytes};
use belay_base::text::{SNIFFED, escaped};
use bstr::ByteSlice;
use gix_imara_diff::{Algorithm, Hunk, InternedInput};

use super::Diff;
use crate::changes::{Change, FileChange};
use crate::files::{FileKind, Files, Node};

const CONTEXT: u32 = 3;
/// git treats a larger file as binary.
const MAX_TEXT_BYTES: u64 = 512 << 20;
const MAX_HEADING: usize = 80;
const SHORT_ID: usize = 7;
const BASE_85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct PatchOptions {
    /// Include the contents of binary files, as `git diff --binary` does.
    pub binary: bool,
    /// Hide the values in files that hold credentials.
    pub mask: bool,
}

#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Patch {
    pub bytes: Vec<u8>,
    /// True if secret values are hidden, in which case the patch cannot be applied.
    pub is_masked: bool,
}

impl Diff {
    /// Returns the patch for one file. The patch is empty for a change that git cannot express: directories, owners and
    /// most mode bits.
    pub fn patch(&self, file: &FileChange, options: PatchOptions) -> Result<Patch> {
        let modes = file.nodes().map(|node| node.map(git_mode));
        if matches!(file.kind, FileKind::Dir | FileKind::Other)
            || (file.change == Change::Metadata && modes[0] == modes[1])
        {
            return Ok(Patch::default());
        }
        let (source, target) = (quote("a/", file.source()), quote("b/", &file.path));
        let mut header = format!("diff --git {source} {target}\n");
        header += &match modes {
            [None, Some(new)] => format!("new file mode {new}\n"),
            [Some(old), None] => format!("deleted file mode {old}\n"),
            [Some(old), Some(new)] if old != new => format!("old mode {old}\nnew mode {new}\n"),
            _ => String::new(),
        };
        let is_same = self.has_same_bytes(file)?;
        if let Some(old_path) = &file.old_path {
            let percent = if is_same { 100 } else { similarity(self.read_both(file, MAX_TEXT_BYTES)?) };
            let (from, to) = (quote("", old_path), quote("", &file.path));
            header += &format!("similarity index {percent}%\nrename from {from}\nrename to {to}\n");
        }
        if is_same {
            return Ok(Patch { bytes: header.into(), is_masked: false });
        }

        let starts = self.read_both(file, SNIFFED as u64)?;
        let is_binary = file.nodes().iter().flatten().any(|node| node.size > MAX_TEXT_BYTES)
            || starts.iter().flatten().any(|start| start.contains(&0));
        let is_key = starts.iter().flatten().any(|start| begins_private_key(start));
        let secret = [file.source(), &file.path].map(|path| self.base.below(path));
        let secret = secret.into_iter().find(|path| options.mask && (is_key || is_for_credentials(path)));
        let has_literals = is_binary && options.binary && secret.is_none();
        // Omit the blob ids of a secret file, because a weak password could be guessed from the file's hash.
        if secret.is_none() {
            let length = if has_literals { usize::MAX } else { SHORT_ID };
            let (old, new) = (blob_id(&self.old, file.old.as_ref())?, blob_id(&self.new, file.new.as_ref())?);
            let mode = modes[0].filter(|_| modes[0] == modes[1]).map(|mode| format!(" {mode}"));
            let [old, new] = [old, new].map(|id| id.to_hex_with_len(length).to_string());
            header += &format!("index {old}..{new}{}\n", mode.unwrap_or_default());
        }
        let [source, target] = [(&file.old, source), (&file.new, target)]
            .map(|(node, name)| if node.is_some() { name } else { "/dev/null".to_owned() });
        let mut bytes = header.into_bytes();
        let whole = || self.read_both(file, u64::MAX).map(|sides| sides.map(Option::unwrap_or_default));
        if has_literals {
            bytes.extend(b"GIT binary patch\n");
            whole()?
                .iter()
                .rev()
                .try_for_each(|side| write_literal(&mut bytes, side))
                .doing("write a patch")?;
        } else if is_binary {
            bytes.extend(format!("Binary files {source} and {target} differ\n").bytes());
        } else if starts.iter().flatten().any(|start| !start.is_empty()) {
            let [source, target] =
                [source, target].map(|name| if name.contains(' ') { name + "\t" } else { name });
            bytes.extend(format!("--- {source}\n+++ {target}\n").bytes());
            write_hunks(&mut bytes, &whole()?, secret.as_ref());
        }
        Ok(Patch { bytes, is_masked: secret.is_some() })
    }
}

fn blob_id(files: &Files, node: Option<&Node>) -> Result<gix_hash::ObjectId> {
    let Some(node) = node else { return Ok(gix_hash::Kind::Sha1.null()) };
    let mut hasher = gix_hash::hasher(gix_hash::Kind::Sha1);
    hasher.update(format!("blob {}\0", node.size).as_bytes());
    files.tree.chunks(node)?.try_for_each(|chunk| chunk.map(|chunk| hasher.update(&chunk)))?;
    hasher.try_finalize().map_err(|error| io::Error::other(error.to_string())).doing("write a patch")
}

/// git's similarity index: the percentage of the larger file that consists of pieces found in both files. A piece is a
/// line, or up to 64 bytes of a longer line.
fn similarity(sides: [Option<Vec<u8>>; 2]) -> usize {
    let sides = sides.map(Option::unwrap_or_default);
    let texts = sides
        .each_ref()
        .map(|side| if side.contains(&0) { side.clone() } else { side.replace("\r\n", "\n") });
    let mut bytes: HashMap<&[u8], [usize; 2]> = HashMap::new();
    for (index, text) in texts.iter().enumerate() {
        for piece in text.lines_with_terminator().flat_map(|line| line.chunks(64)) {
            bytes.entry(piece).or_default()[index] += piece.len();
        }
    }
    let shared: usize = bytes.values().map(|[old, new]| old.min(new)).sum();
    shared * 100 / sides[0].len().max(sides[1].len()).max(1)
}

/// Appends the hunks to `patch`. If `secret` is set, lines are masked by the rules for a file at that path.
fn write_hunks(patch: &mut Vec<u8>, sides: &[Vec<u8>; 2], secret: Option<&TreePath>) {
    let input = InternedInput::new(&sides[0][..], &sides[1][..]);
    let mut diff = gix_imara_diff::Diff::compute(Algorithm::Myers, &input);
    diff.postprocess_lines(&input);
    let [old, new] = sides.each_ref().map(|side| match secret {
        None => Vec::from_iter(side.lines_with_terminator().map(Cow::from)),
        Some(path) => {
            let text = escaped(side);
            let masked = mask_lines(path, text.lines());
            (0..text.lines().count()).map(|number| (masked(number) + "\n").into_bytes().into()).collect()
        }
    });
    let edits = Vec::from_iter(diff.hunks());
    let (mut heading, mut searched) = (&[][..], 0);
    for hunk in edits.chunk_by(|a, b| b.before.start - a.before.end <= 2 * CONTEXT) {
        let (first, last) = (&hunk[0], &hunk[hunk.len() - 1]);
        let (above, below) =
            (first.before.start.min(CONTEXT), CONTEXT.min(old.len() as u32 - last.before.end));
        let (start, end) = (first.before.start - above, last.before.end + below);
        let ranges = [start..end, first.after.start - above..last.after.end + below].map(range);
        patch.extend(format!("@@ -{} +{} @@", ranges[0], ranges[1]).bytes());
        let begins_function = |line: &&Cow<[u8]>| line[0].is_ascii_alphabetic() || b"_$".contains(&line[0]);
        let earlier = &old[std::mem::replace(&mut searched, start as usize)..start as usize];
        heading = earlier
            .iter()
            .rfind(begins_function)
            .map_or(heading, |line| &line[..line.len().min(MAX_HEADING)]);
        if let Some(valid) = heading.trim_ascii_end().utf8_chunks().next() {
            patch.extend([b" ", valid.valid().as_bytes()].concat());
        }
        patch.push(b'\n');
        let mut done = start;
        for Hunk { before, after } in hunk {
            write_lines(patch, b' ', &old, done..before.start);
            write_lines(patch, b'-', &old, before.clone());
            write_lines(patch, b'+', &new, after.clone());
            done = before.end;
        }
        write_lines(patch, b' ', &old, done..end);
    }
}

fn range(lines: Range<u32>) -> String {
    match lines.len() {
        // An empty range is numbered by the line before it.
        0 => format!("{},0", lines.start),
        1 => lines.end.to_string(),
        count => format!("{},{count}", lines.start + 1),
    }
}

fn write_lines(patch: &mut Vec<u8>, sign: u8, lines: &[Cow<[u8]>], range: Range<u32>) {
    for line in &lines[range.start as usize..range.end as usize] {
        patch.push(sign);
        patch.extend_from_slice(line);
        if !line.ends_with(b"\n") {
            patch.extend_from_slice(b"\n\\ No newline at end of file\n");
        }
    }
}

/// Appends `bytes` as a git binary literal: deflated, then encoded in git's base 85. Each line begins with a letter
/// that encodes how many bytes the line holds.
fn write_literal(patch: &mut Vec<u8>, bytes: &[u8]) -> io::Result<()> {
    let mut deflated = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
    deflated.write_all(bytes)?;
    writeln!(patch, "literal {}", bytes.len())?;
    for line in deflated.finish()?.chunks(52) {
        patch.push(BASE_85[9 + line.len()]);
        for group in line.chunks(4) {
            let number = u32::from_be_bytes(std::array::from_fn(|index| *group.get(index).unwrap_or(&0)));
            patch.extend((0..5).rev().map(|place| BASE_85[(number / 85_u32.pow(place) % 85) as usize]));
        }
        patch.push(b'\n');
    }
    writeln!(patch)
}

fn git_mode(node: &Node) -> &'static str {
    match node.kind {
        FileKind::Symlink => "120000",
        _ if node.mode & 0o100 != 0 => "100755",
        _ => "100644",
    }
}

/// Formats a path as git does: in quotes with C escapes, unless it is plain ASCII.
fn quote(prefix: &str, path: &TreePath) -> String {
    let bytes = path_bytes(path.relative());
    let escape = |&byte: &u8| match byte {
        b'"' | b'\\' => format!("\\{}", char::from(byte)),
        7..=13 => format!("\\{}", char::from(b"abtnvfr"[usize::from(byte) - 7])),
        b' '..=b'~' => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    let escaped: String = bytes.iter().map(escape).collect();
    if escaped.len() == bytes.len() { format!("{prefix}{escaped}") } else { format!("\"{prefix}{escaped}\"") }
}
