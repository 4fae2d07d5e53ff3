//! belay: undo for AI coding agents.
//!
//! The [`cli`] and the [`dashboard`] both call the engine, and both show its results through [`view`].

mod cli;
mod config;
mod dashboard;
mod environment;
mod view;

fn main() -> std::process::ExitCode {
    cli::main()
}
