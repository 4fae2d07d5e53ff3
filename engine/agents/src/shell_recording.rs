//! Records commands that are typed in a shell. The shell runs them, and its hooks report each start and end to belay.

use std::path::Path;

use belay_base::error::Result;
use belay_base::risk::{Place, Risk, Targets};
use belay_catalog::steps::StepState;
use belay_engine::lookup::sandbox_for_step;
use belay_engine::steps::beginning::Beginning;
use belay_engine::steps::open::OpenStep;
use belay_history::draft::Recheck;
use belay_history::sandbox::{Engine, Sandbox};

use crate::outcome::Outcome;
use crate::session::{Call, Session};

/// A line that a shell is about to run.
#[derive(Clone, Debug)]
pub struct Typed<'a> {
    pub line: &'a str,
    pub directory: &'a Path,
    /// The shell's process id.
    pub shell: u32,
    /// Whether the shell is unsure that `line` is the line that is about to run.
    pub is_guess: bool,
    /// Whether an open step of the shell is for this line. Each subshell of an old bash reports the line anew.
    pub is_part: bool,
}

impl Typed<'_> {
    /// The line to record, with its risk and targets. `None` for belay's own commands, and for leaving the shell.
    fn judge(&self, root: &Path, home: Option<&Path>) -> Option<(String, (Risk, Targets))> {
        if self.is_guess {
            return Some((
                format!("{}  # or a line that the shell keeps out of its history", self.line),
                (Risk::UNKNOWN, Targets::default()),
            ));
        }
        if matches!(self.line, "exit" | "logout") {
            return None;
        }
        let judged = Risk::of(self.line, Place { root, directory: self.directory, home });
        (!judged.0.is_belay(self.line)).then(|| (self.line.to_owned(), judged))
    }
}

/// Takes a checkpoint of the folder that the line runs in, and records the line. Outside a folder, saves nothing.
pub fn begin_typed(engine: &Engine, typed: &Typed) -> Result<()> {
    if typed.is_part && !engine.store.read(|db| belay_catalog::steps::awaited_by(db, typed.shell))?.is_empty()
    {
        return Ok(());
    }
    // End the previous line here, because bash shows no prompt between lines that were pasted together.
    end_typed(engine, typed.shell, None)?;
    let Some(sandbox) = sandbox_for_step(engine, typed.directory)? else { return Ok(()) };
    let judged = sandbox.host_root().and_then(|root| typed.judge(root, engine.host.home.as_deref()));
    let Some((line, judged)) = judged else { return Ok(()) };
    let beginning = Beginning { waiter: typed.shell, ..Beginning::new(&sandbox, "shell", &line, &judged) };
    // The shell runs the line in any case, so record the step even if the checkpoint fails.
    OpenStep::begin(&sandbox, &beginning)
        .or_else(|error| {
            OpenStep::begin(&sandbox, &Beginning { checkpoint: false, ..beginning }).and(Err(error))
        })
        .map(drop)
}

/// Ends the open step of the process `shell`, if there is one, and takes a checkpoint.
pub fn end_typed(engine: &Engine, shell: u32, exit_code: Option<i32>) -> Result<()> {
    for (sandbox, id) in engine.store.read(|db| belay_catalog::steps::awaited_by(db, shell))? {
        let sandbox = engine.sandbox_by_id(sandbox)?;
        let command = sandbox.read(|rows| rows.step(id))?;
        let span = tracing::info_span!("shell ended", belay.sandbox = %sandbox.name);
        command.trace().into_iter().for_each(|parent| parent.adopt(&span));
        OpenStep::resume(&sandbox, &command, span)?.end(exit_code, true)?;
    }
    Ok(())
}

pub fn begin_typed_inside(sandbox: &Sandbox, typed: &Typed) -> Result<()> {
    if typed.is_part && Session::inside(sandbox, &typed.shell.to_string())?.awaited("")?.is_some() {
        return Ok(());
    }
    end_typed_inside(sandbox, typed.shell, None)?;
    let Some((line, judged)) = typed.judge(Path::new("/"), sandbox.home()) else { return Ok(()) };
    let session = Session::inside(sandbox, &typed.shell.to_string())?;
    let (call, span) = (Call { key: "", line: &line, judged: &judged }, session.span("shell", &line)?);
    let saved = span.in_scope(|| Session::save(sandbox, Recheck::Nothing));
    session.begin(&call, saved.as_ref().ok().copied(), &span).and(saved).map(drop)
}

pub fn end_typed_inside(sandbox: &Sandbox, shell: u32, exit_code: Option<i32>) -> Result<()> {
    let state = exit_code.map_or(StepState::Unknown, |_| StepState::Ended);
    let (session, outcome) =
        (Session::inside(sandbox, &shell.to_string())?, Outcome { exit_code, state, output: String::new() });
    session.awaited("")?.map_or(Ok(()), |command| {
        session.end(&command, &outcome, || Session::save(sandbox, Recheck::Nothing))
    })
}
