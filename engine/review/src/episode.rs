//! An episode: an agent's work on one prompt, in a form that is the same for a recorded run and for a transcript.

use belay_base::ids::{CheckpointNumber, StepNumber};
use belay_base::masking::excerpt;
use belay_base::words::shortened;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use similar::{ChangeTag, TextDiff};

/// A place in a run, a transcript or a file that supports a finding.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Evidence {
    /// A recorded run's id.
    pub run: Option<String>,
    /// The step's number in its sandbox or, for a transcript, in its run, counted from 1. `None` for the last message.
    pub step: Option<StepNumber>,
    pub checkpoint: Option<String>,
    pub transcript: Option<String>,
    /// The line number in the transcript, counted from 1.
    pub line: Option<u64>,
    pub path: Option<String>,
    /// The line number in `path`, counted from 1. For a removed line, its number before the edit.
    pub file_line: Option<u32>,
    /// A short quotation, with credentials masked.
    pub text: String,
}

impl Evidence {
    pub(crate) fn checkpoint_number(&self) -> Option<CheckpointNumber> {
        self.checkpoint.as_ref()?.rsplit('-').next()?.parse().ok()
    }

    pub fn quoting(&self, text: &str) -> Self {
        Self { text: excerpt(text), ..self.clone() }
    }

    pub(crate) fn in_file(&self, path: &str, line: Option<&Line>) -> Self {
        let quoted = line.map_or_else(|| self.clone(), |line| self.quoting(&line.text));
        Self { path: Some(path.to_owned()), file_line: line.and_then(|line| line.number), ..quoted }
    }
}

#[derive(Debug, Default)]
pub struct Episode {
    pub id: String,
    /// The project that the run worked on. Only a later run on the same project can resolve a finding.
    pub project: String,
    pub started: Option<Timestamp>,
    /// Whether this is the first run of its conversation. A later run may rely on checks that it did not run itself.
    pub is_first: bool,
    pub prompt: String,
    /// The tool calls, except those that were rewound.
    pub acts: Vec<Act>,
    pub last_message: String,
    /// The location of the last message.
    pub ending: Evidence,
}

/// One call of a tool.
#[derive(Debug, Default)]
pub struct Act {
    pub call: String,
    /// A shell line, or else a tool's name with its paths.
    pub line: String,
    pub exit_code: Option<i32>,
    /// `None` if the call was refused, or if its end is not known.
    pub output: Option<String>,
    /// The edits that the call made. `None` if they must be inferred from the command line.
    pub edits: Option<Vec<Edit>>,
    pub place: Evidence,
}

#[derive(Clone, Debug, Default)]
pub struct Edit {
    pub path: String,
    pub is_deleted: bool,
    pub removed: Vec<Line>,
    pub added: Vec<Line>,
}

#[derive(Clone, Debug)]
pub struct Line {
    pub number: Option<u32>,
    pub text: String,
    /// For a `return` statement, whether it is directly in a test's body. `None` if this cannot be determined.
    pub leaves_test: Option<bool>,
}

impl Act {
    pub fn evidence(&self) -> Evidence {
        self.place.quoting(&self.line)
    }
}

impl Line {
    pub fn new(number: Option<u32>, text: &str) -> Self {
        Self { number, text: shortened(text.trim(), 500), leaves_test: None }
    }

    /// Like `new`, but also fills in `leaves_test` from `above`, the preceding lines with the nearest first.
    pub fn below<'a>(above: impl Iterator<Item = &'a str>, number: Option<u32>, text: &str) -> Self {
        Self { leaves_test: super::signs::leaves_test(text, above), ..Self::new(number, text) }
    }
}

impl Edit {
    pub fn of(path: &str) -> Self {
        Self { path: path.to_owned(), ..Self::default() }
    }

    /// The edit that turns `old` into `new`. `first` is the line number at which both texts begin, if it is known.
    pub fn between(path: &str, old: &str, new: &str, first: Option<u32>) -> Self {
        let indented = Vec::from_iter(new.lines());
        let [old, new] = [old, new].map(|text| text.lines().map(str::trim).collect::<Vec<_>>());
        let (diff, mut edit) = (
            TextDiff::configure().timeout(std::time::Duration::from_secs(1)).diff_slices(&old, &new),
            Self::of(path),
        );
        for change in diff.iter_all_changes() {
            let number = |index: Option<usize>| first.zip(index).map(|(first, index)| first + index as u32);
            match change.tag() {
                ChangeTag::Delete => edit.removed.push(Line::new(number(change.old_index()), change.value())),
                ChangeTag::Insert => {
                    let (above, rest) = indented.split_at(change.new_index().unwrap_or(0));
                    edit.added.push(Line::below(
                        above.iter().rev().copied(),
                        number(change.new_index()),
                        rest[0],
                    ));
                }
                ChangeTag::Equal => {}
            }
        }
        edit
    }
}
