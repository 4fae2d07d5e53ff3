//! The commands for the log, traces, runs, and checks of the past.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Args, Subcommand, ValueEnum};

use super::{Consent, Named, Reject};

#[derive(Subcommand)]
pub(in crate::cli) enum LogCommand {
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

#[derive(Subcommand)]
pub(in crate::cli) enum TraceCommand {
    /// List a sandbox's traces, oldest first
    Ls(Named),
    /// Show one as a waterfall
    Show {
        /// Its id, or the start of it
        trace_id: String,
    },
    /// Print a sandbox's spans as OTLP, or send them to a collector
    Export(TraceExport),
    /// Add the spans of an OTLP file: protobuf, JSON or JSON Lines, gzipped or not
    #[command(override_usage = "belay trace import [OPTIONS] [NAME] <FILE>")]
    Import {
        /// The file, or `-` for standard input
        #[arg(required = true, value_name = "FILE")]
        operands: Vec<OsString>,
    },
    /// Receive spans from programs on the host, over HTTP and gRPC. A machine's programs need none of this
    Serve {
        #[command(flatten)]
        sandbox: Named,
        /// Where to listen [default: 127.0.0.1:4318 and 127.0.0.1:4317]
        #[arg(long, value_name = "ADDR", value_parser = address)]
        listen: Vec<SocketAddr>,
    },
}

/// A port alone means the loopback.
fn address(text: &str) -> Result<SocketAddr, String> {
    let port = text.strip_prefix("localhost:").or(text.strip_prefix(':')).unwrap_or(text);
    let parsed = port.parse().map(|port: u16| ([127, 0, 0, 1], port).into()).or_else(|_| text.parse());
    parsed.map_err(|_| "write an address and a port, as in 127.0.0.1:4318".to_owned())
}

#[derive(Args)]
pub(in crate::cli) struct TraceExport {
    #[command(flatten)]
    pub(in crate::cli) sandbox: Named,
    /// Only this trace
    #[arg(long, value_name = "TRACE_ID")]
    pub(in crate::cli) trace: Option<String>,
    /// Write to this file
    #[arg(short, long, value_name = "FILE", conflicts_with = "endpoint")]
    pub(in crate::cli) output: Option<PathBuf>,
    /// Send them to this collector
    #[arg(long, value_name = "URL")]
    pub(in crate::cli) endpoint: Option<String>,
    /// `grpc` is for collectors [default: json for a file, else OTEL_EXPORTER_OTLP_PROTOCOL, else protobuf]
    #[arg(long)]
    pub(in crate::cli) format: Option<TraceFormat>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(in crate::cli) enum TraceFormat {
    Json,
    Protobuf,
    Grpc,
}

#[derive(Subcommand)]
pub(in crate::cli) enum RunCommand {
    /// List the runs, oldest first
    Ls {
        /// The sandbox [default: all]
        name: Option<String>,
        /// Only those that began since then, as in `2h ago` or `14:03`
        #[arg(long, value_name = "TIME")]
        since: Option<String>,
    },
    /// Show one: its prompt, each step with its result, and the last message
    Show(OfRun),
    /// Write its whole story, with diffs, rewound attempts, findings and the decision
    Report {
        #[command(flatten)]
        of: OfRun,
        /// [default: by the name of --output, else md]
        #[arg(long)]
        format: Option<ReportFormat>,
        /// Write to this file
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Record that its work stays
    Accept(Decide),
    /// Take back its changes, and keep other work
    Reject(Reject),
}

#[derive(Args)]
pub(in crate::cli) struct OfRun {
    /// Its id, such as web-run-2
    pub(in crate::cli) run: String,
}

#[derive(Args)]
pub(in crate::cli) struct Decide {
    #[command(flatten)]
    pub(in crate::cli) of: OfRun,
    /// Say why, for the log
    #[arg(long, value_name = "TEXT")]
    pub(in crate::cli) note: Option<String>,
    #[command(flatten)]
    pub(in crate::cli) consent: Consent,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(in crate::cli) enum ReportFormat {
    Md,
    Html,
    Json,
}

#[derive(Args)]
pub(in crate::cli) struct Checking {
    /// Where the check runs [default: here, if the sandbox has this directory]
    #[arg(long, value_name = "DIR")]
    pub(in crate::cli) workdir: Option<PathBuf>,
    /// A check that takes longer has failed
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = clap::value_parser!(u64).range(1..))]
    pub(in crate::cli) timeout: u64,
    /// Let the check reach what the sandbox may. Otherwise the network is closed
    #[arg(long)]
    pub(in crate::cli) network: bool,
}

#[derive(Args)]
pub(in crate::cli) struct Bisect {
    #[command(flatten)]
    pub(in crate::cli) sandbox: Named,
    /// A checkpoint at which the check passes
    #[arg(long, value_name = "REF", default_value = "0")]
    pub(in crate::cli) good: String,
    /// A later one at which it fails. `now` takes a checkpoint first
    #[arg(long, value_name = "REF", default_value = "@")]
    pub(in crate::cli) bad: String,
    #[command(flatten)]
    pub(in crate::cli) checking: Checking,
    /// The check. Exit code 0 is good, 125 skips the checkpoint, and any other is bad
    #[arg(last = true, required = true, value_name = "CMD")]
    pub(in crate::cli) command: Vec<OsString>,
}

#[derive(Args)]
pub(in crate::cli) struct Review {
    /// The sandbox [default: the one that holds the current directory, else all; none with --transcript]
    pub(in crate::cli) name: Option<String>,
    /// Also read this transcript of Claude Code or Codex, or all in this directory
    #[arg(long, value_name = "PATH")]
    pub(in crate::cli) transcript: Vec<PathBuf>,
    /// Run this shell line at each run's start and end, and find the step that broke it
    #[arg(long, value_name = "CMD")]
    pub(in crate::cli) check: Option<OsString>,
    /// Give each run as JSON to this shell line, such as a model's command
    #[arg(long, value_name = "CMD")]
    pub(in crate::cli) judge: Option<String>,
    /// Only this run
    #[arg(long, conflicts_with_all = ["name", "transcript", "since"])]
    pub(in crate::cli) run: Option<String>,
    /// Only the runs that began since then
    #[arg(long, value_name = "TIME")]
    pub(in crate::cli) since: Option<String>,
    #[command(flatten)]
    pub(in crate::cli) checking: Checking,
}
