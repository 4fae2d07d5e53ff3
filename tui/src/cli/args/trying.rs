//! The commands that let an agent try something many times.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Args;

use super::{Checking, Consent, Named, SignInFlags};

#[derive(Args)]
pub(in crate::cli) struct Explore {
    #[command(flatten)]
    pub(in crate::cli) sandbox: Named,
    /// How many forks to try in
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..=64))]
    pub(in crate::cli) attempts: u16,
    /// The shell line that judges an attempt, in a copy of it. Exit code 0 passes
    #[arg(long, value_name = "CMD")]
    pub(in crate::cli) check: OsString,
    /// How many run at a time [default: all]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    pub(in crate::cli) parallel: Option<u16>,
    /// End an agent that takes longer
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..))]
    pub(in crate::cli) agent_timeout: Option<u64>,
    #[command(flatten)]
    pub(in crate::cli) checking: Checking,
    #[command(flatten)]
    pub(in crate::cli) keys: AgentKeys,
    /// The agent. `{attempt}` in an argument, and the variable BELAY_ATTEMPT, are the attempt's number
    #[arg(last = true, required = true, value_name = "AGENT_CMD")]
    pub(in crate::cli) command: Vec<OsString>,
}

#[derive(Args)]
pub(in crate::cli) struct AgentKeys {
    /// Set a variable for the agent, or pass on your own
    #[arg(long, value_name = "K[=V]")]
    pub(in crate::cli) env: Vec<OsString>,
    /// Give the agent a placeholder for your variable VAR, which belay replaces in requests to these hosts
    #[arg(long, value_name = "VAR@HOST[:PORT][,HOST]...")]
    pub(in crate::cli) secret: Vec<String>,
    #[command(flatten)]
    pub(in crate::cli) sign_in: SignInFlags,
    #[command(flatten)]
    pub(in crate::cli) consent: Consent,
}

#[derive(Args)]
pub(in crate::cli) struct OnKubernetes {
    /// Run each trial in a pod, through kubectl
    #[arg(long, requires = "worker_image")]
    pub(in crate::cli) kubernetes: bool,
    /// The remote on S3 through which machines and results travel [default: the only one]
    #[arg(long, requires = "kubernetes")]
    pub(in crate::cli) remote: Option<String>,
    /// The pods' image, which `tui/package` builds
    #[arg(long, value_name = "IMAGE", requires = "kubernetes")]
    pub(in crate::cli) worker_image: Option<String>,
    /// How many pods run at a time
    #[arg(long, value_name = "N", default_value_t = 8, requires = "kubernetes", value_parser = clap::value_parser!(u32).range(1..))]
    pub(in crate::cli) parallel: u32,
    /// The namespace [default: that of kubectl's context]
    #[arg(long, value_name = "NS", requires = "kubernetes")]
    pub(in crate::cli) namespace: Option<String>,
    /// A patch for the Job, as for `kubectl patch`: tolerations, a service account, limits
    #[arg(long, value_name = "FILE", requires = "kubernetes")]
    pub(in crate::cli) job_patch: Option<PathBuf>,
    /// Gather the results of an evaluation on Kubernetes that was interrupted [default: the last one]
    #[arg(long, value_name = "ID", conflicts_with_all = ["kubernetes", "tasks", "command"])]
    pub(in crate::cli) attach: Option<Option<String>>,
}

#[derive(Args)]
pub(in crate::cli) struct Eval {
    /// A directory with task.toml, instruction.md and tests/test.sh, or one with such directories in it
    #[arg(value_name = "TASK_DIR", required_unless_present = "attach")]
    pub(in crate::cli) tasks: Vec<PathBuf>,
    /// Only say which tasks can be run. With --json, print how each is read
    #[arg(long, conflicts_with = "attach")]
    pub(in crate::cli) dry_run: bool,
    /// How often to try
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=1000))]
    pub(in crate::cli) trials: u32,
    /// Start from this machine instead of the task's image
    #[arg(long, value_name = "NAME")]
    pub(in crate::cli) sandbox: Option<String>,
    /// Its checkpoint
    #[arg(long, value_name = "REF", default_value = "@", requires = "sandbox")]
    pub(in crate::cli) from: String,
    /// Leave each trial as a stopped machine. On Kubernetes, push each with its memory
    #[arg(long)]
    pub(in crate::cli) keep: bool,
    #[command(flatten)]
    pub(in crate::cli) keys: AgentKeys,
    #[command(flatten)]
    pub(in crate::cli) cluster: OnKubernetes,
    /// The agent. The instruction is its standard input, and takes the place of an argument `{instruction}`
    #[arg(last = true, required_unless_present_any = ["attach", "dry_run"], value_name = "AGENT_CMD")]
    pub(in crate::cli) command: Vec<OsString>,
}
