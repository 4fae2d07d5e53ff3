//! Checkpoints of a folder, and looks at it that save nothing.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::{Duration, Instant};

use bytesize::ByteSize;

use super::found::{Cache, Found, What};
use super::scan::{Notes, Scanner};
use super::snapshot::{Meta, Snapshot};
use super::view::{FolderView, Unsaved};
use super::{FolderOptions, FolderSpec, Root};
use crate::engine::{Engine, traced};
use crate::error::{Error, ErrorKind, Result};
use crate::names::SandboxName;
use crate::path::TreePath;
use crate::sandbox::{Sandbox, Spec, check_name_is_free, insert_sandbox};
use crate::store::{Hash, Sink, Writer, encode, private_directory};
use crate::timeline::{Capture, Cause, Draft, State, insert_checkpoint};
use crate::tree::LeftOutReason;

const CACHE_FILE: &str = "stat-cache";
const NAMED_PER_REASON: usize = 5;

struct Scan {
    found: Found,
    snapshot: Snapshot,
    hash: Hash,
    notes: Notes,
}

impl Scan {
    /// `root` is `None` if the folder was deleted.
    fn run(
        engine: &Engine,
        spec: &FolderSpec,
        root: Option<&OwnedFd>,
        cache: Option<&Cache>,
        discard: &[TreePath],
        sink: &dyn Sink,
    ) -> Result<Self> {
        let (found, notes) = match root {
            Some(root) => {
                let scanner = Scanner::new(
                    root,
                    engine.store.directory(),
                    Some(spec.filters()?),
                    discard,
                    sink,
                    &*engine.reporter,
                )?;
                (scanner.root(root, cache.map(|cache| &cache.root))?, scanner.finish())
            }
            None => {
                let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
                let meta = Meta { mode: 0o755, uid, gid, ..Meta::default() };
                (Found { name: "".into(), meta, what: What::Dir(Vec::new()) }, Notes::default())
            }
        };
        let snapshot = found.snapshot(root.is_some(), sink)?;
        Ok(Self { hash: sink.put_node(&encode(&snapshot))?, found, snapshot, notes })
    }

    fn capture(&self, started: Instant) -> Capture {
        let mut by_reason: BTreeMap<LeftOutReason, Vec<String>> = BTreeMap::new();
        for (path, reason) in &self.snapshot.left_out {
            by_reason.entry(*reason).or_default().push(path.to_string());
        }
        let left_out = by_reason.into_iter().map(|(reason, paths)| {
            let named = paths[..paths.len().min(NAMED_PER_REASON)].join(", ");
            match paths.len().saturating_sub(NAMED_PER_REASON) {
                0 => format!("left out ({reason}): {named}"),
                more => format!("left out ({reason}): {named} and {more} more"),
            }
        });
        let warnings = left_out.chain(self.notes.warnings.iter().cloned()).collect();
        let span = tracing::Span::current();
        Capture {
            state: State::Folder(self.hash),
            started,
            pause: Duration::ZERO,
            warnings,
            is_forced: false,
            span,
        }
    }

    /// Checkpoint `number` holds all that this scan found.
    fn remember(self, sandbox: &Sandbox, number: u64) -> Result<()> {
        let cache = Cache { vouched_by: (number, sandbox.folder_state(number)?), root: self.found };
        // The checkpoint is saved. Without a cache the next one is only slower.
        let _ = cache.write(&sandbox.directory().join(CACHE_FILE));
        Ok(())
    }
}

impl Engine {
    /// Starts to track `path`, and saves it as checkpoint 0.
    pub fn create_folder(&self, name: &SandboxName, path: &Path, options: &FolderOptions) -> Result<Sandbox> {
        let started = Instant::now();
        self.store.read(|db| check_name_is_free(db, name))?;
        let spec = FolderSpec { root: Root::new(path, self.store.directory())?, options: options.clone() };
        spec.filters()?;
        let draft = Draft::new(Cause::Create, &self.host.actor);
        traced(self.continuing(draft.span(name)), || {
            let root = spec.require_root(name)?;
            let writer = Writer::new(&self.store, &*self.reporter)?;
            let scan = traced(tracing::info_span!("scan"), || {
                Scan::run(self, &spec, Some(&root), None, &[], &writer)
            })?;
            let capture = scan.capture(started);
            let id = traced(tracing::info_span!("sync"), || {
                writer.commit(|db, bytes| {
                    let id = insert_sandbox(db, name, &Spec::Folder(spec.clone()))?;
                    insert_checkpoint(db, id, &draft, &capture, bytes).map(|_| id)
                })
            })?;
            let sandbox = self.sandbox_by_id(id)?;
            private_directory(&sandbox.directory())?;
            scan.remember(&sandbox, 0)?;
            Ok(sandbox)
        })
    }
}

pub(crate) fn checkpoint(sandbox: &Sandbox, draft: &Draft) -> Result<u64> {
    let _lock = super::rewind::lock_settled(sandbox)?;
    let spec = sandbox.folder_spec()?;
    // A command may have deleted the root, and that is its change. Asked by hand, it is more likely a mistake.
    let root = match draft.cause {
        Cause::Manual => Some(spec.require_root(&sandbox.name)?),
        _ => spec.root.open(&sandbox.name)?,
    };
    save(sandbox, &spec, root.as_ref(), draft, &[])
}

/// The caller holds the sandbox's lock.
pub(super) fn save(
    sandbox: &Sandbox,
    spec: &FolderSpec,
    root: Option<&OwnedFd>,
    draft: &Draft,
    discard: &[TreePath],
) -> Result<u64> {
    let started = Instant::now();
    let engine = &sandbox.engine;
    let attempt = || {
        let writer = match draft.cause {
            Cause::Rewind => Writer::for_guard(&engine.store, &*engine.reporter),
            _ => Writer::new(&engine.store, &*engine.reporter),
        }?;
        let phase = tracing::info_span!("scan", belay.files_read = tracing::field::Empty);
        let scan = traced(phase.clone(), || {
            let cache = read_cache(sandbox).filter(|_| writer.is_store_whole());
            Scan::run(engine, spec, root, cache.as_ref(), discard, &writer)
        })?;
        phase.record("belay.files_read", scan.notes.read.len() as i64);
        drop(phase);

        let head = sandbox.head_number()?;
        let number = if writer.is_store_whole() && can_reuse(sandbox, head, &scan, draft.cause)? {
            tracing::Span::current()
                .record(belay_tracing::CHECKPOINT, sandbox.name.checkpoint(head).to_string());
            head
        } else {
            let capture = scan.capture(started);
            let record = |db: &_, bytes| insert_checkpoint(db, sandbox.id, draft, &capture, bytes);
            traced(tracing::info_span!("sync"), || writer.commit(record))?
        };
        // Entries of deleted files may stay in the cache: they are looked up by names that exist.
        if !scan.notes.read.is_empty() {
            scan.remember(sandbox, number)?;
        }
        Ok(number)
    };
    let saved = traced(engine.continuing(draft.span(&sandbox.name)), attempt);
    engine.merge_packs_when_due();
    saved.map_err(|error| {
        if error.kind() == ErrorKind::StoreFull {
            name_largest(error, sandbox, draft, discard)
        } else {
            error
        }
    })
}

fn can_reuse(sandbox: &Sandbox, head: u64, scan: &Scan, cause: Cause) -> Result<bool> {
    let head = sandbox.folder_state(head)?;
    Ok(match cause {
        // A rewind and `git status` both change times, and neither is a step worth a row.
        Cause::Command => sandbox.engine.store.get_value::<Snapshot>(head).is_ok_and(|head| {
            head.exists == scan.snapshot.exists && head.root.differs_only_in_times(&scan.snapshot.root)
        }),
        Cause::Rewind => head == scan.hash,
        _ => false,
    })
}

fn read_cache(sandbox: &Sandbox) -> Option<Cache> {
    let cache = Cache::read(&sandbox.directory().join(CACHE_FILE))?;
    (sandbox.folder_state(cache.vouched_by.0) == Ok(cache.vouched_by.1)).then_some(cache)
}

/// The folder as it is. Nothing is written to the store.
pub(crate) fn look(sandbox: &Sandbox) -> Result<FolderView> {
    let spec = sandbox.folder_spec()?;
    let root = spec.root.open(&sandbox.name)?;
    let mut unsaved = Unsaved::default();
    let scan = Scan::run(&sandbox.engine, &spec, root.as_ref(), read_cache(sandbox).as_ref(), &[], &unsaved)?;
    unsaved.files = scan.notes.read.into_iter().collect();
    unsaved.root = root;
    Ok(FolderView::new(&sandbox.engine.store, scan.snapshot, unsaved))
}

/// Adds to a "store full" error what is filling it.
fn name_largest(error: Error, sandbox: &Sandbox, draft: &Draft, discard: &[TreePath]) -> Error {
    let Ok(diff) = sandbox
        .head_number()
        .and_then(|head| sandbox.diff(crate::Moment::Checkpoint(head), crate::Moment::Now))
    else {
        return error;
    };
    // A new directory counts as one path.
    let mut sizes: Vec<(TreePath, u64)> = Vec::new();
    for file in diff.files.iter().filter(|file| !discard.iter().any(|path| file.path.starts_with(path))) {
        match (&file.new, sizes.last_mut()) {
            (Some(new), Some((top, size))) if file.path.starts_with(top) => *size += new.size,
            (Some(new), _) if file.change != crate::Change::Metadata => {
                sizes.push((file.path.clone(), new.size))
            }
            _ => {}
        }
    }
    sizes.sort_by_key(|(_, size)| std::cmp::Reverse(*size));
    let Some((largest, _)) = sizes.first() else { return error };
    let named: Vec<String> =
        sizes.iter().take(3).map(|(path, size)| format!("{path} ({})", ByteSize(*size))).collect();
    let advice = match draft.cause {
        Cause::Rewind => {
            format!("rewind with `--discard {}` to lose it unsaved", crate::exec::quote(largest.as_bytes()))
        }
        _ => format!("name {largest} in a .belayignore to leave it out"),
    };
    Error::new(error.kind(), format!("{error}; the largest new paths are {}", named.join(", ")))
        .with_hint(format!("{advice}, or {}", error.hint().unwrap_or_default()))
}
