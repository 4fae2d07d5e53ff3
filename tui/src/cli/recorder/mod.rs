//! Records commands typed in a shell. Holds the script for the shell's profile, and the command that the script calls.

use std::io::Read;
use std::path::Path;

use belay_agents::shell_recording::{Typed, begin_typed, begin_typed_inside, end_typed_inside};
use belay_backends::supervised::inside::Inside;
use belay_base::error::{Context, Result};
use belay_base::quoting::quote;
use belay_engine::steps::typed::end_typed;
use belay_environment as environment;
use belay_wire::inside::{Answer, RestoreCause};

use super::Session;
use super::args::{Record, Shell};
use super::console::Console;

const MAX_LINE: u64 = 1 << 20;
/// The exit code that tells the shell scripts not to run the typed command.
const DO_NOT_RUN: u8 = 3;

/// Returns the recorder script. It calls belay by its full path, so recording continues if a command changes `PATH`.
pub(super) fn script(shell: Shell, program: &Path) -> String {
    let template = match shell {
        Shell::Bash => include_str!("init.bash"),
        Shell::Zsh => include_str!("init.zsh"),
    };
    template.replace("@BELAY@", &quote(program.as_os_str().as_encoded_bytes()))
}

pub(super) fn print_script(console: &Console, shell: Shell) {
    let script = script(shell, &belay_base::sys::processes::own_program());
    console.result(&serde_json::json!({ "script": script }), || console.write(script.as_bytes()));
}

/// Records the start or end of a typed command. The line comes on standard input, since other users can read arguments.
pub(super) fn record(session: &Session, record: &Record) -> Result<()> {
    if record.exit.is_some() {
        return end_typed(&session.engine, record.shell, record.exit);
    }
    let mut line = Vec::new();
    std::io::stdin().take(MAX_LINE).read_to_end(&mut line).doing("read the command")?;
    // A deleted current directory is in no sandbox, so there is nothing to record.
    let Ok(directory) = environment::current_directory() else { return Ok(()) };
    begin(record, &line, &directory, |typed| begin_typed(&session.engine, typed))
}

pub(super) fn record_inside(inside: &Inside, record: &Record) -> Result<Answer> {
    match (inside.restored.as_ref().filter(|restored| restored.cause != RestoreCause::Start), record.exit) {
        (Some(_), Some(_)) => Ok(()),
        (Some(_), None) => {
            let errors =
                "belay: the machine is back at the moment before this command, which does not run again\n"
                    .to_owned();
            return Ok(Answer { errors, code: DO_NOT_RUN, ..Answer::default() });
        }
        (None, Some(_)) => end_typed_inside(&inside.sandbox, record.shell, record.exit),
        (None, None) => begin(record, &inside.input, &inside.directory, |typed| {
            begin_typed_inside(&inside.sandbox, typed)
        }),
    }
    .map(|()| Answer::default())
}

fn begin(
    record: &Record,
    line: &[u8],
    directory: &Path,
    begin: impl FnOnce(&Typed) -> Result<()>,
) -> Result<()> {
    let line = String::from_utf8_lossy(line);
    let typed = Typed {
        line: line.trim(),
        directory,
        shell: record.shell,
        is_guess: record.guess,
        is_part: record.part,
    };
    begin(&typed).map_err(|error| error.within("this command runs unsaved"))
}
