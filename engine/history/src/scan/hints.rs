//! Scans that look only at what a watcher reports, and at the few files whose writes it cannot see.

use std::collections::HashSet;
use std::os::fd::OwnedFd;

use belay_base::error::Result;
use belay_base::path::TreePath;
use belay_directory::found::{Found, What};
use belay_directory::increment::{Base, Dirty, LinkNames, Linked, WORTH_WATCHING};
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
    /// The open files that every writer only appends to.
    streams: HashSet<TreePath>,
    pub mapped: HashSet<u64>,
    /// The last scan's files with other names, if this scan has not looked at them.
    unvisited: Option<Linked>,
}

impl Hints {
    /// Asks the watcher what has changed in `folder`. `None` if no watcher answers.
    pub(super) fn ask(sandbox: &Sandbox, folder: &Tracked, root: &OwnedFd) -> Option<Self> {
        let line = Line::open(sandbox)?;
        let base = sandbox.read(|rows| rows.watch_bases()).ok()?.get(folder.index).copied().flatten();
        // List the open files before asking the watcher. Then each file is either still open or reported as closed.
        let writers = folder.writers_lately(&sandbox.directory());
        let report = line.ask(folder.index, root, base, &writers.mapped)?;
        let paths = |appends: bool| {
            HashSet::from_iter(
                writers.open.iter().filter(|own| own.appends == appends).map(|own| own.path.clone()),
            )
        };
        let (streams, others): (HashSet<_>, _) = (paths(true), paths(false));
        Some(Self {
            base,
            report,
            open: &streams | &others,
            streams: &streams - &others,
            mapped: writers.mapped,
            unvisited: None,
        })
    }

    /// Updates the last snapshot at the reported paths, and at the `named` paths, which are relative to the root.
    /// `None` if a full walk is needed.
    pub(super) fn patch<'a>(
        &mut self,
        store: &Store,
        scanner: impl Fn(HashSet<u64>) -> Result<Scanner<'a>>,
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
        // The watcher marks the whole root as changed if it finds the root's directory under another name.
        if dirty.is_deep {
            return Ok(None);
        }
        // Any other program that wrote to such a file has closed it, which the watcher tells, or still has it open.
        let only_written =
            changes.iter().filter(|(path, depth)| *depth == Depth::Written && self.streams.contains(path));
        let appended = HashSet::from_iter(only_written.map(|(path, _)| path.clone()));
        let mut linked = HashSet::new();
        let mut scan_with = |files: Vec<Doubtful>| {
            linked.extend(files.iter().filter_map(|(_, found)| linked_inode(found)));
            files.into_iter().for_each(|(path, found)| dirty.at(&path).seen = Some(found));
            let scanner = scanner(self.mapped.clone())?.with_appended(appended.clone());
            let scan = scanner.run(root, Known::Patch(&snapshot.root, &dirty))?;
            // Creating a hard link raises no event for the file's existing name, so a new link needs a full walk.
            let mut has_new_link = false;
            scan.found.walk(&TreePath::default(), &mut |_, found| {
                has_new_link |= linked_inode(found).is_some_and(|inode| !linked.contains(&inode))
            });
            Ok((!has_new_link).then_some(scan))
        };
        let Some(links) = base.linked else { return scan_with(doubtful) };
        if self.report.are_links_quiet
            && let Some(scan) = scan_with(doubtful.clone())?
        {
            self.unvisited = Some(links);
            return Ok(Some(scan));
        }
        let Ok(files) = store.get_value::<Vec<Doubtful>>(links.found) else { return Ok(None) };
        scan_with([doubtful, files].concat())
    }

    /// Records a [`Base`] in `scan`, so that the next scan can start from it.
    pub(super) fn conclude(self, scan: &mut Scan, sink: &dyn Sink) -> Result<()> {
        let (mut doubtful, mut links) = (Vec::new(), Vec::new());
        let names: HashSet<_> = self.open.iter().map(TreePath::name).collect();
        scan.found.walk(&TreePath::default(), &mut |parent, found| {
            let is_open = || {
                names.contains(&bstr::BStr::new(&found.name)) && self.open.contains(&parent.join(&found.name))
            };
            match &found.what {
                What::File(file) if file.has_other_names => links.push((parent.join(&found.name), found)),
                What::File(file) if self.mapped.contains(&file.stamp.inode) || is_open() => {
                    doubtful.push((parent.join(&found.name), found))
                }
                _ => {}
            }
        });
        let linked = if links.len() < WORTH_WATCHING {
            doubtful.extend(links);
            self.unvisited
        } else {
            let names: LinkNames =
                links.iter().filter_map(|(path, found)| Some((path.clone(), linked_inode(found)?))).collect();
            Some(Linked { names: sink.put_node(&encode(&names))?, found: sink.put_node(&encode(&links))? })
        };
        scan.base = Some(Base {
            clock: self.report.now,
            snapshot: scan.hash,
            doubtful: sink.put_node(&encode(&doubtful))?,
            linked,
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
