//! Reading, restoring and thinning what is saved.

use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::{Consent, Named};

#[derive(Subcommand)]
pub(in crate::cli) enum CheckpointCommand {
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
pub(in crate::cli) struct Travel {
    /// Say why, for the timeline
    #[arg(long, value_name = "TEXT")]
    pub(in crate::cli) note: Option<String>,
    /// Show what would happen, and change nothing
    #[arg(long)]
    pub(in crate::cli) dry_run: bool,
    /// Leave a machine's mounts as they are
    #[arg(long)]
    pub(in crate::cli) keep_mounts: bool,
    /// Leave every .git as it is
    #[arg(long)]
    pub(in crate::cli) keep_git: bool,
    /// Give restored files their recorded times, not the current one
    #[arg(long)]
    pub(in crate::cli) exact_times: bool,
    /// Replace this path without saving it first. In a machine: a path in a mount, or `/` for disk and memory
    #[arg(long, value_name = "PATH")]
    pub(in crate::cli) discard: Vec<PathBuf>,
    /// Replace files that a host process has open for writing
    #[arg(long)]
    pub(in crate::cli) force: bool,
    /// Boot a machine from the checkpoint's disk instead of loading its memory
    #[arg(long)]
    pub(in crate::cli) boot: bool,
    #[command(flatten)]
    pub(in crate::cli) consent: Consent,
}

#[derive(Args)]
pub(in crate::cli) struct Diff {
    #[command(flatten)]
    pub(in crate::cli) sandbox: Named,
    /// A REF [default: where `rewind` would go]
    pub(in crate::cli) from: Option<String>,
    /// A REF
    #[arg(default_value = "now")]
    pub(in crate::cli) to: String,
    /// Count the lines added and removed in each file
    #[arg(long, group = "format")]
    pub(in crate::cli) stat: bool,
    /// Print a patch that `git apply` takes
    #[arg(long, group = "format")]
    pub(in crate::cli) patch: bool,
    /// Show each file's old and new lines side by side
    #[arg(long, group = "format")]
    pub(in crate::cli) side_by_side: bool,
    /// Include what is folded away: .git internals, caches, and the files of listed packages
    #[arg(long)]
    pub(in crate::cli) all: bool,
    /// Only these paths
    #[arg(last = true, value_name = "PATH")]
    pub(in crate::cli) paths: Vec<PathBuf>,
}

#[derive(Args)]
pub(in crate::cli) struct Watch {
    #[command(flatten)]
    pub(in crate::cli) sandbox: Named,
    /// Go on in the background
    #[arg(long, conflicts_with = "stop")]
    pub(in crate::cli) detach: bool,
    /// End the watching in the background
    #[arg(long)]
    pub(in crate::cli) stop: bool,
}

#[derive(Args)]
pub(in crate::cli) struct Search {
    /// The sandbox
    pub(in crate::cli) name: String,
    /// A regular expression, matched against each line
    pub(in crate::cli) pattern: String,
    /// Only these paths
    #[arg(value_name = "PATH")]
    pub(in crate::cli) paths: Vec<PathBuf>,
    /// The checkpoint to search
    #[arg(long, value_name = "REF", default_value = "now")]
    pub(in crate::cli) at: String,
    /// Search every version of every file, deleted ones too
    #[arg(long, conflicts_with = "at")]
    pub(in crate::cli) all: bool,
    /// Match letters in either case
    #[arg(short, long)]
    pub(in crate::cli) ignore_case: bool,
}

#[derive(Args)]
pub(in crate::cli) struct Paths {
    /// The sandbox
    pub(in crate::cli) name: String,
    /// Absolute in a machine, relative in a folder
    #[arg(required = true, value_name = "PATH")]
    pub(in crate::cli) paths: Vec<PathBuf>,
}

#[derive(Args)]
pub(in crate::cli) struct Restore {
    #[command(flatten)]
    pub(in crate::cli) what: Paths,
    /// The checkpoint to take them from
    #[arg(long, value_name = "REF")]
    pub(in crate::cli) from: String,
    /// Show what would happen, and change nothing
    #[arg(long)]
    pub(in crate::cli) dry_run: bool,
    /// Give files in a folder or a mount their recorded times, not the current one
    #[arg(long)]
    pub(in crate::cli) exact_times: bool,
    /// Replace files that a host process has open for writing
    #[arg(long)]
    pub(in crate::cli) force: bool,
    #[command(flatten)]
    pub(in crate::cli) consent: Consent,
}

#[derive(Args)]
pub(in crate::cli) struct Prune {
    /// The sandbox [default: all of them]
    pub(in crate::cli) name: Option<String>,
    /// Show what would go, and change nothing
    #[arg(long)]
    pub(in crate::cli) dry_run: bool,
    #[command(flatten)]
    pub(in crate::cli) consent: Consent,
}

#[derive(Args)]
pub(in crate::cli) struct Retain {
    #[command(flatten)]
    pub(in crate::cli) sandbox: Named,
    /// Keep every checkpoint this long [at first: 24]
    #[arg(long, value_name = "N")]
    pub(in crate::cli) all_hours: Option<u32>,
    /// Keep the last of each hour this long [at first: 7]
    #[arg(long, value_name = "N")]
    pub(in crate::cli) hourly_days: Option<u32>,
    /// Keep the last of each day this long [at first: 30]
    #[arg(long, value_name = "N")]
    pub(in crate::cli) daily_days: Option<u32>,
    /// Keep this many of the newest in any case [at first: 100]
    #[arg(long, value_name = "N")]
    pub(in crate::cli) last: Option<u32>,
    /// Keep the states before rewinds and around destructive commands this long [at first: 30]
    #[arg(long, value_name = "N")]
    pub(in crate::cli) guard_days: Option<u32>,
    /// Keep the steps of agents' runs this long [at first: 7]
    #[arg(long, value_name = "N")]
    pub(in crate::cli) run_days: Option<u32>,
}

#[derive(Args)]
pub(in crate::cli) struct Export {
    /// The sandbox
    pub(in crate::cli) name: String,
    /// A new file
    pub(in crate::cli) file: PathBuf,
    /// Leave out a machine's memory, so that it boots where it is imported
    #[arg(long)]
    pub(in crate::cli) no_memory: bool,
}

#[derive(Args)]
pub(in crate::cli) struct Import {
    /// What `export` wrote
    pub(in crate::cli) file: PathBuf,
    /// The new sandbox's name [default: the one that it had]
    #[arg(long, value_name = "NEW")]
    pub(in crate::cli) name: Option<String>,
    /// A new directory for its files [default: ./NAME for a folder, and in the store for mounts]
    #[arg(long, value_name = "PATH")]
    pub(in crate::cli) folder: Option<PathBuf>,
}
