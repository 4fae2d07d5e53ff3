//! Runs a command in a sandbox, between two checkpoints.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use belay_backends::kinds::runner_of;
use belay_backends::output::Relay;
use belay_backends::program::{Exec, Process, Remote, Streams};
use belay_base::error::{Error, Result, reason};
use belay_base::masking::{mask, mask_given};
use belay_base::quoting::quote;
use belay_base::risk::{Place, Risk};
use belay_history::sandbox::Sandbox;
use belay_tracing::{TraceContext, mark_failed};
use belay_undo::recovery::lock_settled;
use tracing::field::Empty;

use crate::steps::beginning::Beginning;
use crate::steps::open::{Finished, OpenStep};

/// The exit code for a failure of belay itself, as opposed to a failure of the command.
const FAILED: i32 = 125;

/// A command that has been started.
pub struct Running {
    step: OpenStep,
    span: tracing::Span,
    process: Process,
    relay: Relay,
    /// The command's variables and arguments, with credentials not masked.
    given: String,
    is_detached: bool,
}

/// Takes a checkpoint, then starts the command: in the machine, or on the host in the folder.
pub fn exec(sandbox: &Sandbox, exec: &Exec, streams: Streams) -> Result<Running> {
    let runner = runner_of(sandbox)?;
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
    let own_home =
        exec.env.iter().any(|(name, _)| name == "HOME") || sandbox.capabilities().isolates_programs;
    let home = sandbox.engine.host.home.as_deref().filter(|_| !own_home);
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
    let env: Vec<_> =
        trace.into_iter().map(|(key, value)| (key.into(), value.into())).chain(exec.env.clone()).collect();
    let variables = exec.env.iter().map(|(name, value)| format!("{}={}", name.display(), value.display()));
    let given =
        Vec::from_iter(variables.chain(exec.argv.iter().map(|word| word.display().to_string()))).join(" ");
    let mut relay = Relay::default();
    let exec = &Exec { env, ..exec.clone() };
    let process = span.in_scope(|| runner.spawn(&lock_settled(sandbox)?, exec, streams, &mut relay));
    match process {
        Ok(process) => Ok(Running { step, span, process, relay, given, is_detached: exec.detach }),
        Err(error) => Err(step.abandon(error)),
    }
}

impl Running {
    pub fn remote(&self) -> Remote {
        self.process.remote()
    }

    /// Waits for the command to end, calls `ended`, and then takes the checkpoint after the command.
    pub fn wait(self, ended: impl FnOnce()) -> Result<Finished> {
        let Self { step, span, process, relay, given, is_detached } = self;
        let outcome = process.wait(is_detached, &relay, &*step.sandbox.engine.reporter);
        ended();
        let (printed, failure) = relay.finish();
        if !is_detached {
            step.keep_output(mask_given(&given, printed));
        }
        let (pid, code) = match (outcome, failure) {
            (Ok((pid, _)), Some(error)) => {
                step.sandbox
                    .engine
                    .reporter
                    .notice(&format!("the command's output is cut short: {}", reason(&error)));
                (pid, FAILED)
            }
            (Ok(outcome), None) => outcome,
            (Err(error), _) => {
                mark_failed(&span, &error);
                return Err(step.abandon(error));
            }
        };
        let exit_code = (!is_detached || pid.is_none()).then_some(code);
        span.record("process.pid", pid.map(i64::from)).record("process.exit.code", exit_code);
        if code != 0 {
            span.record("error.type", "_OTHER");
            mark_failed(&span, format_args!("exit code {code}"));
        }
        drop(span);
        let finished = match pid.filter(|_| is_detached) {
            Some(pid) => step.detach(pid),
            None => step.end(exit_code, true),
        };
        Ok(Finished { pid, ..finished? })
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
