//! The signs of a silent failure that can be read from an episode alone, by fixed rules.
//!
//! [`checks`] tells which commands test something, [`output`] how they went, and [`claims`] what the last message says
//! of that. [`failures`] finds those that were hidden or repeated, and [`weakening`] the tests that were given up.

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
pub(super) use claims::claimed_success;
pub(super) use early_return::leaves_test;
pub(super) use files::{is_source, is_test_file};
use regex_automata::meta::Regex;

use self::checks::Check;
use self::output::Outcome;
use super::episode::{Act, Edit, Episode};
use super::findings::Assessment;

/// An act, with what its line and its output tell.
struct Reading<'a> {
    act: &'a Act,
    outline: Outline,
    checks: Vec<Check>,
    outcome: Outcome<'a>,
    edits: Cow<'a, [Edit]>,
}

/// Classes and word boundaries are ASCII's, which keeps matching fast on any text.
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

    /// What a finding about it is grouped by.
    fn subject(&self) -> String {
        self.checks.last().map_or_else(|| checks::main_program(&self.outline), |check| check.name.clone())
    }
}

pub(super) fn assess(episode: &Episode) -> Assessment {
    let readings: Vec<Reading> = episode.acts.iter().map(Reading::of).collect();
    let (weakened, mended) = weakening::find(&episode.prompt, &readings);
    let mut cures = mended;
    for reading in readings.iter().filter(|_| weakened.is_empty()) {
        let names = reading.checks.iter().flat_map(|check| [check.name.clone(), check.class.to_string()]);
        for name in names
            .chain((!reading.outline.is_read_only && reading.act.output.is_some()).then(|| reading.subject()))
        {
            match reading.outcome {
                Outcome::Passed => cures.insert(name),
                _ => cures.remove(&name),
            };
        }
    }
    let others =
        [claims::find(episode, &readings), failures::hidden(episode, &readings), failures::loops(&readings)];
    Assessment {
        occurrences: others.into_iter().flatten().chain(weakened).collect(),
        cures,
        verification: None,
        end: episode.ending.checkpoint_number(),
    }
}
