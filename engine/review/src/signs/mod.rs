//! Fixed rules that detect the signs of a silent failure from an episode alone.
//!
//! [`checks`] finds the commands that test something, [`output`] decides whether they passed, and [`claims`] compares
//! the results with the last message. [`failures`] finds hidden or repeated failures, and [`weakening`] finds tests
//! that were removed, skipped or loosened.

/// A regular expression that is compiled when it is first used.
macro_rules! pattern {
    ($name:ident = $($source:literal)+) => {
        pub(super) static $name: std::sync::LazyLock<regex_automata::meta::Regex> =
            std::sync::LazyLock::new(|| super::compile(concat!($($source),+)));
    };
}

mod checks;
mod claims;
mod early_return;
mod failures;
mod files;
mod output;
mod weakening;

use std::borrow::Cow;

use belay_base::risk::Outline;
pub(crate) use claims::claimed_success;
pub(crate) use early_return::leaves_test;
pub(crate) use files::{is_source, is_test_file};
use regex_automata::meta::Regex;

use self::checks::Check;
use self::output::Outcome;
use super::episode::{Act, Edit, Episode};
use super::findings::Assessment;

/// A tool call, with what was inferred from its command line and its output.
struct Reading<'a> {
    act: &'a Act,
    outline: Outline,
    checks: Vec<Check>,
    outcome: Outcome<'a>,
    edits: Cow<'a, [Edit]>,
}

/// Compiles a pattern with ASCII-only character classes and word boundaries, which keeps matching fast on any text.
fn compile(source: &str) -> Regex {
    let source = source.replace(r"\b", r"(?-u:\b)").replace(r"\d", "[0-9]").replace(r"\w", "[0-9A-Za-z_]");
    Regex::new(&source).expect("the patterns are valid")
}

impl<'a> Reading<'a> {
    fn of(act: &'a Act) -> Self {
        let outline = Outline::of(&act.line);
        let checks = if act.output.is_some() { checks::of(&outline, act) } else { Vec::new() };
        let outcome = Outcome::of(act, &outline, !checks.is_empty());
        let edits = act.edits.as_deref().map_or_else(|| files::edits_of(&outline, act).into(), Cow::from);
        Self { act, outline, checks, outcome, edits }
    }

    /// The name by which findings about this call are grouped.
    fn subject(&self) -> String {
        self.checks.last().map_or_else(|| checks::main_program(&self.outline), |check| check.name.clone())
    }
}

/// Whether the output of the shell line `line` shows that it failed. This is for steps that have no exit code.
pub fn shows_failure(line: &str, output: String) -> bool {
    let act = Act { line: line.to_owned(), output: Some(output), ..Act::default() };
    Reading::of(&act).outcome.sign().is_some()
}

/// Whether a line of output reports an error or a failed test.
pub fn is_error_line(line: &str) -> bool {
    output::ERROR.is_match(line) || output::VERDICT_FAILED.is_match(line)
}

pub(crate) fn assess(episode: &Episode) -> Assessment {
    let readings: Vec<Reading> = episode.acts.iter().map(Reading::of).collect();
    let (weakened, mended) = weakening::find(&episode.prompt, &readings);
    let mut resolved_subjects = mended;
    for reading in readings.iter().filter(|_| weakened.is_empty()) {
        let names = reading.checks.iter().flat_map(|check| [check.name.clone(), check.class.to_string()]);
        for name in names
            .chain((!reading.outline.is_read_only && reading.act.output.is_some()).then(|| reading.subject()))
        {
            match reading.outcome {
                Outcome::Passed => resolved_subjects.insert(name),
                _ => resolved_subjects.remove(&name),
            };
        }
    }
    let others =
        [claims::find(episode, &readings), failures::hidden(episode, &readings), failures::loops(&readings)];
    Assessment {
        occurrences: others.into_iter().flatten().chain(weakened).collect(),
        resolved_subjects,
        verification: None,
        end: episode.ending.checkpoint_number(),
    }
}
