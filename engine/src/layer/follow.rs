//! Lets the host's edits through where the layer has nothing of its own.
//!
//! The layer gets a copy of each file that a program only touches or opens for writing, and keeps what was applied. Such a
//! copy is removed once the real file changes. Until then it stays, so that its time holds and an apply can be undone.

use std::os::fd::OwnedFd;
use std::path::Path;

use belay_base::error::Result;
use belay_base::path::{TreePath, path_bytes};
use belay_base::sys::hold::hold_descendants;
use belay_history::outside;
use belay_history::sandbox::{Container, Sandbox};
use belay_history::view::Moment;
use belay_tree::handles;
use belay_tree::snapshot::{Body, Entry};
use belay_tree::view::FolderView;
use belay_tree::view::layer::{find, is_transparent};
use belay_undo::recovery::lock_settled;
use rustix::fs::{AtFlags, FileType, unlinkat};

use super::pending::{Applies, is_like, on_host};

/// Does nothing unless the sandbox is a container. Call this before a step's checkpoint, so that no step gets the blame.
pub fn uncover_host_edits(sandbox: &Sandbox) -> Result<()> {
    let Some(container) = sandbox.backend.container() else { return Ok(()) };
    let head = sandbox.head_number()?;
    let all = sandbox.view(Moment::Checkpoint(head))?;
    let view = all.folder(0);
    let Some(layer) = &view.layer else { return Ok(()) };
    let mut search =
        Search { sandbox, container, view, applies: Applies::of(sandbox, container)?, outdated: Vec::new() };
    let [raw, real] = [&layer.raw.root, &layer.real].map(|root| view.entry_below(root, container.home()));
    if let Some(raw) = raw? {
        search.visit(&TreePath::default(), &raw, real?.as_ref())?;
    }
    if search.outdated.is_empty() {
        return Ok(());
    }

    let locked = lock_settled(sandbox)?;
    if locked.head_number()? != head {
        return Ok(());
    }
    let _held = container.init().map(|init| hold_descendants(init.pid()));
    let (layer, mut removed) = (sandbox.folders().swap_remove(0), Vec::new());
    let users = layer.users_in_container();
    for (path, raw) in &search.outdated {
        let path = TreePath::default().join(path_bytes(container.home().relative())).below(path);
        // What cannot be removed now is tried again before the next step.
        if users(&path).is_empty() && remove(view, layer.spec.root.path(), &path, raw).is_some() {
            removed.push(path);
        }
    }
    container.show_layer(sandbox, &removed)
}

struct Search<'a> {
    sandbox: &'a Sandbox,
    container: &'a dyn Container,
    view: &'a FolderView,
    applies: Applies,
    /// The layer's entries to remove, by their path in the home. A directory follows its contents.
    outdated: Vec<(TreePath, Entry)>,
}

impl Search<'_> {
    /// `known` is the real entry as it was when the layer covered it.
    fn visit(&mut self, path: &TreePath, raw: &Entry, known: Option<&Entry>) -> Result<()> {
        let is_applied = self.applies.reaches(path);
        if raw.left_out().is_some() || (known.is_none() && !is_applied) {
            return Ok(());
        }
        let (base, real) = (
            self.applies.last_at(path)?.unwrap_or_else(|| known.cloned()),
            self.container.real_home().join(path.relative()),
        );
        let is_outdated = if is_transparent(raw) {
            let (known, found) = (self.view.entries_of(known)?, self.outdated.len());
            for own in self.view.entries(&raw.body)?.iter() {
                self.visit(&path.join(&own.name), own, find(&known, &own.name))?;
            }
            found < self.outdated.len() && base.is_some_and(|base| base.is_dir()) && !real.exists()
        } else {
            let wanted = Some(raw).filter(|raw| raw.body != Body::Whiteout);
            is_like(self.view, wanted, base.as_ref())? && self.has_changed(path, &real, base.as_ref())?
        };
        self.outdated.extend(is_outdated.then(|| (path.clone(), raw.clone())));
        Ok(())
    }

    fn has_changed(&self, path: &TreePath, real: &Path, base: Option<&Entry>) -> Result<bool> {
        let Some(base) = base else { return Ok(real.symlink_metadata().is_ok()) };
        let parent = real.parent().and_then(|above| std::fs::File::open(above).ok());
        if parent.zip(real.file_name()).is_some_and(|(parent, name)| {
            has_stamps_of(self.view, (&parent.into(), name.as_encoded_bytes()), base)
        }) {
            return Ok(false);
        }
        if base.is_dir() || real.is_dir() {
            return Ok(true);
        }
        let path = on_host(self.container, path);
        let now = outside::look(self.sandbox, std::slice::from_ref(&path))?.entry(&path)?;
        Ok(now.is_none_or(|now| !now.has_same_content(base) || now.meta.mode != base.meta.mode))
    }
}

/// Whether all at `name` has the names, sizes, modes and times of `entry`.
fn has_stamps_of(view: &FolderView, (parent, name): (&OwnedFd, &[u8]), entry: &Entry) -> bool {
    let Ok(found) = handles::stat(parent, name) else { return false };
    match &entry.body {
        Body::Whiteout => handles::kind(&found) == FileType::CharacterDevice,
        Body::Dir { .. } => {
            view.entries(&entry.body).ok().zip(handles::open_dir(parent, name).ok()).is_some_and(
                |(children, directory)| {
                    handles::names(&directory).is_ok_and(|names| names.len() == children.len())
                        && children.iter().all(|own| has_stamps_of(view, (&directory, &own.name), own))
                },
            )
        }
        Body::File { size, .. } if *size != found.st_size as u64 => false,
        _ => {
            let now = handles::meta(&found, Vec::new());
            (now.mode, now.mtime) == (entry.meta.mode, entry.meta.mtime)
        }
    }
}

/// Removes `path` from the layer at `root`, unless a program has changed it since it was `raw`. Follows no link.
fn remove(view: &FolderView, root: &Path, path: &TreePath, raw: &Entry) -> Option<()> {
    let root = handles::open_dir(rustix::fs::CWD, path_bytes(root)).ok()?;
    let parent = path.parent()?.parts().try_fold(root, |above, name| handles::open_dir(above, name)).ok()?;
    let name = path.name();
    match raw.is_dir() {
        true if is_transparent(raw) => unlinkat(&parent, &**name, AtFlags::REMOVEDIR).ok(),
        _ if !has_stamps_of(view, (&parent, name), raw) => None,
        true => handles::remove_all(&parent, name).ok(),
        false => unlinkat(&parent, &**name, AtFlags::empty()).ok(),
    }
}
