//! The state of a folder without one command's changes, and with all others.

use std::collections::BTreeMap;
use std::time::Instant;

use bstr::BString;

use super::restore::is_spare;
use super::snapshot::{Body, Entry, Snapshot};
use crate::error::Result;
use crate::path::TreePath;
use crate::sandbox::Sandbox;
use crate::store::{Sink, Store, Writer, encode};
use crate::timeline::{Cause, Draft, State, insert_target};

/// One path before the command, after it, and now.
type Versions = [Option<Entry>; 3];

/// Returns a checkpoint that has that state: `before` if nothing else has changed, else a new child of `guard`.
pub(super) fn without(sandbox: &Sandbox, [before, after, guard]: [u64; 3], actor: &str) -> Result<u64> {
    let (started, store) = (Instant::now(), &*sandbox.engine.store);
    let read = |number| store.get_value::<Snapshot>(sandbox.state(number)?.snapshot(0)?);
    let (old, made, live) = (read(before)?, read(after)?, read(guard)?);
    if made.differs_only_in_times(&live) {
        return Ok(before);
    }
    let writer = Writer::for_guard(store, &*sandbox.engine.reporter)?;
    let roots = [&old, &made, &live].map(|snapshot| Some(snapshot.root.clone()));
    let root = revert(store, &writer, roots, false)?.unwrap_or_else(|| live.root.clone());
    let reverted = Snapshot { root, exists: old.exists || live.exists, ..live };
    let state = State::Folder(writer.put_node(&encode(&reverted))?);
    insert_target(sandbox, writer, &Draft::new(Cause::Undo, actor), state, started)
}

fn revert(store: &Store, sink: &dyn Sink, versions: Versions, is_in_git: bool) -> Result<Option<Entry>> {
    let is_same = |a: &Option<Entry>, b: &Option<Entry>| match (a, b) {
        (Some(a), Some(b)) => a.differs_only_in_times(b),
        _ => a.is_none() && b.is_none(),
    };
    let is_unknown = versions.iter().flatten().any(|entry| matches!(entry.body, Body::LeftOut(_)));
    let are_directories = versions.iter().flatten().all(Entry::is_dir);
    let [before, mut after, live] = versions;
    if is_unknown || is_same(&before, &after) {
        return Ok(live);
    }
    let name = [&before, &after, &live]
        .into_iter()
        .flatten()
        .next()
        .map(|entry| entry.name.clone())
        .unwrap_or_default();
    // Later commits may need the objects that the command added, and spare ones do no harm.
    if is_in_git && name == "objects" && are_directories {
        after = None;
    } else if is_same(&after, &live) || !are_directories {
        return Ok(before);
    }
    let mut paired: BTreeMap<BString, Versions> = BTreeMap::new();
    for (side, directory) in [&before, &after, &live].into_iter().enumerate() {
        for child in directory.as_ref().map_or(Ok(Vec::new()), |directory| directory.children(store))? {
            let name = child.name.clone();
            paired.entry(name).or_default()[side] = Some(child);
        }
    }
    // What a killed attempt left behind is nobody's work.
    paired.retain(|name, _| !is_spare(&TreePath::default().join(name)));
    let children =
        paired.into_values().filter_map(|versions| revert(store, sink, versions, name == ".git").transpose());
    let children = children.collect::<Result<Vec<_>>>()?;
    let kept_meta =
        before.as_ref().zip(after.as_ref()).is_some_and(|(a, b)| a.meta.timeless() == b.meta.timeless());
    let directory = match (before, live) {
        (None, _) if children.is_empty() => None,
        (before, live) if kept_meta => live.or(before),
        (before, live) => before.or(live),
    };
    directory.map(|directory| Ok(Entry { body: Body::directory(&children, sink)?, ..directory })).transpose()
}
