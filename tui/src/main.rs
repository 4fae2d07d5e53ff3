//! belay: undo for AI coding agents.
//!
//! The [`cli`], the [`mcp`] server and the dashboard all call the engine, and decide nothing themselves. The CLI and the
//! dashboard word its results with `belay_view`. [`config`] reads the user's settings, and [`report`] writes a run's report.

mod cli;
mod config;
mod mcp;
mod report;

fn main() -> std::process::ExitCode {
    belay_base::sys::files::allow_many_open();
    cli::main()
}
