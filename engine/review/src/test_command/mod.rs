//! Runs a check at past checkpoints, each time in a temporary copy.
//!
//! A [`Prober`] runs the check at one checkpoint: in a fork of a machine, or in a copy of a folder.
//! [`bisect()`] finds the checkpoint at which the check began to fail.

use std::process::Command;

use belay_base::error::reason;
use belay_base::ids::CheckpointNumber;
use belay_engine::collect_output::{KEPT_BYTES, on_host};
use belay_engine::isolation::{FolderCopy, Reach, check_isolated};
use belay_history::spans::traced;
use belay_tracing::TraceContext;
mod bisect;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use belay_backends::program::Exec;
use belay_base::error::{Error, Result};
use belay_base::names::CheckpointId;
use belay_engine::collect_output::{Printed, exec_unattended};
use belay_engine::exec::shown_line;
use belay_engine::throwaway::Throwaway;
use belay_history::access::ThrowawaySettings;
use belay_history::sandbox::Sandbox;
use belay_history::view::Moment;
use belay_net::policy::Policy;
pub(crate) use bisect::narrow;
pub use bisect::{Bisection, Gap, bisect, bisect_back};
use serde::{Deserialize, Serialize};

/// The exit code with which a check says that it cannot judge a checkpoint, as in `git bisect run`.
const CANNOT_TELL: i32 = 125;

/// A command that tests a checkpoint, and exits with 0 if the checkpoint is good.
#[derive(Clone, Debug)]
pub struct Check {
    pub argv: Vec<OsString>,
    /// The working directory, as a path in the sandbox. By default the image's working directory, or a folder's root.
    pub workdir: Option<PathBuf>,
    /// A check that takes longer than this counts as failed.
    pub time_limit: Duration,
    /// Whether the check gets the sandbox's network access. Otherwise it has no network.
    pub network: bool,
}

impl Check {
    pub fn new(argv: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self {
            argv: argv.into_iter().map(Into::into).collect(),
            workdir: None,
            time_limit: Duration::from_secs(600),
            network: false,
        }
    }

    pub fn line(&self) -> String {
        match &self.argv[..] {
            [shell, flag, line] if shell == "sh" && flag == "-c" => {
                belay_base::masking::mask(&line.to_string_lossy())
            }
            argv => shown_line(argv),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    Good,
    Bad,
    Skipped,
}

/// One run of a check.
#[derive(Clone, Debug, Serialize)]
pub struct Probe {
    pub checkpoint: CheckpointId,
    pub result: Health,
    pub exit_code: i32,
    /// The last lines of the check's output, with credentials masked.
    pub output: String,
}

pub struct Prober<'a> {
    pub sandbox: &'a Sandbox,
    pub check: &'a Check,
    /// The results so far, in the order in which the checks ran.
    pub probes: Vec<Probe>,
    on_probe: &'a dyn Fn(&Probe),
}

impl<'a> Prober<'a> {
    pub fn new(sandbox: &'a Sandbox, check: &'a Check, on_probe: &'a dyn Fn(&Probe)) -> Self {
        Self { sandbox, check, probes: Vec::new(), on_probe }
    }

    /// The check's result at checkpoint `number`. Results are cached, so no checkpoint is checked twice.
    pub fn at(&mut self, number: CheckpointNumber) -> Result<&Probe> {
        let known = self.probes.iter().position(|probe| probe.checkpoint.number() == number);
        if known.is_none() {
            let probe = self.run(number)?;
            (self.on_probe)(&probe);
            self.probes.push(probe);
        }
        Ok(&self.probes[known.unwrap_or(self.probes.len() - 1)])
    }

    fn run(&self, number: CheckpointNumber) -> Result<Probe> {
        let (sandbox, check, checkpoint) = (self.sandbox, self.check, self.sandbox.checkpoint_at(number)?.id);
        if check.argv.is_empty() {
            return Err(Error::usage("no check given"));
        }
        sandbox.engine.reporter.step(&format!("checking {checkpoint}"), 0, None)?;
        let workdir = sandbox.path(check.workdir.as_deref().unwrap_or(Path::new("")))?;
        let span =
            tracing::info_span!("check", belay.sandbox = %sandbox.name, belay.checkpoint = %checkpoint);
        let (exit_code, printed) = traced(sandbox.engine.continuing(span), || {
            if sandbox.files(Moment::Checkpoint(number))?.find(&workdir, true)?.is_none() {
                Ok((
                    CANNOT_TELL,
                    Printed { stderr: format!("{workdir} does not exist there"), ..Printed::default() },
                ))
            } else if !sandbox.capabilities().isolates_programs {
                self.in_copy(number, workdir.relative())
            } else {
                self.in_fork(number)
            }
        })?;
        sandbox.engine.reporter.check_cancelled()?;
        let (result, output) = match exit_code {
            _ if printed.timed_out => {
                (Health::Bad, format!("{}\nit took too long, and was ended", printed.ending()))
            }
            0 => (Health::Good, printed.ending()),
            CANNOT_TELL => (Health::Skipped, printed.ending()),
            _ => (Health::Bad, printed.ending()),
        };
        Ok(Probe { checkpoint, result, exit_code, output: output.trim_start().to_owned() })
    }

    fn in_copy(&self, number: CheckpointNumber, workdir: &Path) -> Result<(i32, Printed)> {
        let (engine, check, (copy, notes)) =
            (&self.sandbox.engine, self.check, FolderCopy::of(self.sandbox, number)?);
        let mut command = Command::new(&check.argv[0]);
        let trace = TraceContext::of(&tracing::Span::current()).map(|trace| trace.environment());
        command.args(&check.argv[1..]).envs(trace.unwrap_or_default());
        copy.enclose(
            &mut command,
            workdir,
            if check.network { Reach::FilesAndNetwork } else { Reach::Files },
        )?;
        let outcome = check_isolated(on_host(engine, command, &[], check.time_limit, KEPT_BYTES))
            .map_err(|error| error.within("the check was not run"))?;
        notes.iter().filter(|_| self.probes.is_empty()).for_each(|note| engine.reporter.notice(note));
        Ok(outcome.unwrap_or_else(|error| {
            let code = if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 };
            (
                code,
                Printed {
                    stderr: format!("{}: {}", check.argv[0].display(), reason(&error)),
                    ..Printed::default()
                },
            )
        }))
    }

    fn in_fork(&self, number: CheckpointNumber) -> Result<(i32, Printed)> {
        let (check, original) = (self.check, self.sandbox.current()?);
        let policy = if check.network { original.access()?.policy.clone() } else { Policy::default() };
        let fork =
            Throwaway::fork(&original, "check", number, ThrowawaySettings::new(policy).freezing_agents())?;
        let exec = Exec { workdir: check.workdir.clone(), checkpoint: false, ..Exec::new(&check.argv) };
        let (finished, printed) = exec_unattended(&fork, &exec, &[], check.time_limit)?;
        Ok((finished.exit_code.unwrap_or(CANNOT_TELL), printed))
    }
}
