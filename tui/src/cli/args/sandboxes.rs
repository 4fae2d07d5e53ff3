//! Making sandboxes, and running commands in them.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args, Subcommand, ValueEnum};

use super::{Consent, Named, Retain, SecretFlags};
use crate::config::parse_size;

pub(super) const MACHINE_FLAGS: [&str; 9] =
    ["image", "mount", "packages", "memory", "cpus", "disk", "driver", "allow", "publish"];

/// The flags for which a container has no use.
pub(super) const HARDWARE_FLAGS: [&str; 7] =
    ["image", "mount", "packages", "memory", "cpus", "disk", "driver"];

#[derive(Args)]
pub(in crate::cli) struct Demo {
    /// Use a folder, which needs nothing installed
    #[arg(long)]
    pub(in crate::cli) folder: bool,
    /// Do not open the dashboard afterwards
    #[arg(long)]
    pub(in crate::cli) no_dashboard: bool,
    #[command(flatten)]
    pub(in crate::cli) consent: Consent,
}

#[derive(Subcommand)]
pub(in crate::cli) enum SandboxCommand {
    /// Create a machine or a container, or track a folder
    Create(Box<Create>),
    /// List the sandboxes
    Ls,
    /// Describe one
    Show(Named),
    /// Save a machine or a container, and stop it
    Stop(Named),
    /// Resume a stopped machine with its processes, or start a container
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
    /// Let a machine or a container reach a host, from now on
    #[command(override_usage = "belay sandbox allow [OPTIONS] [NAME] <HOST>")]
    Allow(Reach),
    /// Stop one from reaching a host, and reset its connections there
    #[command(override_usage = "belay sandbox deny [OPTIONS] [NAME] <HOST>")]
    Deny(Reach),
    /// Make a port of a machine or a container reachable on the host's loopback
    #[command(override_usage = "belay sandbox publish [OPTIONS] [NAME] <HOSTPORT:PORT>")]
    Publish {
        /// The host's port and the sandbox's, or one number for both
        #[arg(required = true, value_name = "HOSTPORT:PORT")]
        operands: Vec<OsString>,
    },
    /// Stop that
    #[command(override_usage = "belay sandbox unpublish [OPTIONS] [NAME] <HOSTPORT>")]
    Unpublish {
        /// The host's port
        #[arg(required = true, value_name = "HOSTPORT")]
        operands: Vec<OsString>,
    },
    /// Choose variables and a directory for all later commands of a machine or a container
    Set(Set),
    /// Show or change how long its checkpoints are kept
    Retain(Retain),
    /// Say where a folder or a mount has been moved to
    #[command(override_usage = "belay sandbox relocate [OPTIONS] [NAME] <PATH>")]
    Relocate {
        /// Its root now
        #[arg(required = true, value_name = "PATH")]
        operands: Vec<OsString>,
    },
}

#[derive(Args)]
pub(in crate::cli) struct Reach {
    /// A name, *.domain, address, range or `public`, with :PORT or without; or @apt, @pip, @npm or @cargo
    #[arg(required = true, value_name = "HOST")]
    pub(in crate::cli) operands: Vec<OsString>,
}

#[derive(Subcommand)]
pub(in crate::cli) enum ImageCommand {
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
pub(in crate::cli) struct Fork {
    /// The new sandbox's name
    #[arg(required = true, value_name = "NEW")]
    pub(in crate::cli) operands: Vec<OsString>,
    /// The checkpoint to start from
    #[arg(long, value_name = "REF", default_value = "now")]
    pub(in crate::cli) from: String,
    /// A new directory for its files [default: beside a folder, and in the store for mounts]
    #[arg(long, value_name = "PATH")]
    pub(in crate::cli) folder: Option<PathBuf>,
    /// Make a port of the fork reachable on the host's loopback. It has none of its origin's
    #[arg(long, value_name = "HOSTPORT:PORT")]
    pub(in crate::cli) publish: Vec<String>,
}

#[derive(Args)]
#[command(group(ArgGroup::new("files").args(["folder", "container", "mount"])))]
#[command(group(ArgGroup::new("patterns").args(["exclude", "include"]).multiple(true).requires("files")))]
pub(in crate::cli) struct Create {
    /// Letters, digits, dots, dashes and underscores
    pub(in crate::cli) name: String,
    /// Track this host directory instead of making a machine
    #[arg(long, value_name = "PATH", conflicts_with_all = MACHINE_FLAGS, conflicts_with_all = ["secret", "ssh_agent"])]
    pub(in crate::cli) folder: Option<PathBuf>,
    /// Make a container for this project: your own tools, isolated, with a home that rewinds
    #[arg(long, value_name = "PATH", conflicts_with_all = HARDWARE_FLAGS)]
    pub(in crate::cli) container: Option<PathBuf>,
    #[command(flatten)]
    pub(in crate::cli) sharing: Sharing,
    #[command(flatten)]
    pub(in crate::cli) filters: Filters,
    #[command(flatten)]
    pub(in crate::cli) machine: Machine,
    #[command(flatten)]
    pub(in crate::cli) secrets: SecretFlags,
}

#[derive(Args, Default, PartialEq)]
pub(in crate::cli) struct Sharing {
    /// Let a container see a path live, even a hidden one. A writable directory is saved like the project
    #[arg(long, value_name = "PATH[:ro]", requires = "container")]
    pub(in crate::cli) share: Vec<OsString>,
    /// Hide a path from a container
    #[arg(long, value_name = "PATH", requires = "container")]
    pub(in crate::cli) hide: Vec<PathBuf>,
    /// Give a container the GPU's devices
    #[arg(long, requires = "container")]
    pub(in crate::cli) gpu: bool,
}

#[derive(Args)]
pub(in crate::cli) struct Apply {
    /// The files or directories to apply [default: all changes but those in caches]
    #[arg(value_name = "PATH")]
    pub(in crate::cli) operands: Vec<OsString>,
    /// Show what would change, and change nothing
    #[arg(long)]
    pub(in crate::cli) dry_run: bool,
    /// For a container that is a fork: copy its home to the real one, instead of its project to its origin
    #[arg(long)]
    pub(in crate::cli) home: bool,
    /// Leave this path of the origin as it is
    #[arg(long, value_name = "PATH")]
    pub(in crate::cli) keep: Vec<PathBuf>,
    /// Where both sides have changed the same thing, take this sandbox's version
    #[arg(long)]
    pub(in crate::cli) overwrite: bool,
    #[command(flatten)]
    pub(in crate::cli) consent: Consent,
}

#[derive(Args)]
pub(in crate::cli) struct Filters {
    /// Leave out what matches, as in .gitignore
    #[arg(long, value_name = "GLOB")]
    pub(in crate::cli) exclude: Vec<String>,
    /// Save a matching cache directory all the same
    #[arg(long, value_name = "GLOB")]
    pub(in crate::cli) include: Vec<String>,
}

#[derive(Args, Default, PartialEq)]
pub(in crate::cli) struct Machine {
    /// An OCI reference, an OCI layout, a `docker save` archive or a root filesystem's tar [default: Debian 13]
    #[arg(long, conflicts_with = "packages")]
    pub(in crate::cli) image: Option<String>,
    /// Share a host directory, which is saved and rewound with the machine
    #[arg(long, value_name = "HOST:GUEST[:ro]")]
    pub(in crate::cli) mount: Vec<OsString>,
    /// Let it reach a name, *.domain, address, range or `public`; or @apt, @pip, @npm or @cargo
    #[arg(long, value_name = "HOST[:PORT]")]
    pub(in crate::cli) allow: Vec<String>,
    /// Make a port of the sandbox reachable on the host's loopback
    #[arg(long, value_name = "HOSTPORT:PORT")]
    pub(in crate::cli) publish: Vec<String>,
    /// Add a Debian package to the default image
    #[arg(long = "package", value_name = "DEB")]
    pub(in crate::cli) packages: Vec<String>,
    /// The machine's memory [default: 2G]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub(in crate::cli) memory: Option<u64>,
    /// Its processors [default: 2, or 1 under emulation and on a host with one]
    #[arg(long, value_name = "N")]
    pub(in crate::cli) cpus: Option<u32>,
    /// Its disk, of which only what is used takes space [default: 32G]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub(in crate::cli) disk: Option<u64>,
    /// What runs it: belay's own monitor, or QEMU. `auto` is BELAY_DRIVER, else the first where KVM works
    #[arg(long)]
    pub(in crate::cli) driver: Option<Driver>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(in crate::cli) enum Driver {
    Auto,
    Kvm,
    Qemu,
}

#[derive(Args)]
#[command(group(clap::ArgGroup::new("setting").args(["env", "unset", "workdir"]).required(true).multiple(true)))]
pub(in crate::cli) struct Set {
    #[command(flatten)]
    pub(in crate::cli) sandbox: Named,
    /// Set a variable, to this value or to your own
    #[arg(long, value_name = "K[=V]")]
    pub(in crate::cli) env: Vec<OsString>,
    /// Stop setting one
    #[arg(long, value_name = "K")]
    pub(in crate::cli) unset: Vec<String>,
    /// Where commands start. '' goes back to the default
    #[arg(long, value_name = "DIR")]
    pub(in crate::cli) workdir: Option<OsString>,
}

/// How `exec` and `shell` start their program.
#[derive(Args)]
pub(in crate::cli) struct Start {
    /// Where to run it [default: the current directory's place in a mount or a container, else the image's working directory or the folder's root]
    #[arg(long, value_name = "DIR")]
    pub(in crate::cli) workdir: Option<PathBuf>,
    /// Set a variable, or pass on your own
    #[arg(long, value_name = "K[=V]")]
    pub(in crate::cli) env: Vec<OsString>,
    #[command(flatten)]
    pub(in crate::cli) secrets: SecretFlags,
}

fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    let bare = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let limit = bare.or_else(|| text.parse::<jiff::SignedDuration>().ok()?.try_into().ok());
    limit.filter(|own| !own.is_zero()).ok_or("give a time such as 90, 30s or 5m")
}

#[derive(Args)]
pub(in crate::cli) struct Exec {
    #[command(flatten)]
    pub(in crate::cli) sandbox: Named,
    /// Save neither before nor after
    #[arg(long)]
    pub(in crate::cli) no_checkpoint: bool,
    /// Leave it running in the background, with no input or output
    #[arg(long)]
    pub(in crate::cli) detach: bool,
    /// End it after this long, and exit with 124
    #[arg(long, value_name = "TIME", value_parser = parse_timeout, conflicts_with = "detach")]
    pub(in crate::cli) timeout: Option<Duration>,
    /// In a machine, run it as this user [default: the image's own]
    #[arg(long, value_name = "USER[:GROUP]")]
    pub(in crate::cli) user: Option<String>,
    #[command(flatten)]
    pub(in crate::cli) start: Start,
    /// The program and its arguments
    #[arg(last = true, required = true, value_name = "CMD")]
    pub(in crate::cli) command: Vec<OsString>,
}
