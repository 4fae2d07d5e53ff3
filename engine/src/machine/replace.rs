//! Puts saved paths back on a running machine's disk. What does not differ is not touched.

use std::io;
use std::path::Path;

use belay_wire::Task;
use belay_wire::replace::{Action, IS_WHOLE, Step};

use super::control::open_running;
use crate::copy::{Owners, header, pack_tree, through_pipe};
use crate::diff::{Change, FileChange};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::path::TreePath;
use crate::sandbox::Sandbox;
use crate::timeline::Moment;
use crate::tree::{FileKind, Node};

/// `live` has just been saved. The caller holds the sandbox's lock.
pub(crate) fn replace(sandbox: &Sandbox, [source, live]: [u64; 2], paths: &[TreePath]) -> Result<()> {
    let (source, live) = (sandbox.view(Moment::Checkpoint(source))?, sandbox.view(Moment::Checkpoint(live))?);
    let changes = sandbox.changed_files(&live, &source)?;
    let (plan, files, reporter) = (plan(&changes, paths)?, source.files(), &*sandbox.engine.reporter);
    let (special, plan): (Vec<_>, Vec<_>) = plan
        .into_iter()
        .partition(|(action, change)| *action == Action::Put && change.kind == FileKind::Other);
    special.iter().for_each(|(_, change)| {
        reporter.notice(&format!("{} is not restored: it is a socket, pipe or device", change.path))
    });
    let pack = |pipe: &mut _| {
        let mut archive = tar::Builder::new(pipe);
        for (index, (action, change)) in plan.iter().enumerate() {
            if let (Action::Put, Some(node)) = (action, &change.new) {
                pack_tree(&mut archive, &files, node, Path::new(&index.to_string()), Owners::Kept, reporter)?;
            }
        }
        archive.append_data(&mut header(tar::EntryType::Regular, 0o600, 0), IS_WHOLE, io::empty())
    };
    let step = |(action, change): &(Action, &FileChange)| Step {
        path: change.path.as_bytes().to_vec().into(),
        action: *action,
    };
    through_pipe(pack, |archive| {
        open_running(sandbox, Task::Replace(plan.iter().map(step).collect()), false)?.consume(archive)
    })
    .doing("restore")
}

/// `changes` lead from the live state to the source, each directory before what it holds.
fn plan<'a>(changes: &'a [FileChange], paths: &[TreePath]) -> Result<Vec<(Action, &'a FileChange)>> {
    let mut plan: Vec<(Action, &FileChange)> = Vec::new();
    let owned = |node: &Node| Action::Own { mode: node.mode, uid: node.uid, gid: node.gid };
    for change in changes {
        let is_covered = plan.last().is_some_and(|(action, outer)| {
            !matches!(action, Action::Own { .. })
                && outer.change == change.change
                && change.path.starts_with(&outer.path)
        });
        let is_wanted = paths.iter().any(|path| change.path.starts_with(path));
        let action = match (change.change, &change.new) {
            _ if is_covered => continue,
            (Change::Metadata, Some(node)) if is_wanted && node.kind != FileKind::Symlink => owned(node),
            (_, Some(_)) if is_wanted => Action::Put,
            (_, None) if is_wanted => Action::Remove,
            _ if !paths.iter().any(|path| path.starts_with(&change.path)) => continue,
            (Change::Added, Some(parent)) => owned(parent),
            (Change::Removed, _) => {
                return Err(Error::new(
                    ErrorKind::UnknownPath,
                    format!("{} is not a directory now", change.path),
                )
                .with_hint("move it away, or restore it as a whole"));
            }
            _ => continue,
        };
        plan.push((action, change));
    }
    Ok(plan)
}
