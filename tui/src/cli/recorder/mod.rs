//! Records what a person types in a shell: the script for its profile, and the command that this calls.

use std::io::Read;

use belay_engine::{Context, Result, Typed, quote};

use super::Session;
use super::args::{Record, Shell};
use super::console::Console;
use crate::environment;

const MAX_LINE: u64 = 1 << 20;

pub(super) fn print_script(console: &Console, shell: Shell) {
    let template = match shell {
        Shell::Bash => include_str!("init.bash"),
        Shell::Zsh => include_str!("init.zsh"),
    };
    // By its path, so that recording goes on when a command changes `PATH`.
    let script = template.replace("@BELAY@", &quote(environment::program().as_os_str().as_encoded_bytes()));
    console.result(&serde_json::json!({ "script": script }), || console.write(script.as_bytes()));
}

/// The line comes on standard input, since other users can read arguments.
pub(super) fn record(session: &Session, record: &Record) -> Result<()> {
    if record.exit.is_some() {
        return session.engine.end_typed(record.shell, record.exit);
    }
    let mut line = Vec::new();
    std::io::stdin().take(MAX_LINE).read_to_end(&mut line).doing("read the command")?;
    // A directory that has been deleted is in no sandbox.
    let Ok(directory) = environment::current_directory() else { return Ok(()) };
    let line = String::from_utf8_lossy(&line);
    let mut typed = Typed::new(line.trim(), &directory, record.shell);
    typed.is_guess = record.guess;
    session.engine.begin_typed(&typed).map_err(|error| error.within("this command runs unsaved"))
}
