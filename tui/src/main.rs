//! belay: undo for AI coding agents.
//!
//! The [`cli`], the [`dashboard`] and the [`mcp`] server all call the engine. The CLI and the
//! dashboard format its results with [`view`].

mod cli;
mod config;
mod dashboard;
mod environment;
mod mcp;
mod report;
mod shell;
mod view;

fn main() -> std::process::ExitCode {
    cli::main()
}
