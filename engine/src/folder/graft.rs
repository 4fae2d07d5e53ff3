//! The live state with some paths as an earlier checkpoint has them.

use std::collections::BTreeMap;
use std::time::Instant;

use bstr::BString;

use super::Tracked;
use super::restore::is_spare;
use super::snapshot::{Body, Entry, Snapshot};
use crate::error::{Error, ErrorKind, Result};
use crate::path::TreePath;
use crate::sandbox::Sandbox;
use crate::store::{Sink, Store, Writer, encode};
use crate::timeline::{Cause, Draft, insert_target};

/// Returns a new child of `live` that has those `paths` of `source` that lie in host directories.
pub(crate) fn graft(
    sandbox: &Sandbox,
    [source, live]: [u64; 2],
    paths: &[TreePath],
    actor: &str,
) -> Result<u64> {
    let (started, store) = (Instant::now(), &*sandbox.engine.store);
    let writer = Writer::for_guard(store, &*sandbox.engine.reporter)?;
    let (then, now) = (sandbox.state(source)?, sandbox.state(live)?);
    let mut snapshots = now.snapshots();
    for folder in sandbox.spec.folders() {
        let own = folder.own(paths);
        if own.is_empty() {
            continue;
        }
        let old: Snapshot = store.get_value(then.snapshot(folder.slot)?)?;
        let mut new: Snapshot = store.get_value(snapshots[folder.slot])?;
        let grafter = Grafter { store, sink: &writer, folder: &folder };
        let root = grafter.entry(
            &TreePath::default(),
            Some(&old.root),
            Some(&new.root),
            &own.iter().collect::<Vec<_>>(),
        )?;
        new.root = root.unwrap_or(new.root);
        new.left_out
            .extend(old.left_out.into_iter().filter(|(path, _)| own.iter().any(|top| path.starts_with(top))));
        snapshots[folder.slot] = writer.put_node(&encode(&Snapshot { exists: true, ..new }))?;
    }
    insert_target(
        sandbox,
        writer,
        &Draft::new(Cause::Restore, actor),
        now.with_snapshots(&snapshots),
        started,
    )
}

struct Grafter<'a> {
    store: &'a Store,
    sink: &'a dyn Sink,
    folder: &'a Tracked,
}

impl Grafter<'_> {
    /// What is to be at `here`, which is at or above each of `paths`.
    fn entry(
        &self,
        here: &TreePath,
        source: Option<&Entry>,
        live: Option<&Entry>,
        paths: &[&TreePath],
    ) -> Result<Option<Entry>> {
        let shown = self.folder.place.below(here);
        let refuse = |why: String, hint: &str| {
            Err(Error::new(ErrorKind::UnknownPath, format!("{shown} {why}")).with_hint(hint))
        };
        if let Some(Entry { body: Body::LeftOut(reason), .. }) = live {
            return refuse(
                format!("is not saved now ({reason}), so it is not replaced"),
                "`belay cp --at REF` copies it anywhere",
            );
        }
        if paths.contains(&here) {
            return Ok(source.cloned());
        }
        if live.is_some_and(|live| !live.is_dir()) {
            return refuse("is not a directory now".to_owned(), "move it away, or restore it as a whole");
        }
        let by_name = |directory: Option<&Entry>| -> Result<BTreeMap<BString, Entry>> {
            let children = directory.map_or(Ok(Vec::new()), |directory| directory.children(self.store))?;
            Ok(children.into_iter().map(|child| (child.name.clone(), child)).collect())
        };
        let (old, mut new) = (by_name(source)?, by_name(live)?);
        // What a killed attempt left behind is nobody's work.
        new.retain(|name, _| !is_spare(&TreePath::default().join(name)));
        let mut below: BTreeMap<BString, Vec<&TreePath>> = BTreeMap::new();
        for &path in paths {
            let name = path.parts().nth(here.parts().count()).unwrap_or_default();
            below.entry(name.into()).or_default().push(path);
        }
        for (name, paths) in below {
            let child = self.entry(&here.join(&name), old.get(&name), new.remove(&name).as_ref(), &paths)?;
            new.extend(child.map(|child| (name, child)));
        }
        let children: Vec<Entry> = new.into_values().collect();
        live.or(source)
            .map(|own| Ok(Entry { body: Body::directory(&children, self.sink)?, ..own.clone() }))
            .transpose()
    }
}
