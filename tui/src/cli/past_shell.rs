//! `belay shell --at`: a shell in a throwaway copy of a checkpoint.

use std::process::Command;
use std::sync::Arc;

use belay_backends::program::Exec;
use belay_base::error::{Context, Result};
use belay_base::sys::processes::exit_code;
use belay_engine::checkpoint::save_changes;
use belay_engine::isolation::{FolderCopy, Reach, check_isolated};
use belay_engine::throwaway::Throwaway;
use belay_environment as environment;
use belay_themes::Role;
use belay_view::{Row, preview};
use jiff::Timestamp;
use signal_hook::consts::{SIGINT, SIGQUIT};

use super::{Session, exec};

pub(super) fn open(session: &Session, name: &str, at: &str) -> Result<u8> {
    let (console, sandbox) = (&session.console, session.open(name)?);
    let saved = session.moment(&sandbox, at)?.checkpoint();
    let checkpoint = saved.map_or_else(|| save_changes(&sandbox), |number| sandbox.checkpoint_at(number))?;
    let greet = || {
        console.clear_progress();
        let what = preview::target(&checkpoint, Timestamp::now(), &console.palette);
        console.tell(
            Row::plain("This is a copy of ")
                .then(what)
                .and(", with no network. `exit` throws it away.", console.palette[Role::Dim]),
        );
    };
    if sandbox.capabilities().isolates_programs {
        let fork = Throwaway::offline_fork(&sandbox, "shell", checkpoint.id.number())?;
        greet();
        let shell = Exec::new(["sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"]);
        return exec::run(session, &fork, Exec { checkpoint: false, ..shell });
    }
    let (copy, notes) = FolderCopy::of(&sandbox, checkpoint.id.number())?;
    notes.iter().for_each(|note| console.warn(note));
    let mut shell = Command::new(environment::login_shell());
    copy.enclose(&mut shell, "".as_ref(), Reach::Files)?;
    // Ctrl-C is meant for the shell. belay must live on, to remove the copy.
    [SIGINT, SIGQUIT]
        .into_iter()
        .try_for_each(|signal| signal_hook::flag::register(signal, Arc::default()).map(drop))
        .doing("handle signals")?;
    greet();
    let code = exit_code(check_isolated(shell.status())?.doing("start the shell")?);
    console.result(&serde_json::json!({"checkpoint": checkpoint.id, "exit_code": code}), || ());
    Ok(u8::try_from(code).unwrap_or(u8::MAX))
}
