//! Restores saved paths on a running machine's disk. Files that do not differ are not touched.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::path::Path;

use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::path::TreePath;
use belay_history::sandbox::{Sandbox, SystemPaths};
use belay_history::state::State;
use belay_history::view::Moment;
use belay_image::ext4::Ext4;
use belay_image::tar_header::header;
use belay_store::Hash;
use belay_tree::changes::{Change, FileChange};
use belay_tree::files::{FileKind, Files, Node};
use belay_wire::Task;
use belay_wire::replace::{Action, IS_WHOLE, Step};

use crate::machine::state::MachineState;
use crate::supervised::control::open_running;
use crate::tar_stream::{Owners, append_attributes, pack_tree, through_pipe};

/// Restores `paths` from `source`. `live` is a checkpoint of the live state that has just been saved. The
/// caller must hold the sandbox's lock.
pub fn replace(sandbox: &Sandbox, source: &State, live: CheckpointNumber, paths: SystemPaths) -> Result<()> {
    let saved = MachineState::of(source)?;
    let disk = Ext4::open(&sandbox.engine.store, saved.disk)?;
    let (source, live) = (sandbox.view_of(live, source)?, sandbox.view(Moment::Checkpoint(live))?);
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
                pack_tree(
                    &mut archive,
                    &files,
                    node,
                    Path::new(&index.to_string()),
                    Owners::Kept(&disk),
                    reporter,
                )?;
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
    .doing("restore")?;
    let finish = Finish::of(&plan, &changes, &files, &disk)?;
    if finish.directories.is_empty() && finish.links.is_empty() {
        return Ok(());
    }
    let pack = |pipe: &mut _| finish.pack(&mut tar::Builder::new(pipe), &disk);
    through_pipe(pack, |layer| open_running(sandbox, Task::Layer, false)?.consume(layer)).doing("restore")
}

/// The work that waits until all files are in place. If a directory's default ACL were set earlier, the files unpacked
/// into the directory would inherit it.
#[derive(Default)]
struct Finish {
    /// The directories whose extended attributes must be set.
    directories: Vec<(TreePath, Node)>,
    /// Each restored path that becomes a hard link, with the path that it links to.
    links: Vec<(TreePath, TreePath)>,
}

impl Finish {
    /// Collects the work that is left after `plan`. `files` and `disk` belong to the source checkpoint.
    fn of(
        plan: &[(Action, &FileChange)],
        changes: &[FileChange],
        files: &Files,
        disk: &Ext4,
    ) -> Result<Self> {
        let (mut finish, mut groups) = (Self::default(), BTreeMap::<u32, Vec<TreePath>>::new());
        for (action, change) in plan.iter().filter(|(action, _)| *action != Action::Remove) {
            let is_put = *action == Action::Put;
            let had_attributes = !is_put && change.old.as_ref().is_some_and(|old| old.xattrs != Hash::ZERO);
            files.walk(&change.path, &mut |path, node| {
                if node.kind == FileKind::Dir && (node.xattrs != Hash::ZERO || had_attributes) {
                    finish.directories.push((path.clone(), node.clone()));
                }
                if let Some(inode) = disk.shared_inode(node)?.filter(|_| is_put) {
                    groups.entry(inode).or_default().push(path.clone());
                }
                Ok(is_put)
            })?;
        }
        // A hard link that has not changed still has the right file. Only a walk of the disk can find such a link.
        let (mut unchanged, changed) =
            (HashMap::new(), HashSet::<&TreePath>::from_iter(changes.iter().map(|own| &own.path)));
        files.walk(&TreePath::machine_root(), &mut |path, node| {
            if let Some(inode) =
                disk.shared_inode(node)?.filter(|inode| groups.contains_key(inode) && !changed.contains(path))
            {
                unchanged.entry(inode).or_insert_with(|| path.clone());
            }
            Ok(unchanged.len() < groups.len())
        })?;
        for (inode, names) in groups {
            let first = unchanged.remove(&inode).unwrap_or_else(|| names[0].clone());
            finish
                .links
                .extend(names.into_iter().filter(|name| *name != first).map(|name| (name, first.clone())));
        }
        // In an image layer, a name that starts with `.wh.` is a whiteout, and would delete another file.
        let is_plain = |path: &TreePath| !path.name().starts_with(b".wh.");
        finish.directories.retain(|(path, _)| is_plain(path) && !path.is_root());
        finish.links.retain(|(path, _)| is_plain(path));
        Ok(finish)
    }

    fn pack(&self, layer: &mut tar::Builder<impl io::Write>, disk: &Ext4) -> io::Result<()> {
        for (path, first) in &self.links {
            layer.append_link(&mut header(tar::EntryType::Link, 0, 0), path.relative(), first.relative())?;
        }
        for (path, node) in &self.directories {
            let mut header = header(tar::EntryType::Directory, node.mode, 0);
            header.set_uid(node.uid.into());
            header.set_gid(node.gid.into());
            append_attributes(layer, disk, node)?;
            layer.append_data(&mut header, path.relative(), io::empty())?;
        }
        layer.finish()
    }
}

/// Chooses the actions that restore `paths`. `changes` lead from the live state to the source, and list each directory
/// before its contents.
fn plan<'a>(changes: &'a [FileChange], paths: SystemPaths) -> Result<Vec<(Action, &'a FileChange)>> {
    let mut plan: Vec<(Action, &FileChange)> = Vec::new();
    let owned = |node: &Node| Action::Own { mode: node.mode, uid: node.uid, gid: node.gid };
    for change in changes {
        let is_covered = plan.last().is_some_and(|(action, outer)| {
            !matches!(action, Action::Own { .. })
                && outer.change == change.change
                && change.path.starts_with(&outer.path)
        });
        let is_wanted = paths.has(&change.path);
        // A file with extended attributes is replaced whole: the attributes are restored with its contents, and
        // changing its owner would clear its capabilities.
        let has_attributes =
            [&change.old, &change.new].into_iter().flatten().any(|node| node.xattrs != Hash::ZERO);
        let can_stay =
            |node: &Node| node.kind == FileKind::Dir || (node.kind != FileKind::Symlink && !has_attributes);
        let action = match (change.change, &change.new) {
            _ if is_covered => continue,
            (Change::Metadata, Some(node)) if is_wanted && can_stay(node) => owned(node),
            (_, Some(_)) if is_wanted => Action::Put,
            (_, None) if is_wanted => Action::Remove,
            _ if !paths.all.iter().any(|path| path.starts_with(&change.path)) => continue,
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
