//! Checks that a request suits its sandbox, before anything is planned.

use belay_base::error::{Error, Result};
use belay_base::path::TreePath;
use belay_catalog::moves::RewindOptions;
use belay_history::sandbox::Sandbox;

use crate::recovery;
use crate::recovery::complete_rewind;
use crate::request::{Goal, Request};

/// A new rewind replaces an interrupted one, so a rewind that keeps failing cannot block the sandbox.
pub(crate) fn prepare_for(sandbox: &Sandbox, request: &Request) -> Result<()> {
    sandbox.check_owned()?;
    check_options(sandbox, &request.options)?;
    if request.choice.files_only && sandbox.folders().is_empty() {
        return Err(Error::usage(format!("{} has no mounts", sandbox.name))
            .with_flag_hint("leave --files-only out", "undo the whole machine instead"));
    }
    match request.goal {
        Goal::Rewind(_) => Ok(()),
        Goal::Redo => recovery::recover(sandbox),
        _ => complete_rewind(sandbox),
    }
}

fn check_options(sandbox: &Sandbox, options: &RewindOptions) -> Result<()> {
    let refuse = |message: &str| {
        Err(Error::usage(format!("{} is a {}, and {message}", sandbox.name, sandbox.kind()))
            .with_hint("leave that flag out"))
    };
    let is_in_mount = |path: &TreePath| {
        let parent = path.parent().unwrap_or_default();
        sandbox.folders().iter().any(|mount| parent.starts_with(&mount.place))
    };
    let can = sandbox.capabilities();
    match options.discard.iter().find(|path| path.is_root() || !is_in_mount(path)) {
        _ if options.keep_mounts && !can.saves_system_files => refuse("only a machine has mounts"),
        _ if options.boot && !can.saves_processes => refuse("only a machine can boot"),
        Some(_) if !can.saves_system_files => refuse("its root cannot be discarded"),
        Some(_) if !options.discard.iter().all(|path| path.is_root() || is_in_mount(path)) => {
            refuse("its disk rewinds as a whole")
        }
        _ => Ok(()),
    }
}
