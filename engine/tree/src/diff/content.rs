//! The full diff of one changed path: its changed metadata, and its changed text or database tables.

use std::time::{Duration, Instant};

use belay_base::error::Result;
use belay_base::text::{Encoding, SNIFFED, Text};
use bytesize::ByteSize;

use super::Diff;
use super::sqlite::{self, SchemaChange, TableDiff};
use super::text::{Side, TextDiff};
use crate::changes::{Change, FileChange, have_same_bytes};
use crate::files::{FileKind, Files, Node};

/// Larger files are described, not compared.
pub(super) const MAX_TEXT_BYTES: u64 = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DiffOptions {
    pub ignore_whitespace: bool,
    /// The encoding of files that have no byte order mark.
    pub encoding: Encoding,
    /// After this time, a text diff becomes less precise, and the comparison of a database table is abandoned.
    pub time_limit: Duration,
}

impl Default for DiffOptions {
    fn default() -> Self {
        Self { ignore_whitespace: false, encoding: Encoding::default(), time_limit: Duration::from_secs(5) }
    }
}

#[derive(Debug, Default)]
#[non_exhaustive]
pub struct ContentDiff {
    pub details: Vec<Detail>,
    pub text: Option<TextDiff>,
    /// The schema changes, if the file is an SQLite database.
    pub schema: Vec<SchemaChange>,
    pub tables: Vec<TableDiff>,
    /// The text has bytes that are invalid in this encoding.
    pub invalid_in: Option<Encoding>,
    /// Whether `text` is what a diff driver printed, and not the file's own.
    pub is_converted: bool,
}

/// Something about a change that its lines do not show.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Detail {
    /// Such as "mode" or "line endings".
    pub subject: &'static str,
    pub description: String,
}

impl ContentDiff {
    pub fn not_compared(reason: String) -> Self {
        Self { details: vec![Detail { subject: "not compared", description: reason }], ..Self::default() }
    }

    /// Compares the texts that the diff driver named `driver` printed for the two sides.
    pub fn of_converted(driver: &str, texts: [Option<Vec<u8>>; 2], options: DiffOptions) -> Self {
        let mut content = Self { is_converted: true, ..Self::default() };
        let is_same = texts[0] == texts[1];
        compare_texts(texts, &mut content, options, Instant::now() + options.time_limit);
        content.details.clear();
        content.note(
            "diff driver",
            format!("{driver}{}", if is_same { ", which prints the same for both sides" } else { "" }),
        );
        content
    }

    pub(super) fn note(&mut self, subject: &'static str, description: impl Into<String>) {
        self.details.push(Detail { subject, description: description.into() });
    }

    /// Notes `before → after` if both exist and differ.
    fn note_change(&mut self, subject: &'static str, [old, new]: [Option<String>; 2]) {
        if let Some((old, new)) = old.zip(new).filter(|(old, new)| old != new) {
            self.note(subject, format!("{old} → {new}"));
        }
    }
}

impl FileChange {
    /// The old and new sizes, as in "2 KiB → 3 KiB". An added or removed file has only one size.
    pub fn sizes(&self) -> String {
        let sizes: Vec<String> =
            self.nodes().into_iter().flatten().map(|node| ByteSize(node.size).to_string()).collect();
        sizes.join(" → ")
    }

    pub(super) fn nodes(&self) -> [Option<&Node>; 2] {
        [self.old.as_ref(), self.new.as_ref()]
    }
}

impl Diff {
    /// Compares the two versions of `file`, which must be one of this diff's files.
    pub fn content(&self, file: &FileChange, options: DiffOptions) -> Result<ContentDiff> {
        let deadline = Instant::now() + options.time_limit;
        let mut content = ContentDiff::default();
        let each = |describe: fn(&Node) -> String| file.nodes().map(|node| node.map(describe));
        if let Some(source) = &file.old_path {
            content.note("renamed", format!("from {source}"));
        }
        content.note_change("mode", each(|node| format!("{:04o}", node.mode)));
        content.note_change("owner", each(|node| format!("{}:{}", node.uid, node.gid)));
        if matches!(file.nodes(), [Some(old), Some(new)] if old.xattrs != new.xattrs) {
            content.note("attributes", "its extended attributes changed");
        }
        let fate = if file.change == Change::Removed { "removed" } else { "added" };
        match file.kind {
            _ if file.change == Change::Metadata => {}
            FileKind::Dir => content.note("directory", fate),
            FileKind::Other => content.note("special file", "a pipe, socket or device"),
            FileKind::Symlink => {
                let targets: Vec<String> = self
                    .read_both(file, 4096)?
                    .iter()
                    .flatten()
                    .map(|target| String::from_utf8_lossy(target).into_owned())
                    .collect();
                content.note("link target", targets.join(" → "));
            }
            FileKind::File if self.has_same_bytes(file)? => {}
            FileKind::File => self.compare_bytes(file, &mut content, options, deadline)?,
        }
        Ok(content)
    }

    pub(super) fn has_same_bytes(&self, file: &FileChange) -> Result<bool> {
        let [Some(old), Some(new)] = file.nodes() else { return Ok(false) };
        Ok(file.change != Change::Modified && have_same_bytes((&self.old, old), (&self.new, new))?)
    }

    pub(super) fn read_both(&self, file: &FileChange, limit: u64) -> Result<[Option<Vec<u8>>; 2]> {
        let read = |files: &Files, node: &Option<Node>| {
            node.as_ref().map(|node| files.read(node, limit)).transpose()
        };
        Ok([read(&self.old, &file.old)?, read(&self.new, &file.new)?])
    }

    fn compare_bytes(
        &self,
        file: &FileChange,
        content: &mut ContentDiff,
        options: DiffOptions,
        deadline: Instant,
    ) -> Result<()> {
        if let Some(outcome) = sqlite::compare(self, file, options.time_limit, content) {
            let is_same = content.schema.is_empty() && content.tables.is_empty();
            let verdict = match outcome {
                Ok(true) if is_same => ", with the same schema and rows".to_owned(),
                Ok(_) => String::new(),
                Err(error) => format!(", not compared: {error}"),
            };
            content.note("SQLite", format!("{}{verdict}", file.sizes()));
            return Ok(());
        }
        let starts = self.read_both(file, SNIFFED as u64)?;
        if starts.iter().flatten().any(|start| options.encoding.is_binary(start)) {
            content.note("binary", file.sizes());
            return Ok(());
        }
        if file.nodes().iter().flatten().any(|node| node.size > MAX_TEXT_BYTES) {
            content.note(
                "too large",
                format!("{}; text is compared up to {}", file.sizes(), ByteSize(MAX_TEXT_BYTES)),
            );
            return Ok(());
        }
        compare_texts(self.read_both(file, MAX_TEXT_BYTES)?, content, options, deadline);
        Ok(())
    }
}

fn compare_texts(
    versions: [Option<Vec<u8>>; 2],
    content: &mut ContentDiff,
    options: DiffOptions,
    deadline: Instant,
) {
    let texts = versions.each_ref().map(|bytes| Some(options.encoding.decode(bytes.as_ref()?)));
    let name = |text: &Text| format!("{}{}", text.encoding, if text.has_mark { " with a BOM" } else { "" });
    match texts.each_ref().map(|text| text.as_ref().map(name)) {
        [Some(old), Some(new)] if old != new => content.note("encoding", format!("{old} → {new}")),
        [_, Some(only)] | [Some(only), None] if only != name(&Text::default()) => {
            content.note("encoding", only)
        }
        _ => {}
    }
    content.invalid_in =
        texts.iter().flatten().rfind(|text| !text.escapes.is_empty()).map(|text| text.encoding);
    let is_on_both_sides = texts.iter().all(Option::is_some);
    let [old, new] = texts.map(|text| Side::new(text.unwrap_or_default()));
    let [old_bytes, new_bytes] = versions.map(Option::unwrap_or_default);
    let (old, new) = (old.decoded_from(old_bytes), new.decoded_from(new_bytes));
    let known = content.details.len();
    content.note_change("line endings", [&old, &new].map(|side| side.line_endings().map(str::to_owned)));
    match (old.lacks_final_newline(), new.lacks_final_newline()) {
        (false, true) => content.note("final newline", if is_on_both_sides { "removed" } else { "missing" }),
        (true, false) if !new.text().is_empty() => content.note("final newline", "added"),
        _ => {}
    }
    let differ = old.text() != new.text();
    let text = TextDiff::new(old, new, options.ignore_whitespace, deadline);
    if text.rows.is_empty() {
        content.note("empty", "it has no lines");
    } else if differ && text.added + text.removed == 0 && content.details.len() == known {
        content.note(
            if options.ignore_whitespace { "white space" } else { "line endings" },
            "nothing else changed",
        );
    }
    content.text = Some(text);
}
