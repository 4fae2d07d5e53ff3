//! Searches for lines in the files of one moment, or of the whole history.

use std::collections::{HashMap, HashSet};
use std::io::{BufRead, BufReader, Read};
use std::ops::Range;

use belay_base::error::{Context, Error, Result};
use belay_base::names::CheckpointId;
use belay_base::path::TreePath;
use belay_base::text::{Encoding, SNIFFED, escaped};
use belay_history::sandbox::Sandbox;
use belay_history::view::{Moment, View};
use belay_store::Hash;
use belay_tree::files::{FileKind, Files, Node};
use bstr::ByteSlice;
use rayon::prelude::*;
use regex_automata::meta::Regex;
use regex_automata::util::syntax;
use serde::Serialize;

use super::Past;

/// A file is searched in pieces of this size.
const PIECE: u64 = 8 << 20;
/// How much two pieces overlap when a very long line is split between them. A longer match can be missed there.
const OVERLAP: usize = 4096;
const MAX_SHOWN: usize = 400;
const MAX_LINES_PER_FILE: usize = 10_000;
const BATCH: usize = 256;

#[derive(Clone, Debug, Default)]
pub struct Query {
    /// A regular expression in the syntax of Rust's `regex` crate, which is matched against each line.
    pub pattern: String,
    pub ignore_case: bool,
    /// The encoding of the files that have no byte order mark.
    pub encoding: Encoding,
    /// If not empty, only these paths and the files below them are searched.
    pub paths: Vec<TreePath>,
}

#[derive(Clone, Copy, Debug)]
pub enum Scope {
    At(Moment),
    /// Every version of every file, and the live state.
    All,
}

#[derive(Clone, Debug, Serialize)]
pub struct Hit {
    /// The checkpoint that was searched, or the first with this version of the file. `None` for the live state.
    pub checkpoint: Option<CheckpointId>,
    #[serde(flatten, serialize_with = "TreePath::as_path_field")]
    pub path: TreePath,
    /// The line number, counted from 1. `None` in a binary file, which has at most one hit.
    pub line: Option<u64>,
    /// The matching line. For a long line, only the part around the match.
    pub text: String,
    /// The position of the match in `text`.
    #[serde(skip)]
    pub matched: Range<usize>,
}

struct Line {
    number: Option<u64>,
    text: String,
    matched: Range<usize>,
}

struct Search<'a> {
    sandbox: &'a Sandbox,
    query: &'a Query,
    regex: Regex,
    by_content: HashMap<Hash, Vec<Line>>,
    told: HashSet<(TreePath, Hash)>,
    visit: &'a mut dyn FnMut(Hit) -> Result<()>,
}

/// Calls `visit` on each hit, oldest first. Reads each distinct file content once, and returns how many it read.
pub fn search(
    sandbox: &Sandbox,
    query: &Query,
    scope: Scope,
    mut visit: impl FnMut(Hit) -> Result<()>,
) -> Result<usize> {
    let syntax =
        syntax::Config::new().case_insensitive(query.ignore_case).multi_line(true).crlf(true).utf8(false);
    let regex = Regex::builder()
        .syntax(syntax)
        .configure(Regex::config().utf8_empty(false))
        .build(&query.pattern)
        .map_err(|error| {
            let why = error.syntax_error().map_or_else(|| error.to_string(), ToString::to_string);
            let why = why.lines().last().unwrap_or_default().trim_start_matches("error: ");
            Error::usage(format!("{:?} is not a regular expression: {why}", query.pattern))
                .with_hint("put a backslash before each of ( ) [ ] { } * + ? . ^ $ | that is meant as it is")
        })?;
    let mut search =
        Search { sandbox, query, regex, by_content: HashMap::new(), told: HashSet::new(), visit: &mut visit };
    match scope {
        Scope::At(moment) => search.step(None, &sandbox.view(moment)?, moment)?,
        Scope::All => {
            let past = Past::of(sandbox)?;
            for checkpoint in &past.timeline.checkpoints {
                let (number, parent) =
                    (checkpoint.id.number(), checkpoint.parent.as_ref().map(|id| past.view(id.number())));
                search.step(parent.transpose()?, &past.view(number)?, Moment::Checkpoint(number))?;
            }
            match sandbox.view(Moment::Now) {
                Ok(now) => search.step(Some(past.view(past.timeline.head())?), &now, Moment::Now)?,
                Err(error) => {
                    sandbox.engine.reporter.check_cancelled()?;
                    sandbox.engine.reporter.notice(&format!("only checkpoints are searched: {error}"));
                }
            }
        }
    }
    Ok(search.by_content.len())
}

impl Search<'_> {
    /// Searches the files in `view`, the view of `moment`, that differ from `since`. Without `since`, searches all.
    fn step(&mut self, since: Option<View>, view: &View, moment: Moment) -> Result<()> {
        let (sandbox, files) = (self.sandbox, view.files());
        let real =
            |path: &TreePath| Ok(files.locate(path, true)?.map_or_else(|| path.clone(), |(real, _)| real));
        let paths = self.query.paths.iter().map(real).collect::<Result<Vec<_>>>()?;
        let is_wanted = |path: &TreePath| paths.is_empty() || paths.iter().any(|top| path.starts_with(top));
        let mut candidates = Vec::new();
        let mut tops = vec![files.root.clone()];
        if let Some(since) = since {
            let changes = sandbox.walk(&since, view)?;
            candidates.extend(changes.files.into_iter().filter_map(|file| Some((file.path, file.new?))));
            // Also search the paths that were left out, since `view` may have what `since` lacked there.
            tops = changes.left_out.into_iter().map(|left| left.path).collect();
        }
        for top in tops {
            files.walk(&top, &mut |path, node| {
                candidates.extend((node.kind == FileKind::File).then(|| (path.clone(), node.clone())));
                sandbox
                    .engine
                    .reporter
                    .check_cancelled()
                    .map(|()| is_wanted(path) || paths.iter().any(|top| top.starts_with(path)))
            })?;
        }
        candidates.retain(|(path, node)| node.kind == FileKind::File && is_wanted(path));
        let checkpoint = if let Moment::Checkpoint(number) = moment {
            Some(sandbox.name.checkpoint(number))
        } else {
            None
        };
        candidates.chunks(BATCH).try_for_each(|batch| self.batch(&files, batch, checkpoint.as_ref()))
    }

    fn batch(
        &mut self,
        files: &Files,
        batch: &[(TreePath, Node)],
        checkpoint: Option<&CheckpointId>,
    ) -> Result<()> {
        let reporter = &*self.sandbox.engine.reporter;
        reporter.step("searching files", self.by_content.len() as u64, None)?;
        let contents: Vec<Hash> =
            batch.par_iter().map(|(_, node)| files.tree.content_id(node)).collect::<Result<_>>()?;
        let unread: HashMap<Hash, _> =
            contents.iter().copied().zip(batch).filter(|(id, _)| !self.by_content.contains_key(id)).collect();
        let (regex, encoding) = (&self.regex, self.query.encoding);
        let read = |(id, (path, node)): (Hash, &(TreePath, Node))| match files
            .open(node)
            .and_then(|file| lines(regex, encoding.reader(file), reporter))
        {
            Ok(lines) => Ok((id, lines)),
            // A live file may have been deleted since it was listed.
            Err(error) => reporter.check_cancelled().map(|()| {
                reporter.notice(&format!("{path} is not searched: {error}"));
                (id, Vec::new())
            }),
        };
        self.by_content.extend(unread.into_par_iter().map(read).collect::<Result<Vec<_>>>()?);
        for ((path, _), id) in batch.iter().zip(contents) {
            let lines = &self.by_content[&id];
            if lines.is_empty() || !self.told.insert((path.clone(), id)) {
                continue;
            }
            for Line { number, text, matched } in lines {
                let (checkpoint, path) = (checkpoint.cloned(), path.clone());
                (self.visit)(Hit {
                    checkpoint,
                    path,
                    line: *number,
                    text: text.clone(),
                    matched: matched.clone(),
                })?;
            }
            if lines.len() == MAX_LINES_PER_FILE {
                reporter
                    .notice(&format!("{path} may have more than these {MAX_LINES_PER_FILE} matching lines"));
            }
        }
        Ok(())
    }
}

fn lines(regex: &Regex, file: impl Read, reporter: &dyn belay_base::progress::Reporter) -> Result<Vec<Line>> {
    let (mut source, mut piece, mut found) = (BufReader::new(file), Vec::new(), Vec::new());
    let (mut first_line, mut is_text) = (1, None);
    loop {
        reporter.check_cancelled()?;
        let read = source.by_ref().take(PIECE).read_to_end(&mut piece).doing("read it")?;
        source.by_ref().take(PIECE).read_until(b'\n', &mut piece).doing("read it")?;
        if read == 0 {
            return Ok(found);
        }
        let is_text = *is_text.get_or_insert_with(|| !piece[..piece.len().min(SNIFFED)].contains(&0));
        match regex.is_match(&piece) {
            true if !is_text => return Ok(vec![Line { number: None, text: String::new(), matched: 0..0 }]),
            true => {
                let hit =
                    |(number, line): (u64, &[u8])| Some(excerpt(number, line, regex.find(line)?.range()));
                found.extend(
                    (first_line..)
                        .zip(ByteSlice::lines(&piece[..]))
                        .filter_map(hit)
                        .take(MAX_LINES_PER_FILE - found.len()),
                );
                found.dedup_by_key(|line| line.number);
            }
            false => {}
        }
        first_line += memchr::memchr_iter(b'\n', &piece).count() as u64;
        let unfinished = piece.len() - piece.rfind_byte(b'\n').map_or(0, |end| end + 1);
        piece.drain(..piece.len() - unfinished.min(OVERLAP));
    }
}

fn excerpt(number: u64, line: &[u8], matched: Range<usize>) -> Line {
    let continues_character = |at: &usize| line.get(*at).is_some_and(|byte| byte & 0xc0 == 0x80);
    let boundary = |at: usize| (at.saturating_sub(3)..=at).rfind(|at| !continues_character(at)).unwrap_or(at);
    let start =
        if line.len() <= MAX_SHOWN { 0 } else { boundary(matched.start.saturating_sub(MAX_SHOWN / 4)) };
    let end = boundary(line.len().min(start + MAX_SHOWN));
    let cut = matched.end.min(end);
    let [before, within, after] =
        [start..matched.start, matched.start..cut, cut..end].map(|part| escaped(&line[part]));
    let before = if start > 0 { format!("…{before}") } else { before };
    let text = format!("{before}{within}{after}{}", if end < line.len() { "…" } else { "" });
    Line { number: Some(number), text, matched: before.len()..before.len() + within.len() }
}
