//! Commands that belay does not run itself. A shell's hooks say when one begins, and when it has ended.

use std::path::Path;

use belay_tracing::TraceContext;

use crate::engine::Engine;
use crate::error::Result;
use crate::risk::{Effect, Place, Risk};
use crate::sandbox::deepest_holding;
use crate::step::{Beginning, Step};

/// A line that a shell is about to run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Typed<'a> {
    pub line: &'a str,
    pub directory: &'a Path,
    /// The shell's process.
    pub shell: u32,
    /// The shell could not tell for sure which line it is.
    pub is_guess: bool,
}

impl<'a> Typed<'a> {
    pub fn new(line: &'a str, directory: &'a Path, shell: u32) -> Self {
        Self { line, directory, shell, is_guess: false }
    }
}

impl Engine {
    /// Saves the deepest folder sandbox that holds the line's directory, and records the line. Outside any, nothing.
    pub fn begin_typed(&self, typed: &Typed) -> Result<()> {
        // Between lines that were pasted together, bash shows no prompt.
        self.end_typed(typed.shell, None)?;
        let folders = self.sandboxes()?.into_iter().filter(|sandbox| sandbox.folder().is_some());
        let Some(sandbox) = deepest_holding(folders, typed.directory) else { return Ok(()) };
        let root = sandbox.folder().unwrap_or(typed.directory);
        let (mut line, mut risk) =
            (typed.line.to_owned(), Risk::of(typed.line, Place { root, directory: typed.directory }));
        // belay records its own work, and may move head meanwhile.
        if risk.effect == Effect::ReadOnly
            && !typed.is_guess
            && line.split_whitespace().any(|word| word.rsplit('/').next() == Some("belay"))
        {
            return Ok(());
        }
        if typed.is_guess {
            line += "  # or a line that the shell keeps out of its history";
            risk = Risk::UNKNOWN;
        }
        let beginning = Beginning { name: "shell", line: &line, risk, checkpoint: true, waiter: typed.shell };
        // The shell runs it in any case, so it is on the record even if it cannot be saved.
        Step::begin(&sandbox, &beginning)
            .or_else(|error| {
                Step::begin(&sandbox, &Beginning { checkpoint: false, ..beginning }).and(Err(error))
            })
            .map(drop)
    }

    /// Ends the line that `shell` began, if it did, with a checkpoint.
    pub fn end_typed(&self, shell: u32, exit_code: Option<i32>) -> Result<()> {
        for (sandbox, command) in self.commands_awaited_by(shell)? {
            let span = tracing::info_span!("shell ended", belay.sandbox = %sandbox.name);
            let parent = command.trace_id.as_ref().zip(command.span_id.as_ref());
            let parent =
                parent.and_then(|(trace, span)| TraceContext::parse(&format!("00-{trace}-{span}-01"), None));
            parent.into_iter().for_each(|parent| parent.adopt(&span));
            Step::resume(&sandbox, &command, span)?.end(exit_code, true)?;
        }
        Ok(())
    }
}
