//! Keys that stay outside a sandbox.

use std::ffi::OsString;

use clap::{Args, Subcommand};

use super::Named;

#[derive(Args)]
pub(in crate::cli) struct SecretFlags {
    /// Give the sandbox a placeholder for your variable VAR, which belay replaces in requests to these hosts
    #[arg(long, value_name = "VAR@HOST[:PORT][,HOST]...")]
    pub(in crate::cli) secret: Vec<String>,
    /// Let the sandbox sign with the keys in your SSH agent. Each signature is logged
    #[arg(long)]
    pub(in crate::cli) ssh_agent: bool,
}

#[derive(Args, Clone, Copy)]
pub(in crate::cli) struct SignInFlags {
    /// Give the agent its real keys and login in place of placeholders. A machine's checkpoints then hold them
    #[arg(long)]
    pub(in crate::cli) real_credentials: bool,
}

#[derive(Subcommand)]
pub(in crate::cli) enum SecretCommand {
    /// Add a secret, or give one a new value or further hosts
    #[command(override_usage = "belay secret add [OPTIONS] [NAME] <VAR@HOST>")]
    Add {
        /// The variable, and the hosts that may get its value: VAR@HOST[:PORT][,HOST]...
        #[arg(required = true, value_name = "VAR@HOST")]
        operands: Vec<OsString>,
        /// A shell line that prints the value. It runs on the host, now and whenever the sandbox starts [default: your variable VAR]
        #[arg(long, value_name = "COMMAND")]
        from: Option<String>,
    },
    /// List a sandbox's secrets, without their values
    Ls(Named),
    /// Remove one, so that its placeholder stops working
    #[command(override_usage = "belay secret rm [OPTIONS] [NAME] <VAR>")]
    Rm {
        /// The variable
        #[arg(required = true, value_name = "VAR")]
        operands: Vec<OsString>,
    },
}
