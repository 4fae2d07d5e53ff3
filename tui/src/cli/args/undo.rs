//! Steps, and the ways to take them back.

use std::ffi::OsString;
use std::path::PathBuf;

use belay_base::ids::StepNumber;
use clap::{Args, Subcommand};

use super::{Consent, Named, Paths};

#[derive(Subcommand)]
pub(in crate::cli) enum StepCommand {
    /// List the steps, oldest first
    Ls {
        /// The sandbox
        name: Option<String>,
        /// Only those of this run
        #[arg(long)]
        run: Option<String>,
        /// Only the last N
        #[arg(long, value_name = "N")]
        last: Option<usize>,
    },
    /// Show one, with its output and the files, packages and processes that it changed
    #[command(override_usage = "belay step show [OPTIONS] [NAME] <STEP>")]
    Show {
        /// The step's number
        #[arg(required = true, value_name = "STEP")]
        operands: Vec<OsString>,
        /// If it is still running, print its output as it comes, until it ends
        #[arg(long)]
        follow: bool,
    },
}

#[derive(Args)]
pub(in crate::cli) struct Undo {
    #[command(flatten)]
    pub(in crate::cli) sandbox: Named,
    /// The step to take back. Repeat it for several
    #[arg(long, value_name = "STEP")]
    pub(in crate::cli) step: Vec<StepNumber>,
    /// Take back only this path, or only the change at this line of it
    #[arg(long, value_name = "PATH[:LINE]")]
    pub(in crate::cli) only: Vec<PathBuf>,
    #[command(flatten)]
    pub(in crate::cli) conflicts: Conflicts,
    /// In a machine, take the step back in the mounts, and leave the machine running as it is
    #[arg(long, conflicts_with_all = ["keep_mounts", "boot"])]
    pub(in crate::cli) files_only: bool,
    #[command(flatten)]
    pub(in crate::cli) how: RewindFlags,
}

#[derive(Args)]
pub(in crate::cli) struct Conflicts {
    /// Leave this path as it is
    #[arg(long, value_name = "PATH")]
    pub(in crate::cli) keep: Vec<PathBuf>,
    /// Where later work is in the way, take that back too
    #[arg(long)]
    pub(in crate::cli) overwrite: bool,
}

#[derive(Args)]
pub(in crate::cli) struct Reject {
    /// Its id, such as web-run-2 [default: the last run here]
    pub(in crate::cli) run: Option<String>,
    /// Say why, for the log and the agent
    #[arg(long, value_name = "TEXT")]
    pub(in crate::cli) note: Option<String>,
    /// Show what would happen, and change nothing
    #[arg(long)]
    pub(in crate::cli) dry_run: bool,
    #[command(flatten)]
    pub(in crate::cli) conflicts: Conflicts,
    /// Replace files that a host process has open for writing
    #[arg(long)]
    pub(in crate::cli) force: bool,
    #[command(flatten)]
    pub(in crate::cli) consent: Consent,
}

#[derive(Args)]
pub(in crate::cli) struct RewindFlags {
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
