//! How a sandbox's shell starts so that its commands are recorded, and what a program on its terminals is told.

use std::ffi::OsString;
use std::path::Path;

use belay_engine::{Context, Exec, MACHINE_BASHRC, Result, Sandbox};

use crate::environment;

/// The image has no entry for most terminals, and all of them understand this one.
pub(crate) const TERMINAL_TYPE: &str = "xterm-256color";
/// They describe the terminal that belay is on.
const OUTER_VARIABLES: [&str; 6] =
    ["COLUMNS", "LINES", "TERM_PROGRAM", "TERM_PROGRAM_VERSION", "TMUX", "TMUX_PANE"];

const BASHRC: &str = r#"[ -r ~/.bashrc ] && . ~/.bashrc
eval "$("$BELAY_PROGRAM" shell-init bash)"
"#;
/// zsh reads its other files from the directory that this one leaves it with.
const ZSHENV: &str = r#"if [[ -n $BELAY_ZDOTDIR ]]; then ZDOTDIR=$BELAY_ZDOTDIR; else unset ZDOTDIR; fi
unset BELAY_ZDOTDIR
[[ -r ${ZDOTDIR:-~}/.zshenv ]] && source ${ZDOTDIR:-~}/.zshenv
if [[ -o interactive ]]; then eval "$("$BELAY_PROGRAM" shell-init zsh)"; fi
"#;

pub(crate) fn command(sandbox: &Sandbox, store: &Path) -> Result<Exec> {
    // bash may have been removed. A login shell would replace the image's `PATH`.
    let in_machine = format!("command -v bash >/dev/null && exec bash --rcfile {MACHINE_BASHRC}; exec sh");
    let mut exec =
        if sandbox.folder().is_some() { on_host(store)? } else { Exec::new(["sh", "-c", &in_machine]) };
    exec.title = Some("belay shell".to_owned());
    Ok(exec)
}

fn on_host(store: &Path) -> Result<Exec> {
    let (shell, directory) = (environment::login_shell(), store.join("shell"));
    let write = |name: &str, text: &str| {
        let path = directory.join(name);
        if std::fs::read(&path).ok().as_deref() != Some(text.as_bytes()) {
            std::fs::create_dir_all(&directory)
                .and_then(|()| std::fs::write(&path, text))
                .doing("prepare the shell")?;
        }
        Result::<OsString>::Ok(path.into())
    };
    let mut exec = Exec::new([&shell]);
    exec.env.push(("BELAY_PROGRAM".into(), environment::program().into()));
    match Path::new(&shell).file_name().and_then(|name| name.to_str()) {
        Some("bash") => exec.argv.extend(["--rcfile".into(), write("bashrc", BASHRC)?]),
        Some("zsh") => {
            write(".zshenv", ZSHENV)?;
            exec.env.push(("BELAY_ZDOTDIR".into(), std::env::var_os("ZDOTDIR").unwrap_or_default()));
            exec.env.push(("ZDOTDIR".into(), directory.into()));
        }
        _ => {}
    }
    Ok(exec)
}

/// For [`Sandbox::start_terminal`].
pub(crate) fn on_kept_terminal(sandbox: &Sandbox, mut exec: Exec) -> Exec {
    let is_inherited = |(name, _): &(OsString, OsString)| {
        sandbox.folder().is_some() && OUTER_VARIABLES.iter().all(|outer| name != outer)
    };
    // The screen has no second character set for drawing lines.
    let own = [("TERM", TERMINAL_TYPE), ("NCURSES_NO_UTF8_ACS", "1")]
        .map(|(name, value)| (name.into(), value.into()));
    exec.env = std::env::vars_os().filter(is_inherited).chain(own).chain(exec.env).collect();
    exec
}
