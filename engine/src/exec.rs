//! Runs a command in a sandbox, between two checkpoints.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, ExitStatus, Stdio};

use belay_base::error::{Context, Error, Result, reason};
use belay_base::masking::{mask, mask_given};
use belay_base::names::CheckpointId;
use belay_base::quoting::quote;
use belay_base::risk::{Place, Risk};
use belay_tracing::{TraceContext, mark_failed};
use belay_wire::{Attachment, Input, Program, Task, TerminalSize};
use rustix::process::{Pid, Signal, getpgid, kill_process, kill_process_group};
use tracing::field::Empty;

use crate::machine::{
    Account, Stream, StreamInput, {self},
};
use crate::output::Relay;
use crate::sandbox::{Sandbox, Spec};
use crate::step::{Beginning, Step};
use crate::timeline::Moment;

/// The exit code for a failure of belay itself, as opposed to a failure of the command.
const FAILED: i32 = 125;

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Exec {
    pub argv: Vec<OsString>,
    /// The text that the timeline shows instead of the command line.
    pub title: Option<String>,
    /// Variables to add to a machine's default environment or, in a folder, to the environment of this process.
    pub env: Vec<(OsString, OsString)>,
    pub workdir: Option<PathBuf>,
    /// In a machine, the `USER[:GROUP]` to run as, instead of the image's default user.
    pub user: Option<String>,
    /// Whether to take a checkpoint before and after the command.
    pub checkpoint: bool,
    /// Whether to leave the command running in the background, with no input or output.
    pub detach: bool,
    /// In a machine, gives the command a terminal of this size.
    pub terminal: Option<TerminalSize>,
    /// Whether to stay attached to the command through a rewind. If the rewind goes back to before the command started,
    /// a command with a terminal is started again.
    pub follow_rewinds: bool,
    /// In a folder, gives the command its own process group, so that signals reach its children too. Keyboard signals
    /// such as Ctrl-C then reach none of these processes.
    pub(crate) own_group: bool,
}

impl Exec {
    pub fn new(argv: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self {
            argv: argv.into_iter().map(Into::into).collect(),
            title: None,
            env: Vec::new(),
            workdir: None,
            user: None,
            checkpoint: true,
            detach: false,
            terminal: None,
            follow_rewinds: false,
            own_group: false,
        }
    }
}

/// A command's standard input, output and error.
pub struct Streams {
    pub input: OwnedFd,
    pub output: OwnedFd,
    pub errors: OwnedFd,
}

#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Finished {
    /// `None` if the command was detached.
    pub exit_code: Option<i32>,
    pub pid: Option<u32>,
    pub before: Option<CheckpointId>,
    pub after: Option<CheckpointId>,
    pub trace_id: Option<String>,
}

/// A command that has been started.
pub struct Running {
    step: Step,
    span: tracing::Span,
    process: Process,
    relay: Relay,
    /// The command's variables and arguments, with credentials not masked.
    given: String,
    is_detached: bool,
}

enum Process {
    Host(Child),
    /// The program could not be started on the host. Holds the exit code that a shell would give for the cause.
    Refused(i32),
    Guest {
        stream: Stream,
        output: OwnedFd,
        errors: OwnedFd,
    },
}

/// A handle with which another thread can signal a running command or resize its terminal.
#[derive(Clone)]
pub struct Remote(Target);

#[derive(Clone)]
enum Target {
    Host(Option<Pid>),
    Guest(StreamInput),
}

impl Remote {
    /// Sends a signal to the command. Does nothing if the command has ended.
    pub fn signal(&self, number: i32) {
        match &self.0 {
            Target::Host(pid) => {
                if let Some((pid, signal)) = pid.zip(Signal::from_named_raw(number)) {
                    let _ = if getpgid(Some(pid)) == Ok(pid) {
                        kill_process_group(pid, signal)
                    } else {
                        kill_process(pid, signal)
                    };
                }
            }
            Target::Guest(input) => input.send(&Input::Signal(number)),
        }
    }

    pub(crate) fn host_process(&self) -> Option<Pid> {
        if let Target::Host(pid) = self.0 { pid } else { None }
    }

    pub fn resize(&self, size: TerminalSize) {
        if let Target::Guest(input) = &self.0 {
            input.send(&Input::Resize(size));
        }
    }
}

impl Sandbox {
    /// Takes a checkpoint, then starts the command: in the machine, or on the host in the folder.
    pub fn exec(&self, exec: &Exec, streams: Streams) -> Result<Running> {
        if exec.user.is_some() {
            self.machine_spec()?;
        }
        let program = exec.argv.first().ok_or_else(|| Error::usage("no command given"))?;
        let name = Path::new(program).file_name().unwrap_or(program).to_string_lossy();
        let line: Vec<String> = exec.argv.iter().map(|argument| quote(argument.as_bytes())).collect();
        let shown = shown_line(&exec.argv);
        let (line, root) = (line.join(" "), self.folder().unwrap_or(Path::new("/")));
        let default = self.machine_spec().map_or(Path::new(""), |spec| spec.image.defaults.workdir());
        let directory = root.join(exec.workdir.as_deref().unwrap_or(default));
        let own_home = exec.env.iter().any(|(name, _)| name == "HOME") || self.folder().is_none();
        let home = self.engine.host.home.as_deref().filter(|_| !own_home);
        let (title, judged) =
            (format!("exec {name}"), Risk::of(&line, Place { root, directory: &directory, home }));
        let beginning = Beginning::new(self, &title, exec.title.as_deref().unwrap_or(&shown), &judged);
        let step = Step::begin(self, &Beginning { checkpoint: exec.checkpoint, ..beginning })?;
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
        let env: Vec<_> = trace
            .into_iter()
            .map(|(key, value)| (key.into(), value.into()))
            .chain(exec.env.clone())
            .collect();
        let variables =
            exec.env.iter().map(|(name, value)| format!("{}={}", name.display(), value.display()));
        let given = Vec::from_iter(variables.chain(exec.argv.iter().map(|word| word.display().to_string())))
            .join(" ");
        let mut relay = Relay::default();
        let process = span.in_scope(|| match &*self.spec {
            Spec::Folder(folder) => start_on_host(folder.root.path(), exec, env, streams, &mut relay),
            Spec::Machine(_) => start_in_machine(self, exec, env, streams),
        });
        match process {
            Ok(process) => Ok(Running { step, span, process, relay, given, is_detached: exec.detach }),
            Err(error) => Err(step.abandon(error)),
        }
    }
}

impl Running {
    pub fn remote(&self) -> Remote {
        Remote(match &self.process {
            Process::Host(child) => Target::Host(Some(Pid::from_child(child))),
            Process::Refused(_) => Target::Host(None),
            Process::Guest { stream, .. } => Target::Guest(stream.input()),
        })
    }

    /// Waits for the command to end, calls `ended`, and then takes the checkpoint after the command.
    pub fn wait(self, ended: impl FnOnce()) -> Result<Finished> {
        let Self { step, span, process, relay, given, is_detached } = self;
        let outcome = match process {
            Process::Refused(code) => Ok((None, code)),
            Process::Host(child) if is_detached => Ok((Some(child.id()), 0)),
            Process::Host(mut child) => {
                child.wait().doing("wait for the command").map(|status| (Some(child.id()), exit_code(status)))
            }
            Process::Guest { stream, output, errors } => {
                let notice = |text: &str| step.sandbox.engine.reporter.notice(text);
                stream.finish(&mut relay.tee(output), &mut relay.tee(errors), &notice)
            }
        };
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
pub(crate) fn shown_line(argv: &[OsString]) -> String {
    let show = |word: &OsString| {
        word.to_str().map_or_else(|| quote(word.as_bytes()), |word| quote(mask(word).as_bytes()))
    };
    argv.iter().map(show).collect::<Vec<_>>().join(" ")
}

/// Converts `status` as a shell does: a fatal signal gives 128 plus the signal's number.
pub(crate) fn exit_code(status: ExitStatus) -> i32 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(255)
}

fn start_on_host(
    root: &Path,
    exec: &Exec,
    env: Vec<(OsString, OsString)>,
    streams: Streams,
    relay: &mut Relay,
) -> Result<Process> {
    let workdir = exec.workdir.as_ref().map_or_else(|| root.to_owned(), |workdir| root.join(workdir));
    if !workdir.is_dir() {
        return Err(
            Error::usage(format!("{} is not a directory", workdir.display())).with_hint("check --workdir")
        );
    }
    let [output, errors] = relay.stand_between(streams.output, streams.errors).doing("pass on the output")?;
    let mut errors = File::from(errors);
    let mut command = std::process::Command::new(&exec.argv[0]);
    command.args(&exec.argv[1..]).env("PWD", &workdir).current_dir(workdir).envs(env);
    if exec.detach || exec.own_group {
        command.process_group(0);
    }
    if exec.detach {
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    } else {
        command.stdin(streams.input).stdout(output).stderr(errors.try_clone().doing("share standard error")?);
    }
    Ok(command.spawn().map(Process::Host).unwrap_or_else(|error| {
        let (code, reason) = match error.kind() {
            std::io::ErrorKind::NotFound => (127, "command not found".to_owned()),
            _ => (126, belay_base::error::reason(&error)),
        };
        // A failed write is ignored, since the exit code reports the problem too.
        let _ = writeln!(errors, "belay: {}: {reason}", exec.argv[0].display());
        Process::Refused(code)
    }))
}

fn start_in_machine(
    sandbox: &Sandbox,
    exec: &Exec,
    env: Vec<(OsString, OsString)>,
    streams: Streams,
) -> Result<Process> {
    let attachment = match exec.terminal {
        _ if exec.detach => Attachment::Detached,
        Some(size) => Attachment::Terminal(size),
        None => Attachment::Pipes,
    };
    let program = program_in_machine(sandbox, exec, env, attachment)?;
    let stream = machine::open(sandbox, Task::Run(program), exec.follow_rewinds && !exec.detach)?;
    if !exec.detach {
        stream.feed(File::from(streams.input))?;
    }
    Ok(Process::Guest { stream, output: streams.output, errors: streams.errors })
}

pub(crate) fn program_in_machine(
    sandbox: &Sandbox,
    exec: &Exec,
    env: Vec<(OsString, OsString)>,
    attachment: Attachment,
) -> Result<Program> {
    let account =
        exec.user.as_ref().map(|user| Account::find(&sandbox.files(Moment::Now)?, user)).transpose()?;
    let mut program =
        sandbox.machine_spec()?.image.defaults.program(exec.argv.clone(), account.as_ref(), attachment);
    let bytes = |text: OsString| text.into_vec().into();
    program.env.extend(env.into_iter().map(|(key, value)| (bytes(key), bytes(value))));
    program.workdir = exec.workdir.clone().map(|workdir| bytes(workdir.into()));
    Ok(program)
}

pub(crate) fn quote_all(paths: &[belay_base::path::TreePath]) -> String {
    let word = |path: &belay_base::path::TreePath| {
        quote(if path.as_bytes().is_empty() { b"." } else { path.as_bytes() })
    };
    paths.iter().map(word).collect::<Vec<_>>().join(" ")
}
