//! Comments on lines of files: writing them, and following their lines as the files change.

use std::ops::Range;

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::ids::CommentNumber;
use belay_base::masking::{mask, mask_lines};
use belay_base::path::TreePath;
use belay_base::text::Encoding;
use belay_base::words::{count, shortened};
use belay_catalog::comments::{Anchor, Comment};
use belay_history::sandbox::Sandbox;
use belay_history::view::Moment;
use belay_tree::diff::lines::LineMap;
use jiff::Timestamp;
use serde::Serialize;

use crate::file_history::{Blame, blame};

const MAX_TEXT_BYTES: usize = 4000;
const MAX_CODE_BYTES: usize = 1500;

/// Some lines of one version of a file.
#[derive(Clone, Debug, PartialEq)]
pub struct Lines {
    pub path: TreePath,
    pub at: Moment,
    /// The text of that version, if the user was shown it.
    pub shown: Option<String>,
    /// The indices of the lines, counted from 0.
    pub range: Range<u32>,
    pub encoding: Encoding,
}

/// A comment, at the place where its lines are now.
#[derive(Clone, Debug, Serialize)]
pub struct PlacedComment {
    pub id: CommentNumber,
    #[serde(flatten, serialize_with = "TreePath::as_path_field")]
    pub path: TreePath,
    /// The number of the first line, counted from 1.
    pub line: u32,
    pub end_line: u32,
    /// The lines as they were when the comment was written, with credentials masked.
    pub code: String,
    pub text: String,
    pub actor: String,
    pub created_at: Timestamp,
    /// The id of the run that wrote the lines.
    pub run: Option<String>,
    /// Whether the lines have been changed or removed since.
    pub outdated: bool,
    /// Whether an agent's hooks have given it the comment.
    pub delivered: bool,
}

impl PlacedComment {
    /// The path and the lines, such as `app.py:12` or `app.py:12-14`.
    pub fn place(&self) -> String {
        let end = if self.end_line > self.line { format!("-{}", self.end_line) } else { String::new() };
        format!("{}:{}{end}", self.path, self.line)
    }
}

/// Returns the text to store, with credentials masked.
fn checked(text: &str) -> Result<String> {
    match text.trim() {
        "" => Err(Error::usage("the comment is empty")),
        text if text.len() > MAX_TEXT_BYTES => Err(Error::usage("that comment is too long")
            .with_hint(format!("keep it within {MAX_TEXT_BYTES} bytes"))),
        text => Ok(mask(text)),
    }
}

pub fn add(sandbox: &Sandbox, lines: &Lines, text: &str) -> Result<Comment> {
    let (Lines { path, at, shown, range, encoding }, text) = (lines, checked(text)?);
    let mut found = blame(sandbox, &sandbox.timeline()?, path, *at, *encoding, Some(range.clone()))?;
    if let Some(shown) = shown.as_ref().filter(|shown| **shown != found.text) {
        found = Blame { text: shown.clone(), authors: vec![None; shown.lines().count()] };
    }
    if range.is_empty() || range.end as usize > found.authors.len() {
        return Err(Error::new(
            ErrorKind::UnknownPath,
            format!("{path} has {}, so there is no line {}", count(found.authors.len(), "line"), range.end),
        ));
    }
    let masked = mask_lines(path, found.text.lines());
    let code = Vec::from_iter(range.clone().map(|line| masked(line as usize))).join("\n");
    let anchor = Anchor {
        lines: range.clone(),
        code: shortened(&mask(&code), MAX_CODE_BYTES),
        hashes: line_hashes(&found.text),
        checkpoint: at.checkpoint().map_or_else(|| sandbox.head_number(), Ok)?,
    };
    let newest = found
        .authors
        .iter()
        .flatten()
        .filter(|author| author.session.is_some())
        .max_by_key(|author| author.step);
    let comment = Comment {
        number: CommentNumber::default(),
        path: path.clone(),
        text,
        actor: sandbox.engine.host.actor.clone(),
        created_at: Timestamp::now(),
        anchor,
        session: newest.and_then(|author| author.session),
        run: newest.and_then(|author| Some(author.run.as_ref()?.number)),
        is_delivered: false,
    };
    Ok(Comment { number: sandbox.write(|rows| rows.add_comment(&comment))?, ..comment })
}

pub fn reword(sandbox: &Sandbox, number: CommentNumber, text: &str) -> Result<()> {
    let text = checked(text)?;
    sandbox
        .write(|rows| rows.reword_comment(number, &text))?
        .then_some(())
        .ok_or_else(|| unknown(sandbox, number))
}

pub fn remove(sandbox: &Sandbox, number: CommentNumber) -> Result<()> {
    sandbox.write(|rows| rows.remove_comment(number))?.then_some(()).ok_or_else(|| unknown(sandbox, number))
}

fn unknown(sandbox: &Sandbox, number: CommentNumber) -> Error {
    Error::new(ErrorKind::UnknownRef, format!("{} has no comment {number}", sandbox.name))
        .with_hint(format!("`belay comment ls {}` lists them", sandbox.name))
}

/// All of the sandbox's comments, oldest first, at their places in the live files.
pub fn list(sandbox: &Sandbox) -> Result<Vec<PlacedComment>> {
    place(sandbox, sandbox.read(|rows| rows.comments())?)
}

/// Finds the places of `comments` in the live files.
pub fn place(sandbox: &Sandbox, comments: Vec<Comment>) -> Result<Vec<PlacedComment>> {
    if comments.is_empty() {
        return Ok(Vec::new());
    }
    let live = sandbox.view(Moment::Now)?;
    let place = |comment: Comment| {
        let path = sandbox.path_in(&live, &comment.path, comment.anchor.checkpoint);
        let text = live.files().read_text(&path, Encoding::default()).ok();
        let anchor = comment.anchor;
        let (lines, is_intact) =
            text.map_or((anchor.lines.clone(), false), |text| follow(&anchor, &line_hashes(&text)));
        PlacedComment {
            id: comment.number,
            path,
            line: lines.start + 1,
            end_line: lines.end,
            code: anchor.code,
            text: comment.text,
            actor: comment.actor,
            created_at: comment.created_at,
            run: comment.run.map(|run| sandbox.name.run(run)),
            outdated: !is_intact,
            delivered: comment.is_delivered,
        }
    };
    Ok(comments.into_iter().map(place).collect())
}

/// A short hash of each line. A line keeps its hash when it is indented.
pub fn line_hashes(text: &str) -> Vec<u32> {
    let hash = |line: &str| {
        let [a, b, c, d, ..] = *blake3::hash(line.trim().as_bytes()).as_bytes();
        u32::from_le_bytes([a, b, c, d])
    };
    text.lines().map(hash).collect()
}

/// Finds a comment's lines in the version of its file that has these `hashes`, or else the lines that took their place.
/// Also returns whether they are unchanged.
pub fn follow(anchor: &Anchor, hashes: &[u32]) -> (Range<u32>, bool) {
    let map = LineMap::of_keys(&anchor.hashes, hashes);
    let start = map.forward(anchor.lines.start).unwrap_or_else(|place| place.start);
    let end = map
        .forward(anchor.lines.end.saturating_sub(1))
        .map_or_else(|place| place.end, |line| line.saturating_add(1));
    let part = |all: &'_ [u32], lines: &Range<u32>| {
        all.get(lines.start as usize..lines.end as usize).map(<[u32]>::to_vec)
    };
    let own = part(&anchor.hashes, &anchor.lines).unwrap_or_default();
    if part(hashes, &(start..end)).is_some_and(|found| found == own) {
        return (start..end, true);
    }
    // The lines may have moved. That is certain only if both versions have them just once.
    let places = |all: &[u32]| {
        Vec::from_iter(
            (0..).zip(all.windows(own.len().max(1))).filter(|(_, lines)| *lines == own).map(|(at, _)| at),
        )
    };
    if let ([_], &[moved]) = (&places(&anchor.hashes)[..], &places(hashes)[..]) {
        return (moved..moved + own.len() as u32, true);
    }
    let start = start.min(hashes.len().saturating_sub(1) as u32);
    (start..end.max(start + 1), false)
}

#[test]
fn a_comment_follows_its_lines_or_stays_where_they_were() {
    let hashes = |words: &str| line_hashes(&words.replace(' ', "\n"));
    let anchor = Anchor {
        lines: 1..3,
        code: String::new(),
        hashes: hashes("a b c d e f g"),
        checkpoint: Default::default(),
    };
    for (now, expected) in [
        ("0 0 a b c d e f g", (3..5, true)),
        ("a d e f g b c", (5..7, true)),
        ("a b X Y d e f g", (1..4, false)),
        ("a d e f g", (1..2, false)),
        ("", (0..1, false)),
    ] {
        assert_eq!(follow(&anchor, &hashes(now)), expected, "{now}");
    }
}
