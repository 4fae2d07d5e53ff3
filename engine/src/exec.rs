//! Runs a command in a sandbox, between two checkpoints.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use belay_backends::kinds::runner_of;
use belay_backends::output::Relay;
use belay_backends::program::{Exec, Process, Remote, Streams};
use belay_base::error::{Error, Result, reason};
use belay_base::ids::StepId;
use belay_base::masking::mask;
use belay_base::quoting::quote;
use belay_base::risk::{Place, Reach, Risk};
use belay_history::sandbox::Sandbox;
use belay_tracing::{TraceContext, mark_failed};
use belay_undo::recovery::lock_settled;
use belay_wire::container::STEP_VARIABLE;
use tracing::field::Empty;

use crate::detached::{Launched, launch};
use crate::output::{LiveOutput, Secrets};
use crate::steps::beginning::Beginning;
use crate::steps::open::{Finished, OpenStep};

/// The exit code for a failure of belay itself, as opposed to a failure of the command.
const FAILED: i32 = 125;

/// A command that has been started.
pub struct Running {
    step: OpenStep,
    span: tracing::Span,
    program: Program,
    /// Whether the command looks as if it changes the system's files, which a container cannot.
    needs_root: bool,
}

enum Program {
    Attached {
        process: Process,
        relay: Relay,
        output: Box<LiveOutput>,
    },
    /// The program runs under a helper. If it has failed already, what it printed goes to `errors`.
    Detached {
        launched: Launched,
        errors: File,
    },
}

/// Takes a checkpoint, then starts the command: in the machine or container, or on the host in the folder.
pub fn exec(sandbox: &Sandbox, exec: &Exec, streams: Streams) -> Result<Running> {
    let (runner, exec) = (runner_of(sandbox)?, &exec.clone().with_startup_of(sandbox));
    sandbox.check_owned()?;
    runner.check(sandbox, exec)?;
    let program = exec.argv.first().ok_or_else(|| Error::usage("no command given"))?;
    let name = Path::new(program).file_name().unwrap_or(program).to_string_lossy();
    let line: Vec<String> = exec.argv.iter().map(|argument| quote(argument.as_bytes())).collect();
    let shown = shown_line(&exec.argv);
    let (line, root) = (line.join(" "), sandbox.host_root().unwrap_or(Path::new("/")));

    let directory = exec
        .workdir
        .as_ref()
        .map_or_else(|| runner.working_directory().to_owned(), |workdir| root.join(workdir));
    let home = sandbox.home().filter(|_| exec.env.iter().all(|(name, _)| name != "HOME"));
    let (title, judged) =
        (format!("exec {name}"), Risk::of(&line, Place { root, directory: &directory, home }));
    let beginning = Beginning::new(sandbox, &title, exec.title.as_deref().unwrap_or(&shown), &judged);
    let step = OpenStep::begin(sandbox, &Beginning { checkpoint: exec.checkpoint, ..beginning })?;
    let span = tracing::info_span!(
        parent: &step.span,
        "program",
        otel.name = %name,
        otel.kind = "client",
        process.executable.name = %name,
        process.pid = Empty,
        process.exit.code = Empty,
        "error.type" = Empty,
    );
    let trace = TraceContext::of(&span).map(|trace| trace.environment()).unwrap_or_default();
    let mut env: Vec<_> =
        trace.into_iter().map(|(key, value)| (key.into(), value.into())).chain(exec.env.clone()).collect();
    // An agent or a shell, which stays attached through rewinds, gets no mark. So no undo ends it.
    if sandbox.backend.container().is_some() && !exec.follow_rewinds {
        env.push((STEP_VARIABLE.into(), step.step().step.to_string().into()));
    }
    let variables = exec.env.iter().map(|(name, value)| format!("{}={}", name.display(), value.display()));
    let given =
        Vec::from_iter(variables.chain(exec.argv.iter().map(|word| word.display().to_string()))).join(" ");
    let (exec, id) = (Exec { env, ..exec.clone() }, step.step().id);
    let program = span.in_scope(|| {
        if exec.detach {
            return Ok(Program::Detached {
                launched: launch(sandbox, step.step(), exec, given)?,
                errors: streams.errors.into(),
            });
        }
        let (mut relay, secrets) = (Relay::default(), Secrets { line: step.step().line.clone(), given });
        let process = runner.spawn(&lock_settled(sandbox)?, &exec, streams, &mut relay)?;
        Ok(Program::Attached {
            process,
            output: Box::new(LiveOutput::start(sandbox, id, secrets, relay.excerpt())),
            relay,
        })
    });
    match program {
        Ok(program) => Ok(Running {
            step,
            span,
            program,
            needs_root: judged.0.reach == Reach::System && sandbox.backend.container().is_some(),
        }),
        Err(error) => Err(step.abandon(error)),
    }
}

impl Running {
    pub fn remote(&self) -> Remote {
        match &self.program {
            Program::Attached { process, .. } => process.remote(),
            Program::Detached { .. } => Remote::default(),
        }
    }

    pub fn step(&self) -> StepId {
        self.step.step().id
    }

    /// Waits for the command to end, calls `ended`, and then takes the checkpoint after the command.
    pub fn wait(self, ended: impl FnOnce()) -> Result<Finished> {
        let Self { step, span, program, needs_root } = self;
        let (pid, exit_code) = match program.wait(&step, ended) {
            Ok(outcome) => outcome,
            Err(error) => {
                mark_failed(&span, &error);
                return Err(step.abandon(error));
            }
        };
        span.record("process.pid", pid.map(i64::from)).record("process.exit.code", exit_code);
        if let Some(code) = exit_code.filter(|&code| code != 0) {
            span.record("error.type", "_OTHER");
            mark_failed(&span, format_args!("exit code {code}"));
            if needs_root {
                step.sandbox.engine.reporter.notice("a container has no root, and cannot change the system's files; a machine can: `belay sandbox create NAME`");
            }
        }
        drop(span);
        let finished = match pid.filter(|_| exit_code.is_none()) {
            Some(pid) => step.detach(pid),
            None => step.end(exit_code, true),
        };
        Ok(Finished { pid, ..finished? })
    }
}

impl Program {
    /// Returns the process id, and the exit code unless the program runs on in the background.
    fn wait(self, step: &OpenStep, ended: impl FnOnce()) -> Result<(Option<u32>, Option<i32>)> {
        let (sandbox, reporter) = (&step.sandbox, &*step.sandbox.engine.reporter);
        match self {
            Self::Detached { launched: Launched { pid, failure }, mut errors } => {
                ended();
                if failure.is_some() {
                    // A failed write is ignored, since the exit code reports the failure too.
                    let _ = errors.write_all(sandbox.output_of(step.step())?.unwrap_or_default().as_bytes());
                }
                Ok((pid, failure))
            }
            Self::Attached { process, relay, output } => {
                let outcome = process.wait(&relay, reporter, &|_| ());
                ended();
                let (printed, failure) = relay.finish();
                output.finish(printed, || Ok(sandbox.clone()));
                let (pid, code) = outcome?;
                failure.iter().for_each(|error| {
                    reporter.notice(&format!("the command's output is cut short: {}", reason(error)))
                });
                Ok((pid, Some(if failure.is_some() { FAILED } else { code })))
            }
        }
    }
}

/// Formats a command line for display. Each word is masked before it is quoted, since quoting can keep a credential
/// from being recognised.
pub fn shown_line(argv: &[OsString]) -> String {
    let show = |word: &OsString| {
        word.to_str().map_or_else(|| quote(word.as_bytes()), |word| quote(mask(word).as_bytes()))
    };
    argv.iter().map(show).collect::<Vec<_>>().join(" ")
}
