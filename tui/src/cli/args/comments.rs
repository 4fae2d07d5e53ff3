//! Comments on lines.

use std::ffi::OsString;

use clap::{Args, Subcommand};

use super::Named;

#[derive(Args)]
#[command(subcommand_negates_reqs = true, args_conflicts_with_subcommands = true)]
pub(in crate::cli) struct Comment {
    #[command(subcommand)]
    pub(in crate::cli) command: Option<CommentCommand>,
    /// A line or a range of lines of the live file, and then the text
    #[arg(required = true, value_name = "PATH:LINE")]
    pub(in crate::cli) operands: Vec<OsString>,
}

#[derive(Subcommand)]
pub(in crate::cli) enum CommentCommand {
    /// List the comments, each at the line where its code is now
    Ls(Named),
    /// Remove one
    #[command(override_usage = "belay comment rm [OPTIONS] [NAME] <ID>")]
    Rm {
        /// Its number
        #[arg(required = true, value_name = "ID")]
        operands: Vec<OsString>,
    },
}
