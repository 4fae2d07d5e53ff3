//! Scans that look only at what a watcher reports, and at the few files whose writes it cannot see.

use std::collections::HashSet;
use std::os::fd::OwnedFd;

use belay_base::error::Result;
use belay_base::path::TreePath;
use belay_base::sys::writers;
use belay_directory::found::{Found, What};
use belay_directory::increment::{Base, Dirty};
use belay_directory::ledger::{Depth, Report};
use belay_directory::rules::is_rule_file;
use belay_directory::scan::Scan;
use belay_directory::scanner::{Known, Scanner};
use belay_store::{Sink, Store, encode};
use belay_tree::snapshot::Snapshot;

use crate::sandbox::Sandbox;
use crate::tracked::Tracked;
use crate::watch_link::Line;

/// A file that can be written without an inotify event here, because it has hard links or may be memory-mapped.
type Doubtful = (TreePath, Found);

/// What a watcher has told one scan.
pub(super) struct Hints {
    base: Option<Base>,
    report: Report,
    open: HashSet<TreePath>,
    pub mapped: HashSet<u64>,
}

impl Hints {
    /// Asks the watcher what has changed in `folder`. `None` if no watcher answers.
    pub(super) fn ask(sandbox: &Sandbox, folder: &Tracked, root: &OwnedFd) -> Option<Self> {
        let line = Line::open(sandbox)?;
        let base = sandbox.read(|rows| rows.watch_bases()).ok()?.get(folder.index).copied().flatten();
        // List the open files before asking the watcher. Then each file is either still open or reported as closed.
        let writers::Writers { open, mapped, .. } = folder.writers();
        let report = line.ask(folder.index, root, base.map(|base| base.clock))?;
        Some(Self { base, report, open: open.into_iter().map(|open| open.path).collect(), mapped })
    }

    /// Updates the last snapshot at the reported paths, and at the `named` paths, which are relative to the root.
    /// `None` if a full walk is needed.
    pub(super) fn patch(
        &self,
        store: &Store,
        scanner: Scanner,
        root: &OwnedFd,
        named: &[TreePath],
    ) -> Result<Option<Scan>> {
        let Some((base, changes)) = self.base.zip(self.report.changes.as_ref()) else { return Ok(None) };
        let read =
            (store.get_value::<Snapshot>(base.snapshot), store.get_value::<Vec<Doubtful>>(base.doubtful));
        let (Ok(snapshot), Ok(doubtful)) = read else { return Ok(None) };
        if changes.iter().any(|(path, _)| is_rule_file(path.name())) {
            return Ok(None);
        }
        let mut dirty = Dirty::default();
        changes.iter().for_each(|(path, depth)| dirty.at(path).is_deep |= *depth == Depth::AllBelow);
        self.open
            .iter()
            .chain(named)
            .chain(snapshot.left_out.iter().map(|(path, _)| path))
            .for_each(|path| _ = dirty.at(path));
        let linked: HashSet<u64> = doubtful.iter().filter_map(|(_, found)| linked_inode(found)).collect();
        doubtful.into_iter().for_each(|(path, found)| dirty.at(&path).seen = Some(found));
        // The watcher marks the whole root as changed if it finds the root's directory under another name.
        if dirty.is_deep {
            return Ok(None);
        }

        let scan = scanner.run(root, Known::Patch(&snapshot.root, &dirty))?;
        // Creating a hard link raises no event for the file's existing name, so a new link needs a full walk.
        let mut has_new_link = false;
        scan.found.walk(&TreePath::default(), &mut |_, found| {
            has_new_link |= linked_inode(found).is_some_and(|inode| !linked.contains(&inode))
        });
        Ok((!has_new_link).then_some(scan))
    }

    /// Records a [`Base`] in `scan`, so that the next scan can start from it.
    pub(super) fn conclude(self, scan: &mut Scan, sink: &dyn Sink) -> Result<()> {
        let mut doubtful = Vec::new();
        let names: HashSet<_> = self.open.iter().map(TreePath::name).collect();
        scan.found.walk(&TreePath::default(), &mut |parent, found| {
            let is_open = || {
                names.contains(&bstr::BStr::new(&found.name)) && self.open.contains(&parent.join(&found.name))
            };
            if matches!(&found.what, What::File(file) if file.has_other_names || is_open()) {
                doubtful.push((parent.join(&found.name), found));
            }
        });
        scan.base = Some(Base {
            clock: self.report.now,
            snapshot: scan.hash,
            doubtful: sink.put_node(&encode(&doubtful))?,
        });
        scan.notes
            .warnings
            .extend(self.report.problem.map(|why| format!("everything was walked, since {why}")));
        Ok(())
    }
}

fn linked_inode(found: &Found) -> Option<u64> {
    match &found.what {
        What::File(file) if file.has_other_names => Some(file.stamp.inode),
        _ => None,
    }
}
