//! Scans a container's layer, together with the real files that lie under it.

use std::sync::Arc;

use belay_base::error::{Context, ErrorKind, Result};
use belay_base::path::{TreePath, path_bytes};
use belay_directory::scan::Scan;
use belay_directory::scanner::Scanner;
use belay_directory::underlay::{Underlay, Versions, union};
use belay_store::{Hash, Sink, encode};
use belay_tree::editor::Editor;
use belay_tree::handles;
use belay_tree::snapshot::{Entry, Snapshot};
use belay_tree::view::FolderView;
use belay_tree::view::layer::{Layer, is_unremarkable};
use belay_tree::view::unsaved::{Source, Unsaved};
use rustix::fs::CWD;

use super::ScanSettings;
use crate::state::State;
use crate::tracked::{Enclosure, Tracked};

/// A sink that also keeps the listings in memory, since a writer's objects cannot be read before it commits.
struct Remembering<'a>(&'a dyn Sink, &'a Unsaved);

impl Sink for Remembering<'_> {
    fn has(&self, hash: Hash) -> bool {
        self.0.has(hash)
    }

    fn put(&self, bytes: &[u8]) -> Result<Hash> {
        self.0.put(bytes)
    }

    fn put_node(&self, bytes: &[u8]) -> Result<Hash> {
        self.1.put_node(bytes).and(self.0.put_node(bytes))
    }

    fn put_page(&self, bytes: &[u8]) -> Result<Hash> {
        self.0.put_page(bytes)
    }
}

/// Scans the layer with `read`. The result's snapshot is the layer as a checkpoint stores it.
pub(super) fn scan(
    folder: &Tracked,
    terms: ScanSettings,
    read: impl FnOnce(ScanSettings) -> Result<Scan>,
) -> Result<Scan> {
    let (store, listings) = (&terms.engine.store, Arc::<Unsaved>::default());
    let sink = Remembering(terms.sink, &listings);
    let mut scan = read(ScanSettings { sink: &sink, ..terms })?;
    let view = Arc::new(FolderView::new(store, folder.index, scan.snapshot.clone(), Arc::clone(&listings)));
    let (mut layer, terms) = (Layer::of(&view, 0)?, ScanSettings { sink: &sink, ..terms });
    layer.real = match real_files(folder, &view, terms, &mut scan) {
        // The container must still be saved if the earlier checkpoints are damaged.
        Err(error) if error.kind() == ErrorKind::Damaged => {
            real_files(folder, &view, ScanSettings { earlier: None, ..terms }, &mut scan)
        }
        real => real,
    }?;
    scan.snapshot = layer.joined(&view, &sink)?;
    scan.hash = sink.put_node(&encode(&scan.snapshot))?;
    scan.unmentioned = is_unremarkable;
    Ok(scan)
}

/// The real files that earlier checkpoints know, and those under the layer that `view` shows.
fn real_files(
    folder: &Tracked,
    view: &Arc<FolderView>,
    terms: ScanSettings,
    scan: &mut Scan,
) -> Result<Entry> {
    let saved = |state: &State| {
        let hash = state.snapshots().get(folder.index).copied();
        hash.map(|hash| Layer::of(&view.with_snapshot(terms.engine.store.get_value::<Snapshot>(hash)?), 0))
            .transpose()
    };
    let [last, newest] = terms.earlier.map_or([Ok(None), Ok(None)], |states| states.each_ref().map(saved));
    let (last, newest, mut layer) = (last?, newest?, Layer::of(view, 0)?);
    if let Some((last, newest)) = last.as_ref().zip(newest) {
        layer.real = union(view, terms.sink, &last.real, &newest.real)?;
    }
    let was = last.map(|last| last.raw.root);
    folder.enclosure.as_ref().map_or_else(
        || Ok(layer.real.clone()),
        |enclosure| with_real_home(&**enclosure, view, (&layer, was.as_ref()), terms, scan),
    )
}

/// Returns the layer's real files, with those that it has come to cover since it was `was`.
fn with_real_home(
    enclosure: &dyn Enclosure,
    view: &Arc<FolderView>,
    (layer, was): (&Layer, Option<&Entry>),
    terms: ScanSettings,
    scan: &mut Scan,
) -> Result<Entry> {
    let (home, engine) = (TreePath::default().join(path_bytes(enclosure.home().relative())), terms.engine);
    let at_home = |root: Option<&Entry>| root.map_or(Ok(None), |root| view.entry_below(root, &home));
    let (was, known) = (at_home(was)?, at_home(Some(&layer.real))?);
    let raw = at_home(Some(&layer.raw.root))?
        .filter(|raw| known.is_none() || was.as_ref().is_none_or(|was| !was.differs_only_in_times(raw)));
    let Some(raw) = raw else { return Ok(layer.real.clone()) };

    let real =
        Arc::new(handles::open_dir(CWD, path_bytes(enclosure.real_home())).doing("open the real home")?);
    let (scanner, hidden) = (Scanner::new(&real, &engine.store, &[], terms.sink, &*engine.reporter)?, || {
        enclosure.hidden_in_home()
    });
    let versions = Versions { raw: &raw, was: was.as_ref(), known: known.as_ref() };
    let under_home = Underlay::new(view, terms.sink, &scanner, &hidden).directory(
        &real,
        &TreePath::default(),
        versions,
    )?;
    for (content, source) in scanner.into_read_files() {
        let source =
            if let Source::Live(path) = source { Source::Below(Arc::clone(&real), path) } else { source };
        scan.notes.read.push((content, source));
    }
    let mut editor = Editor::new(Arc::new(view.with_root(layer.real.clone())));
    editor.put(&home, under_home, view)?;
    let all = editor.finish(true)?;
    // The editor has made the directories above the home in memory.
    for above in home.ancestors().skip(1) {
        terms.sink.put_node(&encode(&*all.entries_of(all.entry(&above)?.as_ref())?))?;
    }
    Ok(all.snapshot.root)
}
