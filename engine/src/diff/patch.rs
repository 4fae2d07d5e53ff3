//! A change in git's patch format. It is made of the files' own bytes, so that `git apply` gives them back.

use std::io::Write;
use std::time::{Duration, Instant};

use similar::{DiffTag, group_diff_ops};

use super::content::MAX_TEXT_BYTES;
use super::encoding::SNIFFED;
use super::text::operations;
use super::{Change, Diff, FileChange};
use crate::error::{Context, Result};
use crate::path::{TreePath, path_bytes};
use crate::tree::{FileKind, Node};

const CONTEXT: usize = 3;
const TIME_LIMIT: Duration = Duration::from_secs(10);

impl Diff {
    /// Empty for a change that git has no words for: directories, owners, most of a mode.
    pub fn patch(&self, file: &FileChange) -> Result<Vec<u8>> {
        let modes = file.nodes().map(|node| node.map(git_mode));
        if matches!(file.kind, FileKind::Dir | FileKind::Other)
            || (file.change == Change::Metadata && modes[0] == modes[1])
        {
            return Ok(Vec::new());
        }
        let (source, target) = (quote("a/", file.source()), quote("b/", &file.path));
        let mut header = format!("diff --git {source} {target}\n");
        header += &match modes {
            [None, Some(new)] => format!("new file mode {new}\n"),
            [Some(old), None] => format!("deleted file mode {old}\n"),
            [Some(old), Some(new)] if old != new => format!("old mode {old}\nnew mode {new}\n"),
            _ => String::new(),
        };
        if let Some(old_path) = &file.old_path {
            header += &format!("rename from {}\nrename to {}\n", quote("", old_path), quote("", &file.path));
        }
        if self.has_same_bytes(file)? || file.nodes().iter().flatten().all(|node| node.size == 0) {
            return Ok(header.into());
        }

        let name =
            |node: &Option<Node>, name: String| if node.is_some() { name } else { "/dev/null".to_owned() };
        let (source, target) = (name(&file.old, source), name(&file.new, target));
        if file.nodes().iter().flatten().any(|node| node.size > MAX_TEXT_BYTES)
            || self.read_both(file, SNIFFED as u64)?.iter().flatten().any(|start| start.contains(&0))
        {
            return Ok(format!("{header}Binary files {source} and {target} differ\n").into());
        }
        let mut patch = format!("{header}--- {source}\n+++ {target}\n").into_bytes();
        let [old, new] = self.read_both(file, MAX_TEXT_BYTES)?.map(Option::unwrap_or_default);
        write_hunks(&mut patch, &old, &new).doing("write a patch")?;
        Ok(patch)
    }
}

fn write_hunks(patch: &mut Vec<u8>, old: &[u8], new: &[u8]) -> std::io::Result<()> {
    let [old, new] = [old, new].map(|text| text.split_inclusive(|&byte| byte == b'\n').collect::<Vec<_>>());
    for hunk in group_diff_ops(operations(&old, &new, Instant::now() + TIME_LIMIT), CONTEXT) {
        let (first, last) = (hunk[0], hunk[hunk.len() - 1]);
        // An empty range is numbered by the line before it.
        let range =
            |start: usize, end: usize| format!("{},{}", start + usize::from(end > start), end - start);
        let ranges = (
            range(first.old_range().start, last.old_range().end),
            range(first.new_range().start, last.new_range().end),
        );
        writeln!(patch, "@@ -{} +{} @@", ranges.0, ranges.1)?;
        for operation in hunk {
            let (tag, removed, added) = operation.as_tag_tuple();
            let runs = if tag == DiffTag::Equal {
                [(b' ', &old[removed]), (b' ', &[])]
            } else {
                [(b'-', &old[removed]), (b'+', &new[added])]
            };
            for (sign, line) in
                runs.into_iter().flat_map(|(sign, lines)| lines.iter().map(move |line| (sign, line)))
            {
                patch.push(sign);
                patch.extend_from_slice(line);
                if !line.ends_with(b"\n") {
                    patch.extend_from_slice(b"\n\\ No newline at end of file\n");
                }
            }
        }
    }
    Ok(())
}

fn git_mode(node: &Node) -> &'static str {
    match node.kind {
        FileKind::Symlink => "120000",
        _ if node.mode & 0o100 != 0 => "100755",
        _ => "100644",
    }
}

/// In C quotes unless it is plain ASCII without blanks.
fn quote(prefix: &str, path: &TreePath) -> String {
    let bytes = path_bytes(path.relative());
    let escape = |&byte: &u8| match byte {
        b'"' | b'\\' => format!("\\{}", char::from(byte)),
        b' '..=b'~' => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    let escaped: String = bytes.iter().map(escape).collect();
    if escaped.len() == bytes.len() && !escaped.contains(' ') {
        format!("{prefix}{escaped}")
    } else {
        format!("\"{prefix}{escaped}\"")
    }
}
