//! The command line. The doc comments here are the help and the reference in the manual.

mod agents;
mod history;
mod records;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum};

pub(super) use self::agents::{AgentCommand, AgentRun, Hook, HookCommand, McpCommand, Serve};
pub(super) use self::history::{Export, Import, Paths, Prune, Restore, Retain, Search, Watch};
pub(super) use self::records::{
    Bisect, Checking, Decide, Eval, ReportFormat, Review, RunCommand, TraceCommand, TraceExport, TraceFormat,
};
use crate::config::parse_size;

const AFTER_HELP: &str = "Without a command, belay opens the dashboard.

NAME may be `.`, or be left out where it is the only operand: that means the sandbox that holds the current directory.
REF is a checkpoint's id, number or label, `@` for head, `@~2`, or a time such as `10m ago` or `14:03`. \
Commands that only read also take `now`.";

const MACHINE_FLAGS: [&str; 9] =
    ["image", "mount", "packages", "memory", "cpus", "disk", "driver", "allow", "publish"];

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
        /// Take the kernel for such images from this Debian package, so that apt is not needed
        #[arg(long, value_name = "FILE", requires = "image")]
        kernel: Option<PathBuf>,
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
    /// Run a command between two checkpoints: in the machine, or on the host in the folder
    Exec(Exec),
    /// Open a shell in a sandbox. In a machine it survives a rewind
    Shell(Named),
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
        how: Travel,
    },
    /// Take back the last command that changed something. In a folder, later edits to other files stay
    Undo {
        #[command(flatten)]
        sandbox: Named,
        #[command(flatten)]
        how: Travel,
    },
    /// Take back the last rewind, undo or restore
    Redo {
        #[command(flatten)]
        sandbox: Named,
        #[command(flatten)]
        how: Travel,
    },
    /// Make a new sandbox from a checkpoint. A machine's fork has its processes, and copies of its mounts
    Fork(Fork),
    /// Show the files, packages and processes that differ
    Diff(Diff),
    /// List a directory, now or at a checkpoint
    Ls {
        #[command(flatten)]
        sandbox: Named,
        /// A directory or file [default: the root]
        path: Option<PathBuf>,
        /// The checkpoint to read
        #[arg(long, value_name = "REF", default_value = "now")]
        at: String,
        /// Also list what older checkpoints have there
        #[arg(long)]
        deleted: bool,
    },
    /// Print a file, now or at a checkpoint
    Cat {
        /// The sandbox
        name: String,
        /// Absolute in a machine, relative in a folder
        path: PathBuf,
        /// The checkpoint to read
        #[arg(long, value_name = "REF", default_value = "now")]
        at: String,
    },
    /// List the versions of a path, each with the command that made it
    History {
        /// The sandbox
        name: String,
        /// Absolute in a machine, relative in a folder
        path: PathBuf,
    },
    /// Find lines in files: now, at a checkpoint, or in all of history
    Search(Search),
    /// Put files or directories back, and leave all else alone. The current state is saved first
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
    Forget {
        #[command(flatten)]
        what: Paths,
        #[command(flatten)]
        consent: Consent,
    },
    /// Write a sandbox, with its history, log and spans, to one file
    Export(Export),
    /// Make a sandbox of such a file. It gets its own copy of each folder, and no network
    Import(Import),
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
    /// Try an agent on a task, each time in a fresh machine
    Eval(Eval),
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
    #[command(name = belay_engine::HELPER_COMMAND, hide = true)]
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

#[derive(Args)]
pub(super) struct Demo {
    /// Use a folder, which needs nothing installed
    #[arg(long)]
    pub(super) folder: bool,
    /// Do not open the dashboard afterwards
    #[arg(long)]
    pub(super) no_dashboard: bool,
    #[command(flatten)]
    pub(super) consent: Consent,
}

#[derive(Subcommand)]
pub(super) enum SandboxCommand {
    /// Create a machine, or track a folder
    Create(Box<Create>),
    /// List the sandboxes
    Ls,
    /// Describe one
    Show(Named),
    /// Save a machine and stop it
    Stop(Named),
    /// Resume a stopped machine with its processes
    Start {
        #[command(flatten)]
        sandbox: Named,
        /// Boot from its disk instead: files are kept, processes are not
        #[arg(long)]
        boot: bool,
    },
    /// Delete a sandbox and its history. A host folder is never deleted
    Rm {
        #[command(flatten)]
        sandbox: Named,
        #[command(flatten)]
        consent: Consent,
    },
    /// Let a machine reach a host, from now on
    Allow(Reach),
    /// Stop a machine from reaching a host, and reset its connections there
    Deny(Reach),
    /// Show or change how long its checkpoints are kept
    Retain(Retain),
    /// Say where a folder or a mount has been moved to
    Relocate {
        /// The sandbox
        name: String,
        /// Its root now
        path: PathBuf,
    },
}

#[derive(Args)]
pub(super) struct Reach {
    /// The machine
    pub(super) name: String,
    /// A name, *.domain, address, range or `public`, with :PORT or without; or @apt, @pip, @npm or @cargo
    pub(super) host: String,
}

#[derive(Subcommand)]
pub(super) enum ImageCommand {
    /// List the images in the store
    Ls,
    /// Remove one. The machines that were made from it keep working
    Rm {
        /// Its name
        image: String,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Args)]
pub(super) struct Fork {
    /// The sandbox
    pub(super) name: String,
    /// The new one's name
    pub(super) new: String,
    /// The checkpoint to start from
    #[arg(long, value_name = "REF", default_value = "now")]
    pub(super) from: String,
    /// A new directory for its files [default: beside a folder, and in the store for mounts]
    #[arg(long, value_name = "PATH")]
    pub(super) folder: Option<PathBuf>,
}

#[derive(Args)]
#[command(group(ArgGroup::new("files").args(["folder", "mount"])))]
#[command(group(ArgGroup::new("patterns").args(["exclude", "include"]).multiple(true).requires("files")))]
pub(super) struct Create {
    /// Letters, digits, dots, dashes and underscores
    pub(super) name: String,
    /// Track this host directory instead of making a machine
    #[arg(long, value_name = "PATH", conflicts_with_all = MACHINE_FLAGS)]
    pub(super) folder: Option<PathBuf>,
    #[command(flatten)]
    pub(super) filters: Filters,
    #[command(flatten)]
    pub(super) machine: Machine,
}

#[derive(Args)]
pub(super) struct Filters {
    /// Leave out what matches, as in .gitignore
    #[arg(long, value_name = "GLOB")]
    pub(super) exclude: Vec<String>,
    /// Save a matching cache directory all the same
    #[arg(long, value_name = "GLOB")]
    pub(super) include: Vec<String>,
}

#[derive(Args, Default, PartialEq)]
pub(super) struct Machine {
    /// An OCI reference, an OCI layout, a `docker save` archive or a root filesystem's tar [default: Debian 13]
    #[arg(long, conflicts_with = "packages")]
    pub(super) image: Option<String>,
    /// Share a host directory, which is saved and rewound with the machine
    #[arg(long, value_name = "HOST:GUEST[:ro]")]
    pub(super) mount: Vec<OsString>,
    /// Let it reach a name, *.domain, address, range or `public`; or @apt, @pip, @npm or @cargo
    #[arg(long, value_name = "HOST[:PORT]")]
    pub(super) allow: Vec<String>,
    /// Make a port of the machine reachable on the host's loopback
    #[arg(long, value_name = "HOSTPORT:PORT")]
    pub(super) publish: Vec<String>,
    /// Add a Debian package to the default image
    #[arg(long = "package", value_name = "DEB")]
    pub(super) packages: Vec<String>,
    /// The machine's memory [default: 2G]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub(super) memory: Option<u64>,
    /// Its processors [default: 2, or 1 under emulation and on a host with one]
    #[arg(long, value_name = "N")]
    pub(super) cpus: Option<u32>,
    /// Its disk, of which only what is used takes space [default: 32G]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub(super) disk: Option<u64>,
    /// What runs it: belay's own monitor, or QEMU. `auto` is BELAY_DRIVER, else the first where KVM works
    #[arg(long)]
    pub(super) driver: Option<Driver>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Driver {
    Auto,
    Kvm,
    Qemu,
}

#[derive(Args)]
pub(super) struct Exec {
    #[command(flatten)]
    pub(super) sandbox: Named,
    /// Save neither before nor after
    #[arg(long)]
    pub(super) no_checkpoint: bool,
    /// Leave it running in the background, with no input or output
    #[arg(long)]
    pub(super) detach: bool,
    /// Where to run it [default: the image's working directory, or the root of a folder]
    #[arg(long, value_name = "DIR")]
    pub(super) workdir: Option<PathBuf>,
    /// In a machine, run it as this user [default: the image's own]
    #[arg(long, value_name = "USER[:GROUP]")]
    pub(super) user: Option<String>,
    /// Set a variable, or pass on your own
    #[arg(long, value_name = "K[=V]")]
    pub(super) env: Vec<OsString>,
    /// The program and its arguments
    #[arg(last = true, required = true, value_name = "CMD")]
    pub(super) command: Vec<OsString>,
}

#[derive(Subcommand)]
pub(super) enum CheckpointCommand {
    /// List the checkpoints, oldest first
    Ls(Named),
    /// Set a checkpoint's label. Empty text removes it
    Label {
        /// The sandbox
        name: String,
        /// The checkpoint
        #[arg(value_name = "REF")]
        reference: String,
        /// The label
        text: String,
    },
    /// Remove one, and free what only it stored
    Rm {
        /// The sandbox
        name: String,
        /// The checkpoint
        #[arg(value_name = "REF")]
        reference: String,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Args)]
pub(super) struct Travel {
    /// Say why, for the timeline
    #[arg(long, value_name = "TEXT")]
    pub(super) note: Option<String>,
    /// Show what would happen, and change nothing
    #[arg(long)]
    pub(super) dry_run: bool,
    /// Leave a machine's mounts as they are
    #[arg(long)]
    pub(super) keep_mounts: bool,
    /// Leave every .git as it is
    #[arg(long)]
    pub(super) keep_git: bool,
    /// Give restored files their recorded times, not the current one
    #[arg(long)]
    pub(super) exact_times: bool,
    /// Replace this path without saving it first. In a machine: a path in a mount, or `/` for disk and memory
    #[arg(long, value_name = "PATH")]
    pub(super) discard: Vec<PathBuf>,
    /// Replace files that a host process has open for writing
    #[arg(long)]
    pub(super) force: bool,
    /// Boot a machine from the checkpoint's disk instead of loading its memory
    #[arg(long)]
    pub(super) boot: bool,
    #[command(flatten)]
    pub(super) consent: Consent,
}

#[derive(Args)]
pub(super) struct Diff {
    #[command(flatten)]
    pub(super) sandbox: Named,
    /// A REF [default: where `rewind` would go]
    pub(super) from: Option<String>,
    /// A REF
    #[arg(default_value = "now")]
    pub(super) to: String,
    /// Count the lines added and removed in each file
    #[arg(long, group = "format")]
    pub(super) stat: bool,
    /// Print a patch that `git apply` takes
    #[arg(long, group = "format")]
    pub(super) patch: bool,
    /// Show each file's old and new lines side by side
    #[arg(long, group = "format")]
    pub(super) side_by_side: bool,
    /// Include what is folded away: .git internals, caches, and the files of listed packages
    #[arg(long)]
    pub(super) all: bool,
    /// Only these paths
    #[arg(last = true, value_name = "PATH")]
    pub(super) paths: Vec<PathBuf>,
}

#[derive(Subcommand)]
pub(super) enum LogCommand {
    /// Check that no entry was changed, removed or moved
    Verify {
        #[command(flatten)]
        sandbox: Named,
        /// A head from an earlier check, which the log must still have
        #[arg(long, value_name = "HASH")]
        head: Option<String>,
    },
    /// Print it as JSON Lines, which can be verified without belay
    Export(Named),
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Shell {
    Bash,
    Zsh,
}

#[derive(Args)]
pub(super) struct Record {
    pub(super) shell: u32,
    #[arg(long)]
    pub(super) guess: bool,
    #[arg(long)]
    pub(super) exit: Option<i32>,
}
