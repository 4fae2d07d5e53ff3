//! A program that runs in a sandbox, and the [`Runner`] through which each kind of sandbox starts one.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};

use belay_base::error::{Context, Result};
use belay_base::path::TreePath;
use belay_base::progress::Reporter;
use belay_base::sys::processes::exit_code;
use belay_history::access::Access;
use belay_history::sandbox::{Engine, Locked, Sandbox};
use belay_wire::{Input, Task, TerminalSize};
use rustix::process::{Pid, Signal, getpgid, kill_process, kill_process_group};

use crate::output::Relay;
use crate::stream::{Stream, StreamInput};

#[derive(Clone, Debug)]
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
    /// Whether to leave the command running in the background, with no input. What it prints is only kept with its step.
    pub detach: bool,
    /// In a machine, gives the command a terminal of this size.
    pub terminal: Option<TerminalSize>,
    /// Whether to stay attached to the command through a rewind. If the rewind goes back to before the command started,
    /// a command with a terminal is started again.
    pub follow_rewinds: bool,
    /// In a folder, gives the command its own process group, so that signals reach its children too. Keyboard signals
    /// such as Ctrl-C then reach none of these processes.
    pub own_group: bool,
}

impl Exec {
    /// Adds what `belay sandbox set` has chosen, below what this command has of its own.
    #[must_use]
    pub fn with_startup_of(mut self, sandbox: &Sandbox) -> Self {
        let Ok(Access { startup, .. }) = sandbox.access() else { return self };
        let lacking =
            startup.env.iter().filter(|(name, _)| self.env.iter().all(|(own, _)| own != name.as_str()));
        self.env.splice(0..0, Vec::from_iter(lacking.map(|(name, value)| (name.into(), value.into()))));
        self.workdir = self.workdir.or_else(|| startup.workdir.clone());
        self
    }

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

impl Streams {
    /// Streams that give no input, and discard the output.
    pub fn null() -> Result<Self> {
        let null = || {
            File::options().read(true).write(true).open("/dev/null").map(Into::into).doing("open /dev/null")
        };
        Ok(Self { input: null()?, output: null()?, errors: null()? })
    }
}

pub enum Process {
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

/// A handle that reaches no program.
impl Default for Remote {
    fn default() -> Self {
        Self(Target::Host(None))
    }
}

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

    pub fn host_process(&self) -> Option<Pid> {
        if let Target::Host(pid) = self.0 { pid } else { None }
    }

    pub fn resize(&self, size: TerminalSize) {
        if let Target::Guest(input) = &self.0 {
            input.send(&Input::Resize(size));
        }
    }
}

impl Process {
    pub fn remote(&self) -> Remote {
        Remote(match self {
            Self::Host(child) => Target::Host(Some(Pid::from_child(child))),
            Self::Refused(_) => Target::Host(None),
            Self::Guest { stream, .. } => Target::Guest(stream.input()),
        })
    }

    /// Waits for the program to end. Returns its process id and its exit code. `started` gets the id as soon as it is known.
    pub fn wait(
        self,
        relay: &Relay,
        reporter: &dyn Reporter,
        started: &dyn Fn(u32),
    ) -> Result<(Option<u32>, i32)> {
        match self {
            Self::Refused(code) => Ok((None, code)),
            Self::Host(mut child) => {
                started(child.id());
                child.wait().doing("wait for the command").map(|status| (Some(child.id()), exit_code(status)))
            }
            Self::Guest { stream, output, errors } => stream.follow(
                [&mut relay.tee(output), &mut relay.tee(errors)],
                &|text| reporter.notice(text),
                started,
            ),
        }
    }
}

/// A terminal that is to be started, and to be kept while nobody views it.
pub struct NewTerminal<'a> {
    pub name: &'a str,
    pub exec: &'a Exec,
    pub size: TerminalSize,
    pub background: Option<[u8; 3]>,
}

/// How one kind of sandbox runs programs and takes in files.
pub trait Runner {
    /// The directory in which a program starts by default, as that program sees it.
    fn working_directory(&self) -> &Path;

    /// Fails if this kind of sandbox cannot do what `exec` asks for.
    fn check(&self, sandbox: &Sandbox, exec: &Exec) -> Result<()>;

    /// Runs a shell script among the sandbox's tools as they were before any of its programs could change them.
    /// Returns what the script prints.
    fn ask_untouched(&self, engine: &Engine, script: &str) -> Result<String>;

    /// The variables of this process that the sandbox's programs inherit.
    fn inherited_variables(&self) -> Vec<(OsString, OsString)>;

    /// Starts a program. What it prints passes through `relay`.
    fn spawn(&self, sandbox: &Locked, exec: &Exec, streams: Streams, relay: &mut Relay) -> Result<Process>;

    fn start_terminal(&self, sandbox: &Locked, terminal: &NewTerminal) -> Result<Stream>;

    /// Sends a [`Task::View`] to whatever keeps the terminals. `None` if that is not running.
    fn view_terminal(&self, sandbox: &Sandbox, task: Task) -> Result<Option<Stream>>;

    /// Unpacks a tar stream into a directory. `may_replace` is asked before a file on the host is replaced.
    fn unpack(
        &self,
        sandbox: &Sandbox,
        archive: File,
        into: &TreePath,
        may_replace: &dyn Fn(&TreePath) -> Result<()>,
    ) -> io::Result<()>;
}

/// Runs a shell script on the host, and returns what it prints. It runs in `/`, and not in the project's directory,
/// where a sandbox could have written settings.
pub(crate) fn ask_host(engine: &Engine, script: &str, arguments: &[&str]) -> String {
    let mut shell = std::process::Command::new("/bin/sh");
    shell.args(["-c", script, "sh"]).args(arguments).current_dir("/").env("PATH", &engine.host.search_path);
    let printed = shell.stdin(Stdio::null()).output().map(|output| output.stdout).unwrap_or_default();
    String::from_utf8_lossy(&printed).into_owned()
}
