//! The command line. The doc comments here are the help and the reference in the manual.

use belay_history::helper::HELPER_COMMAND;
mod agents;
mod comments;
mod history;
mod records;
mod remotes;
mod sandboxes;
mod secrets;
mod trying;
mod undo;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

pub(super) use self::agents::{AgentCommand, AgentRun, Hook, HookCommand, McpCommand, Record, Serve, Shell};
pub(super) use self::comments::{Comment, CommentCommand};
pub(super) use self::history::{
    Blame, CheckpointCommand, Diff, Export, Import, Paths, Prune, Retain, Search, Watch,
};
pub(super) use self::records::{
    Bisect, Checking, Decide, LogCommand, ReportFormat, Review, RunCommand, TraceCommand, TraceExport,
    TraceFormat,
};
pub(super) use self::remotes::{Pull, Push, RemoteCommand};
pub(super) use self::sandboxes::{
    Apply, Create, Demo, Driver, Exec, Filters, Fork, ImageCommand, Machine, Reach, SandboxCommand, Sharing,
    Start,
};
pub(super) use self::secrets::{SecretCommand, SecretFlags, SignInFlags};
pub(super) use self::trying::{AgentKeys, Eval, Explore};
pub(super) use self::undo::{Conflicts, Reject, Restore, RewindFlags, StepCommand, Undo};

const AFTER_HELP: &str = "Without a command, belay opens the dashboard.

NAME may be `.` or be left out, which means the sandbox that holds the current directory. Paths then start at the \
current directory. After a NAME they start at the sandbox's root.
STEP is a number from `belay step ls`.
REF is a checkpoint's id, number or label, `@` for head, `@~2`, or a time such as `10m ago` or `14:03`. \
Commands that only read also take `now`.";

/// Undo for AI coding agents: save, compare and rewind whole machines and folders
#[derive(Parser)]
#[command(name = "belay", bin_name = "belay", version, after_help = AFTER_HELP, max_term_width = 110)]
pub(super) struct Cli {
    /// Print one JSON value
    #[arg(long, global = true)]
    pub(super) json: bool,
    /// Open the dashboard with every change disabled
    #[arg(long)]
    pub(super) readonly: bool,
    #[command(subcommand)]
    pub(super) command: Option<Command>,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Make a real sandbox named demo, with mistakes to undo
    Demo(Demo),
    /// Install what machines need, and build the default image
    Setup {
        /// Build the image that has this Debian package too
        #[arg(long = "package", value_name = "DEB")]
        packages: Vec<String>,
        /// Get this image instead, and make it the default
        #[arg(long, conflicts_with = "packages")]
        image: Option<String>,
        /// Take the kernel for such images from this Debian package, so that none is fetched
        #[arg(long, value_name = "FILE", requires = "image")]
        kernel: Option<PathBuf>,
        /// Only install the AppArmor profile that lets belay make containers, and isolate a folder's checks
        #[arg(long, conflicts_with_all = ["packages", "image"])]
        apparmor: bool,
        #[command(flatten)]
        consent: Consent,
    },
    /// Say what works here, what does not, and the fix
    Doctor,
    /// Track this folder, watch it, and hook the coding agents that are installed
    Init(Consent),
    /// Start a coding agent in a sandbox
    #[command(subcommand)]
    Agent(AgentCommand),
    /// Create, list, stop, start and remove sandboxes
    #[command(subcommand)]
    Sandbox(SandboxCommand),
    /// List and remove images
    #[command(subcommand)]
    Image(ImageCommand),
    /// Run a command between two checkpoints: in the machine or container, or on the host in the folder
    Exec(Exec),
    /// Open a shell in a sandbox. It survives a rewind
    Shell {
        #[command(flatten)]
        sandbox: Named,
        /// Open it in a throwaway copy of this checkpoint, with no network
        #[arg(long, value_name = "REF", conflicts_with_all = ["secret", "ssh_agent", "workdir", "env"])]
        at: Option<String>,
        #[command(flatten)]
        start: Start,
    },
    /// Let a machine or a container use a key that never enters it
    #[command(subcommand)]
    Secret(SecretCommand),
    /// List the processes that are running in a sandbox, with their ports and the steps that started them
    Ps(Named),
    /// Copy a file or directory into or out of a sandbox
    Cp {
        /// A host path, or NAME:PATH
        src: OsString,
        /// A host path, or NAME:PATH
        dst: OsString,
        /// Copy out of this checkpoint
        #[arg(long, value_name = "REF")]
        at: Option<String>,
    },
    /// Save a sandbox as it is
    Checkpoint {
        #[command(subcommand)]
        command: Option<CheckpointCommand>,
        #[command(flatten)]
        sandbox: Named,
        /// A name to find it by
        #[arg(long, value_name = "TEXT")]
        label: Option<String>,
    },
    /// Return to a checkpoint. The current state is saved first, and later history stays
    Rewind {
        #[command(flatten)]
        sandbox: Named,
        /// Where to go [default: the newest manual checkpoint behind head, else number 0]
        #[arg(long, value_name = "REF")]
        to: Option<String>,
        #[command(flatten)]
        how: RewindFlags,
    },
    /// Take back a step, by default the last one that changed something. Other work stays
    Undo(Undo),
    /// Take back the last rewind, undo, reject or restore
    Redo {
        #[command(flatten)]
        sandbox: Named,
        #[command(flatten)]
        conflicts: Conflicts,
        #[command(flatten)]
        how: RewindFlags,
    },
    /// Say whether a sandbox is protected, with its hooks, sessions, last steps and space
    Status(Named),
    /// List and show steps: the commands and tool calls that ran
    #[command(subcommand)]
    Step(StepCommand),
    /// Make a new sandbox from a checkpoint. A machine's fork has its processes, and copies of its mounts
    #[command(override_usage = "belay fork [OPTIONS] [NAME] <NEW>")]
    Fork(Fork),
    /// Merge a fork into its origin, or copy a container's home to the real one, as a step that can be undone
    #[command(override_usage = "belay apply [OPTIONS] [NAME] [PATH]...")]
    Apply(Apply),
    /// Show the files, packages and processes that differ
    #[command(override_usage = "belay diff [OPTIONS] [NAME] [FROM] [TO] [-- <PATH>...]")]
    Diff(Diff),
    /// List a directory, now or at a checkpoint
    #[command(override_usage = "belay ls [OPTIONS] [NAME] [PATH]")]
    Ls {
        /// A directory or file [default: the root]
        #[arg(value_name = "PATH")]
        operands: Vec<OsString>,
        /// The checkpoint to read
        #[arg(long, value_name = "REF", default_value = "now")]
        at: String,
        /// Also list what older checkpoints have there
        #[arg(long)]
        deleted: bool,
    },
    /// Print a file, now or at a checkpoint
    #[command(override_usage = "belay cat [OPTIONS] [NAME] <PATH>")]
    Cat {
        /// The file
        #[arg(required = true, value_name = "PATH")]
        operands: Vec<OsString>,
        /// The checkpoint to read
        #[arg(long, value_name = "REF", default_value = "now")]
        at: String,
    },
    /// List the versions of a path, each with the step that made it
    #[command(override_usage = "belay history [OPTIONS] [NAME] <PATH>")]
    History {
        /// A file or directory
        #[arg(required = true, value_name = "PATH")]
        operands: Vec<OsString>,
    },
    /// Show the step and the prompt that wrote each line of a file
    #[command(override_usage = "belay blame [OPTIONS] [NAME] <PATH>")]
    Blame(Blame),
    /// Comment on lines of a file. The agent gets the comment with its next prompt or call
    #[command(
        override_usage = "belay comment [OPTIONS] [NAME] <PATH:LINE[-LINE]> <TEXT>\n       belay comment <COMMAND>"
    )]
    Comment(Comment),
    /// Find lines in files: now, at a checkpoint, or in all of history
    #[command(override_usage = "belay search [OPTIONS] [NAME] <PATTERN> [PATH]...")]
    Search(Search),
    /// Put files or directories back, and leave all else alone. The current state is saved first
    #[command(override_usage = "belay restore [OPTIONS] --from <REF> [NAME] <PATH>...")]
    Restore(Restore),
    /// Take a checkpoint after each burst of writes
    Watch(Watch),
    /// Remove the checkpoints that retention does not keep, without waiting for that to happen by itself
    Prune(Prune),
    /// Read the whole store, and name the checkpoints that damage has reached
    Check {
        /// Save all that can be saved, from the damaged packs and the live folders. No checkpoint is removed
        #[arg(long)]
        repair: bool,
    },
    /// Erase files from the whole history of a folder or a mount
    #[command(override_usage = "belay forget [OPTIONS] [NAME] <PATH>...")]
    Forget {
        #[command(flatten)]
        what: Paths,
        #[command(flatten)]
        consent: Consent,
    },
    /// Write a sandbox, with its history, log and spans, to one file
    #[command(override_usage = "belay export [OPTIONS] [NAME] <FILE>")]
    Export(Export),
    /// Make a sandbox of such a file. It gets its own copy of each folder, and no network
    Import(Import),
    /// Add, list and remove the buckets and directories that hold sandboxes, encrypted
    #[command(subcommand)]
    Remote(RemoteCommand),
    /// Send a sandbox with its history to a remote. Only what the remote lacks is sent
    Push(Push),
    /// Make or update a mirror of a remote's sandbox, which can be browsed, reviewed and forked
    Pull(Pull),
    /// List what has happened in a sandbox, oldest first
    Log {
        #[command(subcommand)]
        command: Option<LogCommand>,
        #[command(flatten)]
        sandbox: Named,
        /// Only the last N entries
        #[arg(long, value_name = "N")]
        last: Option<u64>,
    },
    /// List, report, accept and reject agents' runs
    #[command(subcommand)]
    Run(RunCommand),
    /// Look for silent failures in runs and transcripts: false claims, weakened tests, hidden and repeated failures
    Review(Review),
    /// Find the first checkpoint at which a check fails. The check runs in copies that are thrown away
    Bisect(Bisect),
    /// Try an agent on tasks, each time in a fresh machine, here or on Kubernetes
    Eval(Box<Eval>),
    /// Let an agent try several times, side by side in forks, and check each attempt
    Explore(Box<Explore>),
    /// Run one trial of an evaluation, in a pod
    #[command(name = belay_eval::kubernetes::WORKER_COMMAND, hide = true)]
    Trial,
    /// Save and record an agent's step. The agent calls this, with its event on standard input
    Hook(Hook),
    /// Offer belay's tools to an agent
    #[command(subcommand)]
    Mcp(McpCommand),
    /// Print the script that records a shell's commands in tracked folders, for `eval` in its profile
    ShellInit {
        /// The shell
        shell: Shell,
    },
    /// List, show, receive and export traces
    #[command(subcommand)]
    Trace(TraceCommand),
    /// Print a shell's completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    #[command(name = HELPER_COMMAND, hide = true)]
    Helper,
    /// Write the manual pages into a directory
    #[command(name = "__manual", hide = true)]
    Manual { directory: PathBuf },
    #[command(name = "__record", hide = true)]
    Record(Record),
}

#[derive(Args)]
pub(super) struct Named {
    /// The sandbox
    #[arg(default_value = ".")]
    pub(super) name: String,
}

#[derive(Args, Clone, Copy)]
pub(super) struct Consent {
    /// Do not ask
    #[arg(short, long)]
    pub(super) yes: bool,
}
