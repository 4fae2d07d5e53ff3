//! The commands for remotes.

use clap::{Args, Subcommand};

use super::{Consent, Named};

#[derive(Subcommand)]
pub(in crate::cli) enum RemoteCommand {
    /// Add one, and set it up if it is empty. One that is in use needs its key in BELAY_REMOTE_KEY
    Add {
        /// A name for it
        remote: String,
        /// s3://BUCKET/PREFIX or file:///PATH
        url: String,
    },
    /// List them
    Ls,
    /// List the sandboxes that one holds
    Show {
        /// The remote [default: the only one]
        remote: Option<String>,
    },
    /// Print its key, without which nothing there can be read
    Key {
        /// The remote [default: the only one]
        remote: Option<String>,
    },
    /// Forget one. What it holds stays there
    Rm {
        /// The remote
        remote: String,
    },
    /// Delete sandboxes from one
    Erase {
        /// The remote
        remote: String,
        /// Their names there. One that ends in `*` stands for all that begin that way
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Args)]
pub(in crate::cli) struct Push {
    #[command(flatten)]
    pub(in crate::cli) sandbox: Named,
    /// Where to [default: the only remote]
    #[arg(long)]
    pub(in crate::cli) remote: Option<String>,
    /// Its name there, from now on [default: its own]
    #[arg(long = "name", value_name = "NAME")]
    pub(in crate::cli) name_there: Option<String>,
    /// Go on pushing each change until interrupted
    #[arg(long)]
    pub(in crate::cli) follow: bool,
    /// Leave a machine's memory out, so that its forks boot from its disk
    #[arg(long)]
    pub(in crate::cli) no_memory: bool,
    /// Include memory even if real credentials have entered the machine
    #[arg(long, conflicts_with = "no_memory")]
    pub(in crate::cli) keep_memory: bool,
    /// Send everything again, which mends damage at the remote
    #[arg(long)]
    pub(in crate::cli) resend: bool,
}

#[derive(Args)]
pub(in crate::cli) struct Pull {
    /// A mirror, or a sandbox at the remote
    #[arg(value_name = "NAME")]
    pub(in crate::cli) sandbox: String,
    /// Where from [default: the mirror's remote, or the only one]
    #[arg(long)]
    pub(in crate::cli) remote: Option<String>,
    /// The mirror's name [default: the same]
    #[arg(long)]
    pub(in crate::cli) name: Option<String>,
    /// Go on pulling each change until interrupted
    #[arg(long)]
    pub(in crate::cli) follow: bool,
}
