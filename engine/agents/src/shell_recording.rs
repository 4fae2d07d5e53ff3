//! Records commands that are typed in a shell. The shell runs them, and its hooks report each start and end to belay.

use std::path::Path;
use std::process::Stdio;

use belay_base::error::Result;
use belay_base::risk::{Place, Risk, Targets};
use belay_base::sys::processes::Process;
use belay_catalog::steps::StepState;
use belay_engine::lookup::folders_for_line;
use belay_engine::steps::beginning::Beginning;
use belay_engine::steps::open::OpenStep;
use belay_engine::steps::typed::end_typed;
use belay_history::draft::Recheck;
use belay_history::helper::Job;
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

/// Takes a checkpoint of each folder that the line runs in or may act on, and records the line there.
pub fn begin_typed(engine: &Engine, typed: &Typed) -> Result<()> {
    if typed.is_part && !engine.store.read(|db| belay_catalog::steps::awaited_by(db, typed.shell))?.is_empty()
    {
        return Ok(());
    }
    // End the previous line here, because bash shows no prompt between lines that were pasted together.
    end_typed(engine, typed.shell, None)?;
    let line = if typed.is_guess { "" } else { typed.line };
    let folders = folders_for_line(engine, line, typed.directory)?;
    // One folder's failure must not leave the others unsaved.
    folders.iter().map(|folder| begin_in(folder, typed)).fold(Ok(()), Result::and)
}

fn begin_in(sandbox: &Sandbox, typed: &Typed) -> Result<()> {
    let judged = sandbox.host_root().and_then(|root| typed.judge(root, sandbox.engine.host.home.as_deref()));
    let Some((line, judged)) = judged else { return Ok(()) };
    let beginning = Beginning { waiter: typed.shell, ..Beginning::new(sandbox, "shell", &line, &judged) };
    // The shell runs the line in any case, so record the step even if the checkpoint fails.
    let open = OpenStep::begin(sandbox, &beginning).or_else(|error| {
        OpenStep::begin(sandbox, &Beginning { checkpoint: false, ..beginning }).and(Err(error))
    })?;
    if let Some(shell) = Process::find(typed.shell) {
        // Without the helper, a step that is never reported ends at the next one.
        let _ =
            sandbox.engine.spawn_helper(&Job::Outlast(shell, (sandbox.id, open.step().id)), Stdio::null());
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
