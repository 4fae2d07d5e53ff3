//! Reads a sandbox's host directories into snapshots.
//!
//! The [`cache`] lets a scan skip reading most files. In a watched directory, the watcher's [`hints`] also let it skip
//! most of the walk.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use belay_base::error::{Error, ErrorKind, Remedy, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::names::SandboxName;
use belay_base::path::TreePath;
use belay_base::sys::hold::hold_descendants;
use belay_base::sys::writers;
use belay_catalog::Rows;
use belay_directory::found::Found;
use belay_directory::increment::Base;
use belay_directory::scan::Scan;
use belay_directory::scanner::{Known, Scanner};
use belay_store::{Hash, Sink, Writer};
use belay_tree::changes::Change;
use belay_tree::snapshot::FileTime;
use belay_tree::view::FolderView;
use belay_tree::view::unsaved::Unsaved;
use tracing::field::Empty;

use crate::sandbox::{Backend, Engine};
use crate::state::State;
use crate::tracked::Tracked;

mod cache;
mod hints;
mod layer;

use belay_catalog::checkpoints::Cause;
pub use cache::{mend_caches, remove_caches};

use self::cache::Cache;
use self::hints::Hints;
use crate::draft::{Draft, Recheck};
use crate::sandbox::Sandbox;
use crate::spans::traced;

/// The cost of reading a file again on each of the next few scans, measured in paths written to the cache.
const PATHS_PER_READ: u64 = 2000;
const BYTES_PER_PATH: u64 = 64;
const RESCANS: usize = 3;
/// The path limit for rewinds, undos and scans that save nothing. It is high because undoing a step is the way to fix a
/// folder that has too many paths.
const MAX_PATHS_TO_GO_BACK: u64 = 8_000_000;

/// The settings for one scan.
#[derive(Clone, Copy)]
struct ScanSettings<'a> {
    engine: &'a Engine,
    /// The sandbox, if its earlier scans can be relied on.
    past: Option<&'a Sandbox>,
    /// The sandbox paths that are to be replaced without being saved.
    discard: &'a [TreePath],
    recheck: &'a Recheck,
    max_paths: u64,
    is_for_going_back: bool,
    /// For a container: the state that this scan follows, and the state that was saved last.
    earlier: Option<&'a [State; 2]>,
    sink: &'a dyn Sink,
}

impl<'a> ScanSettings<'a> {
    fn new(engine: &'a Engine, past: Option<&'a Sandbox>, sink: &'a dyn Sink) -> Self {
        let max_paths = engine.store.limits().max_paths;
        Self {
            engine,
            past,
            discard: &[],
            recheck: &Recheck::Nothing,
            max_paths,
            is_for_going_back: false,
            earlier: None,
            sink,
        }
    }

    fn to_go_back(self) -> Self {
        Self { max_paths: self.max_paths.max(MAX_PATHS_TO_GO_BACK), is_for_going_back: true, ..self }
    }
}

impl Tracked {
    /// Whether a watcher hears of each write here. Before Linux 6.6, it does not hear of those made through an overlay.
    fn raises_events(&self) -> bool {
        cfg_select! {
            sys = "linux" => { !self.is_repository() && (!self.is_layer() || belay_base::sys::linux::has_kernel(6, 6)) }
            _ => { false }
        }
    }

    /// Scans the directory. A moved or unmounted mount counts as unknown, because its machine must still be saved.
    fn scan(&self, name: &SandboxName, terms: ScanSettings) -> Result<(Scan, Option<OwnedFd>)> {
        match self.spec.root.open(name) {
            Ok(Some(root)) if self.is_layer() => {
                Ok((layer::scan(self, terms, |terms| self.read(&root, terms))?, Some(root)))
            }
            Ok(Some(root)) => Ok((self.read(&root, terms)?, Some(root))),
            Ok(None) => Ok((Scan::of_deleted(terms.sink)?, None)),
            Err(error) if !self.place.is_root() => {
                let warning =
                    error.hint().map_or_else(|| error.to_string(), |hint| format!("{error}; {hint}"));
                Ok((Scan::unknown(warning, terms.sink)?, None))
            }
            Err(error) => Err(error),
        }
    }

    /// Scans the directory, and tries again a few times if a repository or a database's directory changed meanwhile.
    /// A container's programs are then held still, so that the next try succeeds.
    fn read(&self, root: &OwnedFd, terms: ScanSettings) -> Result<Scan> {
        let mut scan = self.read_once(root, terms, None)?;
        let is_unsettled = |scan: &Scan| !scan.notes.unsettled.is_empty();
        let init = self
            .enclosure
            .as_ref()
            .filter(|_| is_unsettled(&scan) || scan.notes.has_mixed_file)
            .and_then(|own| own.init());
        let held = init.map(|init| hold_descendants(init.pid()));
        for attempt in 0..RESCANS {
            if !is_unsettled(&scan) && (held.is_none() || attempt > 0) {
                break;
            }
            FileTime::wait_for_next_tick();
            let walked = scan.is_walk.then_some(&scan.found);
            let mut again = self.read_once(root, terms, walked)?;
            again.notes.read.splice(0..0, scan.notes.read);
            again.notes.bytes_read += scan.notes.bytes_read;
            scan = again;
        }
        Ok(scan)
    }

    /// Scans the directory once. `walked` is the result of a walk a moment ago, which is used in place of the cache.
    fn read_once(&self, root: &OwnedFd, terms: ScanSettings, walked: Option<&Found>) -> Result<Scan> {
        let ScanSettings { engine, past, sink, .. } = terms;
        let (began, discard) = (FileTime::now(), self.own(terms.discard));
        let scanner = |mapped| {
            Ok::<_, Error>(
                Scanner::new(root, &engine.store, &discard, sink, &*engine.reporter)?
                    .with_max_paths(terms.max_paths)
                    .for_going_back(terms.is_for_going_back)
                    .with_rules(self.filters()?, mapped, began),
            )
        };
        let walk = || {
            let idle = past.map(|sandbox| sandbox.directory().join("idle"));
            let mapped = if self.is_layer() {
                Some(self.writers().mapped)
            } else {
                writers::mapped_inodes(self.spec.root.path(), idle.as_deref())
            };
            // If any file may be mapped, then no file's stamp shows that it is unchanged.
            let (past, walked) = if mapped.is_some() { (past, walked) } else { (None, None) };
            let cache =
                past.filter(|_| walked.is_none()).and_then(|sandbox| Cache::read(sandbox, self.index));
            scanner(mapped.unwrap_or_default())?
                .run(root, Known::Cached(walked.or(cache.as_ref().map(|cache| &cache.root))))
        };
        let Some(mut hints) = past
            .filter(|_| discard.is_empty() && self.raises_events())
            .and_then(|sandbox| Hints::ask(sandbox, self, root))
        else {
            return walk();
        };
        let mut patch = |named: &[TreePath]| hints.patch(&engine.store, scanner, root, named);
        let patched = match terms.recheck {
            Recheck::Nothing => patch(&[])?,
            Recheck::Files(paths) => patch(&self.own(paths))?,
            Recheck::Everything => None,
        };
        let mut scan = patched.map_or_else(walk, Ok)?;
        hints.conclude(&mut scan, sink).map(|()| scan)
    }
}

/// All of a sandbox's host directories, read for one checkpoint.
pub struct Scans(pub Vec<(Tracked, Scan)>);

impl Scans {
    pub fn take(sandbox: &Sandbox, draft: &Draft, discard: &[TreePath], writer: &Writer) -> Result<Self> {
        let past = writer.is_store_whole().then_some(sandbox);
        let earlier = earlier_states(sandbox)?;
        let terms = ScanSettings {
            discard,
            recheck: &draft.recheck,
            earlier: earlier.as_ref(),
            ..ScanSettings::new(&sandbox.engine, past, writer)
        };
        let terms = match draft.cause {
            Cause::Rewind => ScanSettings { recheck: &Recheck::Everything, ..terms.to_go_back() },
            _ => terms,
        };
        Self::run(&sandbox.name, &*sandbox.current()?.backend, terms)
    }

    /// Scans the directories of a sandbox that does not exist yet. `state` is the one that a fork starts from.
    pub fn first(
        engine: &Engine,
        name: &SandboxName,
        backend: &dyn Backend,
        state: Option<&State>,
        writer: &Writer,
    ) -> Result<Self> {
        let earlier = state.map(|state| [state; 2].map(Arc::clone));
        Self::run(
            name,
            backend,
            ScanSettings { earlier: earlier.as_ref(), ..ScanSettings::new(engine, None, writer) },
        )
    }

    fn run(name: &SandboxName, backend: &dyn Backend, terms: ScanSettings) -> Result<Self> {
        let scan = |folder: Tracked| {
            let place = (!folder.place.is_root()).then(|| folder.place.to_string());
            let phase = tracing::info_span!(
                "scan",
                belay.mount = place,
                belay.paths = Empty,
                belay.files_read = Empty
            );
            let (scan, _) = traced(phase.clone(), || folder.scan(name, terms))?;
            phase
                .record("belay.paths", scan.notes.seen as i64)
                .record("belay.files_read", scan.notes.read.len() as i64);
            Ok((folder, scan))
        };
        backend.directories().into_iter().map(scan).collect::<Result<_>>().map(Self)
    }

    /// Whether a watcher has reported writes since the last scan that was recorded.
    pub(crate) fn has_new_bases(&self, sandbox: &Sandbox) -> Result<bool> {
        Ok(self.0.iter().any(|(_, scan)| scan.base.is_some())
            && sandbox.read(|rows| rows.watch_bases())? != self.bases())
    }

    /// Records these scans as the starting points for the next. Call this in the transaction that commits their writer.
    pub fn record_bases(&self, rows: Rows) -> Result<()> {
        rows.set_watch_bases(&self.bases())
    }

    fn bases(&self) -> Vec<Option<Base>> {
        self.0.iter().map(|(_, scan)| scan.base).collect()
    }

    pub fn snapshots(&self) -> Vec<Hash> {
        self.0.iter().map(|(_, scan)| scan.hash).collect()
    }

    pub fn warnings(&self) -> Vec<String> {
        self.0.iter().flat_map(|(folder, scan)| scan.warnings(&folder.place)).collect()
    }

    /// Updates the scan caches where that saves time. Checkpoint `number` must hold all the contents that were found.
    pub fn remember(self, sandbox: &Sandbox, number: CheckpointNumber) {
        for (folder, Scan { found, notes, is_walk, .. }) in self.0 {
            // In a large folder, reading a few files again is quicker than writing the whole cache.
            if is_walk
                && notes.read.len() as u64 * PATHS_PER_READ + notes.bytes_read / BYTES_PER_PATH > notes.seen
            {
                // The checkpoint is already saved. Without a cache, the next checkpoint is only slower.
                let _ = Cache::write(sandbox, folder.index, found, number);
            }
        }
    }
}

/// Whether any host directory differs from head in more than file times.
pub(crate) fn differs_from_head(sandbox: &Sandbox, recheck: &Recheck) -> Result<bool> {
    let head = sandbox.state(sandbox.head_number()?)?;
    for folder in sandbox.current()?.folders() {
        if !folder
            .view(&sandbox.engine.store, &head)?
            .snapshot
            .differs_only_in_times(&look_with(sandbox, &folder, recheck)?.snapshot)
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Adds the largest new paths in the host directories to a "store full" error. Other errors pass unchanged.
pub fn name_largest(error: Error, sandbox: &Sandbox, is_rewind: bool, discard: &[TreePath]) -> Error {
    let changes = |folder: &Tracked| {
        let head = folder.view(&sandbox.engine.store, &sandbox.state(sandbox.head_number()?)?)?;
        let files = [head, look(sandbox, folder)?].map(|view| view.into_files(&folder.place));
        belay_tree::changes::walk_changes(
            &files[0],
            &files[1],
            &belay_tree::view::same_subtree,
            &*sandbox.engine.reporter,
        )
    };
    if error.kind() != ErrorKind::StoreFull {
        return error;
    }
    // A new directory counts as one path.
    let mut sizes: Vec<(TreePath, u64)> = Vec::new();
    for file in
        sandbox.folders().iter().filter_map(|folder| changes(folder).ok()).flat_map(|found| found.files)
    {
        match (file.new, sizes.last_mut()) {
            _ if discard.iter().any(|path| !path.is_root() && file.path.starts_with(path)) => {}
            (Some(new), Some((top, size))) if file.path.starts_with(top) => *size += new.size,
            (Some(new), _) if file.change != Change::Metadata => sizes.push((file.path, new.size)),
            _ => {}
        }
    }
    sizes.sort_by_key(|(_, size)| std::cmp::Reverse(*size));
    let Some((largest, _)) = sizes.first() else { return error };
    let named: Vec<String> =
        sizes.iter().take(3).map(|(path, size)| format!("{path} ({})", bytesize::ByteSize(*size))).collect();
    let advice = error.hint().unwrap_or_default();
    Error::new(error.kind(), format!("{error}; the largest new paths are {}", named.join(", "))).with_remedy(
        match is_rewind {
            true => Remedy::DiscardOr(largest.clone(), advice),
            false => Remedy::Advice(format!("name {largest} in a .belayignore to leave it out, or {advice}")),
        },
    )
}

/// Scans a directory's current state. Nothing is written to the store.
pub fn look(sandbox: &Sandbox, folder: &Tracked) -> Result<FolderView> {
    look_with(sandbox, folder, &Recheck::Nothing)
}

fn look_with(sandbox: &Sandbox, folder: &Tracked, recheck: &Recheck) -> Result<FolderView> {
    if sandbox.mirror.is_some() {
        return folder.view(&sandbox.engine.store, &sandbox.state(sandbox.head_number()?)?);
    }
    let mut unsaved = Unsaved::default();
    let earlier = earlier_states(sandbox)?;
    let terms = ScanSettings {
        recheck,
        earlier: earlier.as_ref(),
        ..ScanSettings::new(&sandbox.engine, Some(sandbox), &unsaved)
    };
    let (scan, root) = folder.scan(&sandbox.name, terms.to_go_back())?;
    (*unsaved.files.get_mut(), unsaved.root) = (scan.notes.read.into_iter().collect(), root);
    let view = FolderView::new(&sandbox.engine.store, folder.index, scan.snapshot, Arc::new(unsaved));
    folder.shown(view, u64::MAX)
}

fn earlier_states(sandbox: &Sandbox) -> Result<Option<[State; 2]>> {
    sandbox
        .backend
        .container()
        .map(|_| Ok([sandbox.state(sandbox.head_number()?)?, sandbox.newest_state()?]))
        .transpose()
}
