//! Reading and thinning what is saved.

use std::ffi::OsString;
use std::path::PathBuf;

use belay_base::error::Error;
use belay_base::ids::StepNumber;
use belay_base::text::Encoding;
use clap::{Args, Subcommand};

use super::{Consent, Named};

#[derive(Subcommand)]
pub(in crate::cli) enum CheckpointCommand {
    /// List the checkpoints, oldest first
    Ls(Named),
    /// Set a checkpoint's label. Empty text removes it
    #[command(override_usage = "belay checkpoint label [OPTIONS] [NAME] <REF> <TEXT>")]
    Label {
        /// The checkpoint, and then its label
        #[arg(required = true, value_name = "REF")]
        operands: Vec<OsString>,
    },
    /// Remove one, and free what only it stored
    #[command(override_usage = "belay checkpoint rm [OPTIONS] [NAME] <REF>")]
    Rm {
        /// The checkpoint
        #[arg(required = true, value_name = "REF")]
        operands: Vec<OsString>,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Args)]
pub(in crate::cli) struct Diff {
    /// The two states to compare. NAME:REF is a state of another sandbox [default: where `rewind` would go, and `now`]
    #[arg(value_name = "REF")]
    pub(in crate::cli) operands: Vec<OsString>,
    /// Show this step's own changes
    #[arg(long, value_name = "STEP")]
    pub(in crate::cli) step: Option<StepNumber>,
    /// Show this run's own changes
    #[arg(long, conflicts_with = "step")]
    pub(in crate::cli) run: Option<String>,
    /// Count the lines added and removed in each file
    #[arg(long, group = "format")]
    pub(in crate::cli) stat: bool,
    /// Print the patch that git would
    #[arg(long, group = "format")]
    pub(in crate::cli) patch: bool,
    /// Print a patch that has the contents of binary files too
    #[arg(long, conflicts_with_all = ["stat", "side_by_side"])]
    pub(in crate::cli) binary: bool,
    /// Show each file's old and new lines side by side
    #[arg(long, group = "format")]
    pub(in crate::cli) side_by_side: bool,
    /// Include what is folded away: .git internals, caches, and the files of listed packages
    #[arg(long)]
    pub(in crate::cli) all: bool,
    /// Only what lies in this directory, with paths that start there
    #[arg(long, value_name = "DIR")]
    pub(in crate::cli) relative: Option<PathBuf>,
    /// How to read the files that have no byte order mark, such as `latin1` or `shift_jis`
    #[arg(long, value_name = "LABEL", default_value = "utf-8", value_parser = encoding)]
    pub(in crate::cli) encoding: Encoding,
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
    /// A regular expression, matched against each line. Any paths after it limit the search
    #[arg(required = true, value_name = "PATTERN")]
    pub(in crate::cli) operands: Vec<OsString>,
    /// The checkpoint to search
    #[arg(long, value_name = "REF", default_value = "now")]
    pub(in crate::cli) at: String,
    /// Search every version of every file, deleted ones too
    #[arg(long, conflicts_with = "at")]
    pub(in crate::cli) all: bool,
    /// Match letters in either case
    #[arg(short, long)]
    pub(in crate::cli) ignore_case: bool,
    /// How to read the files that have no byte order mark, such as `latin1` or `shift_jis`
    #[arg(long, value_name = "LABEL", default_value = "utf-8", value_parser = encoding)]
    pub(in crate::cli) encoding: Encoding,
}

#[derive(Args)]
pub(in crate::cli) struct Blame {
    /// The file
    #[arg(required = true, value_name = "PATH")]
    pub(in crate::cli) operands: Vec<OsString>,
    /// The checkpoint to read
    #[arg(long, value_name = "REF", default_value = "now")]
    pub(in crate::cli) at: String,
    /// How to read a file that has no byte order mark, such as `latin1` or `shift_jis`
    #[arg(long, value_name = "LABEL", default_value = "utf-8", value_parser = encoding)]
    pub(in crate::cli) encoding: Encoding,
}

fn encoding(label: &str) -> Result<Encoding, String> {
    label.parse().map_err(|error: Error| format!("{error}; {}", error.hint().unwrap_or_default()))
}

#[derive(Args)]
pub(in crate::cli) struct Paths {
    /// Files or directories
    #[arg(required = true, value_name = "PATH")]
    pub(in crate::cli) operands: Vec<OsString>,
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
    /// A new file
    #[arg(required = true, value_name = "FILE")]
    pub(in crate::cli) operands: Vec<OsString>,
    /// Leave out a machine's memory, so that it boots where it is imported
    #[arg(long)]
    pub(in crate::cli) no_memory: bool,
    /// Include the memory even if a real credential is known to have entered the machine
    #[arg(long, conflicts_with = "no_memory")]
    pub(in crate::cli) keep_memory: bool,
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
