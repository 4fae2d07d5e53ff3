//! Erases paths from every checkpoint of a folder or a mount.

use std::collections::{BTreeSet, HashMap, HashSet};

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::path::TreePath;
use belay_base::quoting::quote_all;
use belay_catalog::log::{Event, LogKind};
use belay_history::garbage::collect_undamaged;
use belay_history::sandbox::Sandbox;
use belay_history::scan::mend_caches;
use belay_history::state::State;
use belay_store::{Hash, Rewrite, Sink, Store, Writer, encode};
use belay_tree::left_out::LeftOutReason;
use belay_tree::snapshot::{Body, Entry, Meta, Snapshot};
use belay_tree::view::layer::REAL;
use belay_undo::recovery::lock_settled;
use serde::Serialize;
use serde_json::json;

const MAX_NAMED: usize = 10;

#[derive(Clone, Debug, Serialize)]
pub struct Forgotten {
    /// How many checkpoints had one of the paths.
    pub checkpoints: usize,
    /// Warnings about where the same bytes still exist, or will be saved again.
    pub warnings: Vec<String>,
}

/// The checkpoints that hold any of the paths to forget.
#[derive(Default)]
struct Occurrences {
    states: Vec<(CheckpointNumber, State)>,
    /// The entries found, keyed by index and snapshot. Paths are relative to the snapshot's root.
    entries: HashMap<(usize, Hash), Vec<(TreePath, Entry)>>,
}

/// How many checkpoints [`forget`] would change.
pub fn checkpoints_with(sandbox: &Sandbox, paths: &[TreePath]) -> Result<usize> {
    occurrences(sandbox, paths).map(|found| found.states.len())
}

/// Erases `paths` from every checkpoint. The paths become unknown in those checkpoints, so a rewind to one leaves
/// them alone. The live files are not touched.
pub fn forget(sandbox: &Sandbox, paths: &[TreePath]) -> Result<Forgotten> {
    let (store, lock) = (&*sandbox.engine.store, lock_settled(sandbox)?);
    let writer = Writer::unlimited(store, &*sandbox.engine.reporter)?;
    let Occurrences { states, entries } = occurrences(sandbox, paths)?;
    let (mut rewritten, mut erased) = (HashMap::new(), Files::default());
    for ((index, hash), found) in &entries {
        found.iter().try_for_each(|(path, entry)| erased.add(store, path, entry))?;
        rewritten.insert((*index, *hash), without(store, &writer, *hash, found)?);
    }
    writer.commit(|db, _| {
        let rows = sandbox.rows(db);
        for (number, state) in &states {
            let snapshots = state.snapshots().into_iter().enumerate();
            let snapshots = snapshots.map(|old| rewritten.get(&old).copied().unwrap_or(old.1));
            rows.replace_state(*number, &state.with_snapshots(&Vec::from_iter(snapshots)).to_json())?;
        }
        paths.iter().try_for_each(|path| rows.forget_reviews_of(path))?;
        // A comment quotes its lines.
        for comment in
            rows.comments()?.iter().filter(|own| paths.iter().any(|path| own.path.starts_with(path)))
        {
            rows.remove_comment(comment.number)?;
        }
        rows.set_watch_bases(&[])?;
        let details = json!({"paths": quote_all(paths), "count": states.len()});
        rows.log(Event::new(LogKind::Forget, &sandbox.engine.host.actor, details))
    })?;
    mend_caches(sandbox);
    store.drop_old_pages();
    // Garbage collection may wait for a long time. Release the lock so that hooks do not wait too.
    drop(lock);
    let damaged = collect_undamaged(&sandbox.engine, Rewrite::All).map_err(|error| {
        error.within("no checkpoint has it now, but the packs still may").with_hint("run `belay prune`")
    })?;
    let mut warnings = remains(sandbox, paths, erased)?;
    warnings.extend(damaged.iter().map(|pack| {
        format!(
            "{} is damaged, and may still have it; run `belay check --repair` and `belay prune`, then delete what the repair set aside",
            pack.display()
        )
    }));
    Ok(Forgotten { checkpoints: states.len(), warnings })
}

fn occurrences(sandbox: &Sandbox, paths: &[TreePath]) -> Result<Occurrences> {
    let (store, folders) = (&*sandbox.engine.store, sandbox.folders());
    for path in paths {
        if !folders.iter().any(|folder| path.starts_with(&folder.place) && *path != folder.place) {
            return Err(Error::usage(format!("{path} does not lie inside a folder or a mount"))
                .with_hint("`belay checkpoint rm` and `belay sandbox rm` remove whole states"));
        }
    }
    // Skip a path that is below another of `paths`: it is erased with that other path.
    let is_top = |path: &&TreePath| !paths.iter().any(|other| other != *path && path.starts_with(other));
    let tops = Vec::from_iter(paths.iter().filter(is_top).cloned().collect::<BTreeSet<_>>());
    let (mut found, mut unseen) = (Occurrences::default(), BTreeSet::from_iter(&tops));
    for (number, state) in sandbox.states()? {
        sandbox.engine.reporter.step("reading checkpoints", number.0, None)?;
        let mut has_any = false;
        for folder in &folders {
            let hash = state.snapshot(folder.index)?;
            let root = store.get_value::<Snapshot>(hash)?.root;
            let mut own = Vec::new();
            // A container's layer has each path twice: as it was changed, and as the real home had it.
            let twins = |path: TreePath| {
                [Some(path.clone()), folder.is_layer().then(|| TreePath::default().join(REAL).below(&path))]
            };
            for (shown, path) in folder.own(&tops).into_iter().flat_map(|shown| {
                twins(shown.clone()).into_iter().flatten().map(move |path| (shown.clone(), path))
            }) {
                let entry = root
                    .descendant(store, &path)?
                    .filter(|entry| !matches!(entry.body, Body::LeftOut(_) | Body::Whiteout));
                own.extend(
                    entry
                        .inspect(|_| _ = unseen.remove(&folder.place.below(&shown)))
                        .map(|entry| (path, entry)),
                );
            }
            has_any |= !own.is_empty();
            found.entries.extend((!own.is_empty()).then_some(((folder.index, hash), own)));
        }
        found.states.extend(has_any.then_some((number, state)));
    }
    match unseen.first() {
        Some(path) => {
            Err(Error::new(ErrorKind::UnknownPath, format!("no checkpoint of {} has {path}", sandbox.name))
                .with_hint(format!("`belay search {} PATTERN --all` finds a file by its text", sandbox.name)))
        }
        None => Ok(found),
    }
}

fn remains(sandbox: &Sandbox, paths: &[TreePath], mut erased: Files) -> Result<Vec<String>> {
    let store = &*sandbox.engine.store;
    let mut warnings = Vec::new();
    for folder in sandbox.current()?.folders() {
        let is_live =
            |path: &TreePath| folder.spec.root.path().join(path.relative()).symlink_metadata().is_ok();
        warnings.extend(folder.own(paths).into_iter().filter(is_live).map(|path| {
            format!(
                "{} is still there, and is saved again unless a .belayignore names it",
                folder.place.below(&path)
            )
        }));
    }
    erased.by_piece.retain(|content, _| store.get(*content).is_ok());
    let mut copies = BTreeSet::new();
    for sandbox in sandbox.engine.sandboxes()?.iter().filter(|_| !erased.by_piece.is_empty()) {
        let mut kept = Files::default();
        for (_, state) in sandbox.states()? {
            for folder in sandbox.folders() {
                kept.add(
                    store,
                    &folder.place,
                    &store.get_value::<Snapshot>(state.snapshot(folder.index)?)?.root,
                )?;
            }
        }
        let same = erased.by_piece.keys().filter_map(|content| kept.by_piece.get(content));
        copies.extend(same.map(|path| format!("{}:{path}", sandbox.name)));
    }
    if !erased.by_piece.is_empty() {
        let named: Vec<String> = copies.into_iter().take(MAX_NAMED).collect();
        let place = if named.is_empty() {
            "for a machine, or in a damaged pack".to_owned()
        } else {
            format!("as {}", named.join(", "))
        };
        warnings.push(format!("the store keeps some or all of the same bytes {place}"));
    }
    if sandbox.capabilities().saves_processes {
        warnings.push("whatever the machine has read may still be in its saved memory".to_owned());
    }
    Ok(warnings)
}

/// The distinct pieces of file content in some trees, each with one path that has it. Empty files have no pieces.
#[derive(Default)]
struct Files {
    by_piece: HashMap<Hash, TreePath>,
    visited: HashSet<Hash>,
}

impl Files {
    fn add(&mut self, store: &Store, path: &TreePath, entry: &Entry) -> Result<()> {
        match entry.body {
            Body::File { content, size: size @ 1.., .. } if self.visited.insert(content.hash()) => {
                let pieces =
                    content.pieces(store, size)?.into_iter().filter(|piece| piece.hash != Hash::ZERO);
                self.by_piece.extend(pieces.map(|piece| (piece.hash, path.clone())))
            }
            Body::Dir { listing, .. } if self.visited.insert(listing) => entry
                .children(store)?
                .iter()
                .try_for_each(|child| self.add(store, &path.join(&child.name), child))?,
            _ => {}
        }
        Ok(())
    }
}

fn without(store: &Store, sink: &dyn Sink, hash: Hash, found: &[(TreePath, Entry)]) -> Result<Hash> {
    let (mut snapshot, reason) = (store.get_value::<Snapshot>(hash)?, LeftOutReason::Forgotten);
    let gap = |(path, entry): &(TreePath, Entry)| {
        (path.clone(), Entry { name: entry.name.clone(), meta: Meta::default(), body: Body::LeftOut(reason) })
    };
    let gaps: Vec<_> = found.iter().map(gap).collect();
    snapshot.root = snapshot.root.with(store, sink, 0, &gaps.iter().collect::<Vec<_>>())?;
    snapshot.left_out.retain(|(path, _)| !found.iter().any(|(top, _)| path.starts_with(top)));
    let is_real = |path: &TreePath| path.parts().next().is_some_and(|top| top == REAL);
    snapshot
        .left_out
        .extend(found.iter().filter(|(path, _)| !is_real(path)).map(|(path, _)| (path.clone(), reason)));
    sink.put_node(&encode(&snapshot))
}
