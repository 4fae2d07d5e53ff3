//! Paths outside a folder that a step names. They are saved as one snapshot of `/` that has nothing else in it.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use belay_base::error::{Context, Result};
use belay_base::path::{TreePath, path_bytes};
use belay_catalog::evidence::{MAX_OUTSIDE_BYTES, MAX_OUTSIDE_PATHS, NotSaved, Outside};
use belay_directory::scanner::Scanner;
use belay_directory::spare::is_spare;
use belay_store::{Hash, Sink, Writer};
use belay_tree::editor::Editor;
use belay_tree::handles;
use belay_tree::snapshot::{Body, Entry, Meta, Snapshot};
use belay_tree::view::FolderView;
use belay_tree::view::unsaved::Unsaved;
use rustix::fs::{CWD, fstat};

use crate::sandbox::{Engine, Sandbox};
use crate::tracked::{FolderOptions, FolderSpec, Tracked};

const NEVER_SAVED: [&str; 4] = ["/dev", "/proc", "/run", "/sys"];

/// Whether `path` is inside, or contains, the store or one of the kernel's directories.
fn is_system_path(engine: &Engine, path: &Path) -> bool {
    let mut tops = NEVER_SAVED.iter().map(Path::new).chain([engine.store.directory()]);
    tops.any(|top| path.starts_with(top) || top.starts_with(path))
}

#[derive(Clone, Copy, Default)]
struct Room {
    bytes: u64,
    paths: u64,
}

impl Room {
    /// Adds everything at and below `path` to the totals. Returns false, and adds nothing, if that exceeds a limit.
    fn take(&mut self, path: &Path) -> bool {
        let (mut used, mut pending) = (*self, vec![path.to_owned()]);
        while let Some(path) = pending.pop() {
            let Ok(found) = path.symlink_metadata() else { continue };
            used = Self {
                bytes: used.bytes + if found.is_file() { found.len() } else { 0 },
                paths: used.paths + 1,
            };
            if used.bytes > MAX_OUTSIDE_BYTES || used.paths > MAX_OUTSIDE_PATHS {
                return false;
            }
            let children =
                found.is_dir().then(|| path.read_dir().ok()).flatten().into_iter().flatten().flatten();
            pending.extend(children.take(MAX_OUTSIDE_PATHS as usize + 1).map(|child| child.path()));
        }
        *self = used;
        true
    }
}

/// Saves the current state of `paths`, and returns the snapshot's hash. The caller holds a store lease.
pub fn save(sandbox: &Sandbox, paths: &[TreePath]) -> Result<Hash> {
    let writer = Writer::for_guard(&sandbox.engine.store, &*sandbox.engine.reporter)?;
    let view = scan(sandbox, paths, &writer, Arc::default())?;
    let hash = view.save(&writer)?;
    writer.commit(|_, _| Ok(hash))
}

/// Reads the current state of `paths`. Nothing is written to the store.
pub fn look(sandbox: &Sandbox, paths: &[TreePath]) -> Result<FolderView> {
    let unsaved = Arc::new(Unsaved::below(handles::open_dir(CWD, b"/").doing("read /")?));
    scan(sandbox, paths, &*unsaved, Arc::clone(&unsaved))
}

fn scan(sandbox: &Sandbox, paths: &[TreePath], sink: &dyn Sink, unsaved: Arc<Unsaved>) -> Result<FolderView> {
    let (engine, root) = (&sandbox.engine, handles::open_dir(CWD, b"/").doing("read /")?);
    let top = Entry { name: "".into(), meta: meta_of(&root)?, body: Body::directory(&[], &*unsaved)? };
    let empty = Arc::new(FolderView::new(
        &engine.store,
        0,
        Snapshot { root: top, exists: true, has_rights: true, left_out: Vec::new() },
        unsaved,
    ));
    let mut editor = Editor::new(Arc::clone(&empty));
    for path in tops(paths) {
        let (mut parent, mut here) = (root.try_clone().doing("read /")?, TreePath::default());
        let mut is_reached = true;
        for name in path.parent().unwrap_or_default().parts() {
            let Ok(directory) = handles::open_dir(&parent, name) else {
                is_reached = false;
                break;
            };
            (parent, here) = (directory, here.join(name));
            editor.put_directory(&here, meta_of(&parent)?, &empty)?;
        }
        if !is_reached {
            continue;
        }
        let scanner = Scanner::new(&parent, &engine.store, &[], sink, &*engine.reporter)?;
        // For a container these are the paths that the user has chosen to apply, which must be saved whole.
        let scanner =
            if sandbox.backend.container().is_some() { scanner } else { scanner.without_credentials()? };
        // Also save the temporary files that a killed undo left beside the path, so that the next undo can remove them.
        let spares = handles::names(&parent)
            .unwrap_or_default()
            .into_iter()
            .filter(|name| is_spare(&TreePath::default().join(name)));
        for name in spares.chain([path.name().into()]) {
            if let Some(mut found) = scanner.one(&parent, name.as_ref(), &here.join(&name))? {
                editor.put(&here.join(&name), found.entry(sink)?, &empty)?;
            }
        }
        empty.note_read_files(scanner.into_read_files());
    }
    editor.finish(true)
}

/// The metadata of a directory above a saved path: only its mode and owner, in case it must be created again.
fn meta_of(directory: &OwnedFd) -> Result<Meta> {
    let meta = handles::meta(&fstat(directory).doing("read a directory")?, Vec::new());
    Ok(Meta { mtime: Default::default(), ..meta })
}

/// The `paths` that are not below another of `paths`.
fn tops(paths: &[TreePath]) -> Vec<&TreePath> {
    let is_top = |path: &&TreePath| !paths.iter().any(|other| other != *path && path.starts_with(other));
    Vec::from_iter(std::collections::BTreeSet::from_iter(paths.iter().filter(is_top)))
}

/// Splits the two snapshots of `/` into one pair for each directory that is the nearest existing parent of one of
/// `paths`.
pub fn split(
    engine: &Engine,
    paths: &[TreePath],
    [live, target]: [&FolderView; 2],
) -> Result<Vec<(Tracked, [FolderView; 2])>> {
    let mut parents = Vec::new();
    for path in paths {
        for parent in path.ancestors().skip(1) {
            if live.entry(&parent)?.is_some_and(|entry| entry.is_dir()) {
                parents.push(parent);
                break;
            }
        }
    }
    // Each parent is a separate part, because it may be on another filesystem than the directories above it.
    let mut parts = Vec::new();
    for parent in std::collections::BTreeSet::from_iter(parents.iter().cloned()) {
        let place = TreePath::machine_root().below(&parent);
        let spec = FolderSpec::new(
            &engine.host,
            belay_base::path::host_path(place.as_bytes()),
            &FolderOptions::default(),
        )?;
        let meta = handles::meta(
            &rustix::fs::stat(spec.root.path()).doing(format_args!("read {place}"))?,
            Vec::new(),
        );
        let xattrs = handles::open_dir(CWD, place.as_bytes())
            .and_then(belay_directory::attributes::read)
            .doing(format_args!("read {place}"))?;
        let leads_to_other = |child: &Entry| {
            parents.iter().any(|other| other.starts_with(&parent.join(&child.name)))
                && !tops(paths).contains(&&parent.join(&child.name))
        };
        let is_in_top = paths.iter().any(|path| parent.starts_with(path));
        let part = |view: &FolderView| {
            let entry =
                view.entry(&parent)?.map(|entry| view.entries(&entry.body)).transpose()?.unwrap_or_default();
            let body = view.make_directory(&Vec::from_iter(
                entry.iter().filter(|child| !leads_to_other(child)).cloned(),
            ))?;
            let root = Entry { name: "".into(), meta: Meta { xattrs: xattrs.clone(), ..meta.clone() }, body };
            Ok::<_, belay_base::error::Error>(view.with_snapshot(Snapshot {
                root,
                exists: true,
                has_rights: true,
                left_out: Vec::new(),
            }))
        };
        if !is_in_top {
            parts.push((Tracked::outside(spec, place), [part(live)?, part(target)?]));
        }
    }
    Ok(parts)
}

/// Saves the `named` paths before a step, and adds those that may not be saved to `unsaved`. `is_everything` says
/// that the step changes nothing else outside the folder. The caller holds a store lease.
pub fn begin(
    sandbox: &Sandbox,
    named: &[PathBuf],
    is_everything: bool,
    unsaved: &mut Vec<(TreePath, NotSaved)>,
) -> Result<Option<Outside>> {
    let (mut room, mut paths) = (Room::default(), Vec::new());
    for path in named.iter().filter(|path| !is_system_path(&sandbox.engine, path)) {
        let Some(own) = TreePath::default().resolve(path_bytes(path)) else { continue };
        if belay_base::masking::holds_credentials(&own) {
            unsaved.push((TreePath::machine_root().below(&own), NotSaved::Credential));
        } else if !room.take(path) {
            unsaved.push((TreePath::machine_root().below(&own), NotSaved::TooLarge));
        } else {
            // For a path that does not exist yet, track the topmost missing directory that the step has to create.
            let missing = path.ancestors().take_while(|above| above.symlink_metadata().is_err());
            paths.extend(TreePath::default().resolve(path_bytes(missing.last().unwrap_or(path))));
        }
    }
    if paths.is_empty() {
        return Ok(None);
    }
    let is_everything = is_everything && paths.len() == named.len();
    Ok(Some(Outside { before: save(sandbox, &paths)?, paths, after: None, is_everything, is_apply: false }))
}

/// Saves the paths again after the step. `None` if they have grown too large. The caller holds a store lease.
pub fn end(sandbox: &Sandbox, begun: &Outside) -> Result<Option<Outside>> {
    let mut room = Room::default();
    let fits = sandbox.backend.container().is_some()
        || begun.paths.iter().all(|path| room.take(&Path::new("/").join(path.relative())));
    fits.then(|| Ok(Outside { after: Some(save(sandbox, &begun.paths)?), ..begun.clone() })).transpose()
}
