//! The commands for coding agents and recorded shells.

use std::ffi::OsString;
use std::path::PathBuf;

use belay_agents::known::Agent;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Subcommand, ValueEnum};

use super::sandboxes::{HARDWARE_FLAGS, MACHINE_FLAGS, Sharing};
use super::{Consent, Filters, Machine, SecretFlags, SignInFlags};

fn agent_name() -> impl TypedValueParser<Value = Agent> {
    PossibleValuesParser::new(Agent::ALL.iter().map(|agent| agent.name()))
        .try_map(|name| Agent::named(&name).ok_or("no such agent"))
}

#[derive(Subcommand)]
pub(in crate::cli) enum AgentCommand {
    /// Start it with its hooks and belay's tools, and show it in the dashboard. Without a terminal, stream its output
    Run(Box<AgentRun>),
}

#[derive(Args)]
#[command(group(clap::ArgGroup::new("unconfined").arg("folder").conflicts_with_all(["secret", "ssh_agent"])))]
pub(in crate::cli) struct AgentRun {
    /// The sandbox to use or create [default: the one that has this project, or one named after it]
    #[arg(long)]
    pub(in crate::cli) name: Option<String>,
    /// Run it in a machine that has the current directory at /work
    #[arg(long = "machine", conflicts_with = "folder")]
    pub(in crate::cli) in_machine: bool,
    /// Run it in a container for the current directory: your own tools, isolated, with a home that rewinds
    #[arg(long, conflicts_with_all = ["folder", "in_machine"], conflicts_with_all = HARDWARE_FLAGS)]
    pub(in crate::cli) container: bool,
    #[command(flatten)]
    pub(in crate::cli) sharing: Sharing,
    /// Run it on the host in this directory, at native speed and without isolation
    #[arg(long, value_name = "PATH", conflicts_with_all = MACHINE_FLAGS)]
    pub(in crate::cli) folder: Option<PathBuf>,
    #[command(flatten)]
    pub(in crate::cli) filters: Filters,
    #[command(flatten)]
    pub(in crate::cli) machine: Machine,
    /// Set a variable, or pass on your own
    #[arg(long, value_name = "K[=V]")]
    pub(in crate::cli) env: Vec<OsString>,
    #[command(flatten)]
    pub(in crate::cli) secrets: SecretFlags,
    #[command(flatten)]
    pub(in crate::cli) sign_in: SignInFlags,
    #[command(flatten)]
    pub(in crate::cli) consent: Consent,
    /// The agent and its arguments
    #[arg(last = true, required = true, value_name = "CMD")]
    pub(in crate::cli) command: Vec<OsString>,
}

#[derive(Args)]
#[command(subcommand_negates_reqs = true)]
pub(in crate::cli) struct Hook {
    #[command(subcommand)]
    pub(in crate::cli) command: Option<HookCommand>,
    /// The agent that calls
    #[arg(required = true, value_parser = agent_name())]
    pub(in crate::cli) agent: Option<Agent>,
    /// Give up on a checkpoint after this long. It must be less than the agent's own timeout
    #[arg(long, value_name = "SECONDS", default_value_t = Self::WAIT)]
    pub(in crate::cli) wait: u16,
}

impl Hook {
    /// Below the shortest default timeout of any agent.
    pub(in crate::cli) const WAIT: u16 = 50;
}

#[derive(Subcommand)]
pub(in crate::cli) enum HookCommand {
    /// Add belay's hooks to an agent's settings
    Install(Settings),
    /// Take them out again
    Remove(Settings),
}

#[derive(Args)]
pub(in crate::cli) struct Settings {
    /// The agent
    #[arg(value_parser = agent_name())]
    pub(in crate::cli) agent: Agent,
    /// Change this project's settings instead of your own
    #[arg(long, value_name = "DIR")]
    pub(in crate::cli) project: Option<PathBuf>,
}

#[derive(Subcommand)]
pub(in crate::cli) enum McpCommand {
    /// Speak the Model Context Protocol on standard input and output
    Serve(Serve),
}

#[derive(Args)]
pub(in crate::cli) struct Serve {
    /// Reach this sandbox alone [default: all machines and containers, and the folder that holds the current directory]
    #[arg(long, value_name = "NAME")]
    pub(in crate::cli) sandbox: Option<String>,
    /// Offer only the tools that change nothing
    #[arg(long)]
    pub(in crate::cli) readonly: bool,
    /// Let sandbox_exec run in a folder, which is a shell on the host
    #[arg(long)]
    pub(in crate::cli) allow_host_exec: bool,
    /// Who acts, for the log [default: the client's own name]
    #[arg(long, value_name = "NAME")]
    pub(in crate::cli) actor: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
pub(in crate::cli) enum Shell {
    Bash,
    Zsh,
}

#[derive(Args)]
pub(in crate::cli) struct Record {
    pub(in crate::cli) shell: u32,
    #[arg(long)]
    pub(in crate::cli) guess: bool,
    /// Another part of the line may have reported it already.
    #[arg(long)]
    pub(in crate::cli) part: bool,
    #[arg(long)]
    pub(in crate::cli) exit: Option<i32>,
}
