//! Programs that get the user's terminal until they end: an editor, and a shell in the past.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use belay_backends::program::Exec;
use belay_base::error::{Context, Error, Result};
use belay_base::path::{TreePath, host_path};
use belay_base::quoting::quote;
use belay_base::sys::processes::{exit_code, own_program};
use belay_engine::collect_output::exec_unattended;
use belay_environment as environment;
use belay_history::sandbox::Sandbox;
use belay_history::view::Moment;
use belay_tree::diff::lines::LineMap;

use crate::state::Outing;

/// The exit code of `belay shell` when belay itself fails.
const SHELL_FAILED: i32 = 125;
const WRITE_TIME_LIMIT: std::time::Duration = std::time::Duration::from_secs(60);

impl Outing {
    pub(crate) fn run(self, sandbox: &Sandbox) -> Result<()> {
        match self {
            Self::Edit { path, at, shown, line } => edit(&sandbox.current()?, (&path, at), &shown, line),
            Self::Shell(at) => {
                let at = at.checkpoint().map_or_else(|| "now".to_owned(), |number| number.to_string());
                let mut shell = Command::new(own_program());
                shell.args(["shell", sandbox.name().as_str(), "--at", &at]);
                if exit_code(shell.status().doing("start the shell")?) == SHELL_FAILED {
                    // The dashboard would cover the message.
                    eprintln!("Press Enter to return.");
                    std::io::stdin().read_line(&mut String::new()).doing("wait for a key")?;
                }
                Ok(())
            }
        }
    }
}

fn edit(sandbox: &Sandbox, (path, at): (&TreePath, Moment), shown: &str, line: u32) -> Result<()> {
    let now = sandbox.view(Moment::Now)?;
    let (files, path) = (
        now.files(),
        &at.checkpoint().map_or_else(|| path.clone(), |then| sandbox.path_in(&now, path, then)),
    );
    // This follows links only within the sandbox, so a link cannot lead the editor to another file of the host.
    let (path, node) =
        files.locate(path, true)?.ok_or_else(|| Error::usage(format!("{path} does not exist now")))?;
    let live = files.text_of(&path, &node, Default::default())?;
    let map = LineMap::of_keys(&Vec::from_iter(shown.lines()), &Vec::from_iter(live.lines()));
    let line = 1 + map.forward(line).unwrap_or_else(|place| place.start);
    let on_host = sandbox
        .folders()
        .into_iter()
        .rev()
        .find_map(|own| Some(own.spec.root.path().join(path.strip_prefix(&own.place)?.relative())));
    if let Some(file) = on_host {
        return run_editor(&file, line);
    }
    // A file on a machine's disk is edited as a copy, and written back as a step of its own.
    let (directory, before) =
        (tempfile::tempdir().doing("make a directory to edit in")?, files.read(&node, u64::MAX)?);
    let copy = directory.path().join(host_path(path.name()));
    std::fs::write(&copy, &before).doing("copy the file to edit")?;
    run_editor(&copy, line)?;
    let after = std::fs::read(&copy).doing("read the edited file")?;
    if after == before {
        return Ok(());
    }
    let write_back = || {
        let files = sandbox.files(Moment::Now)?;
        if files.read_path(&path, u64::MAX)? != Some(before) {
            return Err(Error::usage(format!("{path} has changed in the machine meanwhile")));
        }
        let argv =
            ["sh".as_ref(), "-c".as_ref(), "cat > \"$0\"".as_ref(), host_path(path.as_bytes()).as_os_str()];
        let exec = Exec {
            title: Some(format!("edit {}", quote(path.as_bytes()))),
            user: Some("0".to_owned()),
            ..Exec::new(argv)
        };
        let (finished, printed) = exec_unattended(sandbox, &exec, &after, WRITE_TIME_LIMIT)?;
        if finished.exit_code == Some(0) { Ok(()) } else { Err(Error::machine(printed.ending())) }
    };
    write_back()
        .map_err(|error| error.with_hint(format!("your version is in {}", directory.keep().display())))
}

fn run_editor(file: &Path, line: u32) -> Result<()> {
    let editor = environment::editor();
    let status = Command::new("/bin/sh")
        .args(["-c", &format!("{editor} \"$@\""), "editor"])
        .args(arguments(&editor, file, line))
        .status();
    match exit_code(status.doing("start the editor")?) {
        0 => Ok(()),
        code => Err(Error::usage(format!("the editor `{editor}` ended with code {code}"))
            .with_hint("VISUAL or EDITOR names the editor")),
    }
}

/// The arguments that make `editor` open `file` at `line`.
fn arguments(editor: &str, file: &Path, line: u32) -> Vec<OsString> {
    let mut place = file.as_os_str().to_owned();
    place.push(format!(":{line}"));
    match editor.split_whitespace().next().and_then(|program| program.rsplit('/').next()).unwrap_or_default()
    {
        "code" | "code-insiders" | "codium" | "cursor" | "windsurf" => vec!["--goto".into(), place],
        "subl" | "zed" | "zeditor" | "hx" | "helix" => vec![place],
        "idea" | "pycharm" | "goland" | "webstorm" | "rustrover" | "clion" | "kate" => {
            vec!["--line".into(), line.to_string().into(), file.into()]
        }
        _ => vec![format!("+{line}").into(), file.into()],
    }
}
