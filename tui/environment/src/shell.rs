//! Starts a sandbox's shell so that its commands are recorded, and sets the environment of programs in its terminals.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use belay_backends::program::Exec;
use belay_base::error::{Context, Result};
use belay_history::sandbox::Sandbox;
use belay_wire::inside;

/// The `TERM` that programs get. The image has no terminfo entry for most terminals, and they all understand this type.
pub const TERMINAL_TYPE: &str = "xterm-256color";
/// Variables that describe the terminal that belay itself runs in, and so are not passed on.
const OUTER_VARIABLES: [&str; 6] =
    ["COLUMNS", "LINES", "TERM_PROGRAM", "TERM_PROGRAM_VERSION", "TMUX", "TMUX_PANE"];

pub fn command(sandbox: &Sandbox, store: &Path) -> Result<Exec> {
    // Fall back to sh, since bash may have been removed. Avoid a login shell, which would replace the image's `PATH`.
    let in_machine = format!("command -v bash >/dev/null && exec bash --rcfile {}; exec sh", inside::BASHRC);
    let mut exec = match sandbox.capabilities() {
        can if can.saves_system_files => Exec::new(["sh", "-c", &in_machine]),
        can if can.isolates_programs => {
            users_shell(Path::new(inside::PROGRAM), &Path::new(inside::BASHRC).with_file_name(""))
        }
        _ => users_shell(&belay_base::sys::processes::own_program(), &write_startup_files(store)?),
    };
    exec.title = Some("belay shell".to_owned());
    Ok(exec)
}

/// Returns the directory that holds the files.
fn write_startup_files(store: &Path) -> Result<PathBuf> {
    let directory = store.join("shell");
    for (name, text) in [("bashrc", inside::BASHRC_TEXT), (".zshenv", inside::ZSHENV_TEXT)] {
        let path = directory.join(name);
        if std::fs::read(&path).ok().as_deref() != Some(text.as_bytes()) {
            std::fs::create_dir_all(&directory)
                .and_then(|()| std::fs::write(&path, text))
                .doing("prepare the shell")?;
        }
    }
    Ok(directory)
}

/// The user's login shell, which reads the startup files in `directory` and records its commands with `belay`.
fn users_shell(belay: &Path, directory: &Path) -> Exec {
    let shell = crate::login_shell();
    let mut exec = Exec::new([&shell]);
    exec.env.push(("BELAY_PROGRAM".into(), belay.into()));
    match Path::new(&shell).file_name().and_then(|name| name.to_str()) {
        Some("bash") => exec.argv.extend(["--rcfile".into(), directory.join("bashrc").into()]),
        Some("zsh") => {
            exec.env.push(("BELAY_ZDOTDIR".into(), std::env::var_os("ZDOTDIR").unwrap_or_default()));
            exec.env.push(("ZDOTDIR".into(), directory.into()));
        }
        _ => {}
    }
    exec
}

/// Adds the environment that a program needs when it is started with `start_terminal`.
pub fn on_kept_terminal(sandbox: &Sandbox, mut exec: Exec) -> Exec {
    let is_inherited = |(name, _): &(OsString, OsString)| {
        !sandbox.capabilities().isolates_programs && OUTER_VARIABLES.iter().all(|outer| name != outer)
    };
    // The emulated screen has no alternate character set for drawing lines, so make ncurses use Unicode.
    let own = [("TERM", TERMINAL_TYPE), ("NCURSES_NO_UTF8_ACS", "1")]
        .map(|(name, value)| (name.into(), value.into()));
    exec.env = std::env::vars_os().filter(is_inherited).chain(own).chain(exec.env).collect();
    exec.with_startup_of(sandbox)
}
