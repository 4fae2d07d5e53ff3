//! A host directory that a sandbox saves: a folder sandbox's root, or one of a machine's mounts.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use super::FolderSpec;
use super::found::Cache;
use super::scan::Scan;
use super::view::{FolderView, Unsaved};
use crate::engine::{Engine, traced};
use crate::error::{Error, ErrorKind, Result};
use crate::names::SandboxName;
use crate::path::TreePath;
use crate::sandbox::{Sandbox, Spec};
use crate::store::{Hash, Sink, Store, Writer};
use crate::timeline::State;

pub(crate) struct Tracked {
    /// Its place among the snapshots of each checkpoint.
    pub(crate) slot: usize,
    pub(crate) spec: FolderSpec,
    /// Where the sandbox has it.
    pub(crate) place: TreePath,
    pub(crate) is_read_only: bool,
}

impl Spec {
    pub(crate) fn folders(&self) -> Vec<Tracked> {
        match self {
            Self::Folder(spec) => {
                vec![Tracked { slot: 0, spec: spec.clone(), place: TreePath::default(), is_read_only: false }]
            }
            Self::Machine(machine) => (0..)
                .zip(machine.mounts.iter().cloned())
                .map(|(slot, mount)| Tracked {
                    slot,
                    spec: mount.folder,
                    place: mount.guest,
                    is_read_only: mount.is_read_only,
                })
                .collect(),
        }
    }
}

impl Tracked {
    /// Those of `paths` that lie in it, from its root.
    pub(super) fn own(&self, paths: &[TreePath]) -> Vec<TreePath> {
        paths.iter().filter_map(|path| path.strip_prefix(&self.place)).collect()
    }

    /// As it is. Nothing is written to the store.
    pub(crate) fn look(&self, sandbox: &Sandbox) -> Result<FolderView> {
        let mut unsaved = Unsaved::default();
        let cache = self.read_cache(sandbox);
        let (scan, root) = self.scan(&sandbox.engine, &sandbox.name, cache.as_ref(), &[], &unsaved)?;
        (unsaved.files, unsaved.root) = (scan.notes.read.into_iter().collect(), root);
        Ok(FolderView::new(&sandbox.engine.store, self.slot, scan.snapshot, unsaved))
    }

    pub(crate) fn view(&self, store: &Arc<Store>, state: &State) -> Result<FolderView> {
        let snapshot = store.get_value(state.snapshot(self.slot)?)?;
        Ok(FolderView::new(store, self.slot, snapshot, Unsaved::default()))
    }

    /// A machine must be saved even if a mount was moved or unmounted, so that mount counts as unknown.
    fn scan(
        &self,
        engine: &Engine,
        name: &SandboxName,
        cache: Option<&Cache>,
        discard: &[TreePath],
        sink: &dyn Sink,
    ) -> Result<(Scan, Option<OwnedFd>)> {
        match self.spec.root.open(name) {
            Ok(root) => {
                Ok((Scan::run(engine, &self.spec, root.as_ref(), cache, &self.own(discard), sink)?, root))
            }
            Err(error) if !self.place.is_root() => {
                let warning =
                    error.hint().map_or_else(|| error.to_string(), |hint| format!("{error}; {hint}"));
                Ok((Scan::unknown(warning, sink)?, None))
            }
            Err(error) => Err(error),
        }
    }

    fn read_cache(&self, sandbox: &Sandbox) -> Option<Cache> {
        let cache = Cache::read(&self.cache_file(sandbox))?;
        let (number, snapshot) = cache.vouched_by;
        (sandbox.state(number).and_then(|state| state.snapshot(self.slot)) == Ok(snapshot)).then_some(cache)
    }

    fn cache_file(&self, sandbox: &Sandbox) -> PathBuf {
        sandbox.directory().join(format!("stat-cache-{}", self.slot))
    }
}

/// All of a sandbox's host directories, read for one checkpoint.
pub(crate) struct Scans(pub(super) Vec<(Tracked, Scan)>);

impl Scans {
    /// With `reusable`, a directory that differs from that state only in times may be given as it is there.
    pub(crate) fn take(
        sandbox: &Sandbox,
        discard: &[TreePath],
        reusable: Option<&State>,
        writer: &Writer,
    ) -> Result<Self> {
        let cache = |folder: &Tracked| {
            let cache = folder.read_cache(sandbox).filter(|_| writer.is_store_whole())?;
            Some(Cache {
                may_stand: reusable
                    .is_some_and(|state| state.snapshot(folder.slot) == Ok(cache.vouched_by.1)),
                ..cache
            })
        };
        Self::run(&sandbox.engine, &sandbox.name, &sandbox.current()?.spec, cache, discard, writer)
    }

    /// For a sandbox that does not exist yet.
    pub(crate) fn first(engine: &Engine, name: &SandboxName, spec: &Spec, writer: &Writer) -> Result<Self> {
        Self::run(engine, name, spec, |_| None, &[], writer)
    }

    fn run(
        engine: &Engine,
        name: &SandboxName,
        spec: &Spec,
        cache: impl Fn(&Tracked) -> Option<Cache>,
        discard: &[TreePath],
        writer: &Writer,
    ) -> Result<Self> {
        let scan = |folder: Tracked| {
            let place = (!folder.place.is_root()).then(|| folder.place.to_string());
            let phase =
                tracing::info_span!("scan", belay.mount = place, belay.files_read = tracing::field::Empty);
            let (scan, _) = traced(phase.clone(), || {
                folder.scan(engine, name, cache(&folder).as_ref(), discard, writer)
            })?;
            phase.record("belay.files_read", scan.notes.read.len() as i64);
            Ok((folder, scan))
        };
        spec.folders().into_iter().map(scan).collect::<Result<_>>().map(Self)
    }

    pub(crate) fn snapshots(&self) -> Vec<Hash> {
        self.0.iter().map(|(_, scan)| scan.hash).collect()
    }

    pub(crate) fn warnings(&self) -> Vec<String> {
        self.0.iter().flat_map(|(folder, scan)| scan.warnings(&folder.place)).collect()
    }

    /// Checkpoint `number` holds all that was found.
    pub(crate) fn remember(self, sandbox: &Sandbox, number: u64) -> Result<()> {
        // Entries of deleted files may stay in a cache: they are looked up by names that exist.
        for (folder, scan) in self.0.into_iter().filter(|(_, scan)| !scan.notes.read.is_empty()) {
            let vouched_by = (number, sandbox.state(number)?.snapshot(folder.slot)?);
            // The checkpoint is saved. Without a cache the next one is only slower.
            let _ =
                Cache { vouched_by, root: scan.found, may_stand: false }.write(&folder.cache_file(sandbox));
        }
        Ok(())
    }
}

/// Adds to a "store full" error which new paths in host directories are filling it.
pub(crate) fn name_largest(error: Error, sandbox: &Sandbox, is_rewind: bool, discard: &[TreePath]) -> Error {
    let changes = |folder: &Tracked| {
        let head = folder.view(&sandbox.engine.store, &sandbox.state(sandbox.head_number()?)?)?;
        let files = [head, folder.look(sandbox)?].map(|view| view.into_files(&folder.place));
        crate::diff::walk_changes(&files[0], &files[1], &super::same_subtree, &*sandbox.engine.reporter)
    };
    if error.kind() != ErrorKind::StoreFull {
        return error;
    }
    // A new directory counts as one path.
    let mut sizes: Vec<(TreePath, u64)> = Vec::new();
    for file in
        sandbox.spec.folders().iter().filter_map(|folder| changes(folder).ok()).flat_map(|found| found.files)
    {
        match (file.new, sizes.last_mut()) {
            _ if discard.iter().any(|path| !path.is_root() && file.path.starts_with(path)) => {}
            (Some(new), Some((top, size))) if file.path.starts_with(top) => *size += new.size,
            (Some(new), _) if file.change != crate::Change::Metadata => sizes.push((file.path, new.size)),
            _ => {}
        }
    }
    sizes.sort_by_key(|(_, size)| std::cmp::Reverse(*size));
    let Some((largest, _)) = sizes.first() else { return error };
    let named: Vec<String> =
        sizes.iter().take(3).map(|(path, size)| format!("{path} ({})", bytesize::ByteSize(*size))).collect();
    let advice = match is_rewind {
        true => {
            format!("rewind with `--discard {}` to lose it unsaved", crate::exec::quote(largest.as_bytes()))
        }
        false => format!("name {largest} in a .belayignore to leave it out"),
    };
    Error::new(error.kind(), format!("{error}; the largest new paths are {}", named.join(", ")))
        .with_hint(format!("{advice}, or {}", error.hint().unwrap_or_default()))
}
