//! The files of a diff as one document.
//!
//! The stream has a section for each file that the tree shows, and for each folded directory. A section is its header, and
//! then the items of its [`Viewer`]. Only the files near the view are loaded. A [`Position`] names its section, so loading a
//! file moves nothing. [`scroll`] has the movement.

mod generated;
mod scroll;
mod viewer;

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;

use belay_base::error::Result;
use belay_engine::viewed::Viewed;
use belay_themes::Palette;
use belay_tree::changes::FileChange;
use belay_tree::diff::moved::Move;
use belay_view::document::{NEW, OLD};

pub(crate) use self::scroll::{ERROR_ROWS, Frame, Landing, Position};
pub(crate) use self::viewer::{Form, Loaded, MoveEnd, ShownComment, Subject, Viewer};
use super::{ContentKey, FileTree};

/// With more files loaded than this, those that are not near the view are dropped.
const MAX_LOADED: usize = 64;

pub(crate) struct Stream {
    pub(crate) tree: FileTree,
    /// Everything here that is kept for a file is kept by the file's index in the diff.
    pub(crate) viewed: HashMap<usize, Viewed>,
    /// The loaded files, each with the request that it answers.
    files: HashMap<usize, (ContentKey, Result<Viewer>)>,
    moves: HashMap<usize, Vec<MoveEnd>>,
    /// Whether a file is open, for the files that the user has opened or folded.
    chosen: HashMap<usize, bool>,
    /// The files that turned out to be generated when they were read.
    generated: HashSet<usize>,
    /// Whether running a diff driver means starting a machine, so that it waits until the user asks.
    has_slow_drivers: bool,
    form: Form,
    pub(crate) top: Position,
    pub(crate) cursor: Position,
    /// The item of the cursor's section at which the selection began.
    pub(crate) anchor: Option<usize>,
    /// Where the cursor goes in its section, once that is loaded.
    landing: Option<Landing>,
    pan: usize,
}

impl Stream {
    pub(crate) fn new(tree: FileTree, viewed: HashMap<usize, Viewed>, has_slow_drivers: bool) -> Self {
        let mut stream = Self {
            tree,
            viewed,
            files: HashMap::new(),
            moves: HashMap::new(),
            chosen: HashMap::new(),
            generated: HashSet::new(),
            has_slow_drivers,
            form: Form::default(),
            top: Position::default(),
            cursor: Position::default(),
            anchor: None,
            landing: None,
            pan: 0,
        };
        stream.go_to_first(Landing::Start);
        stream
    }

    /// Takes over the state of `older`, an earlier reading of the same changes. Its files stay until they are reloaded.
    pub(super) fn inherit(&mut self, mut older: Self) {
        self.tree.inherit(&older.tree);
        let (diff, old_diff) =
            (std::sync::Arc::clone(&self.tree.diff), std::sync::Arc::clone(&older.tree.diff));
        let places: HashMap<_, _> =
            diff.files.iter().enumerate().map(|(index, file)| (&file.path, index)).collect();
        let same = |old: usize| places.get(&old_diff.files[old].path).copied();
        self.files.extend(older.files.drain().filter_map(|(old, own)| Some((same(old)?, own))));
        self.chosen.extend(older.chosen.drain().filter_map(|(old, own)| Some((same(old)?, own))));
        self.generated.extend(older.generated.drain().filter_map(same));
        let moved = |at: Position| {
            let path = older.tree.path_of(at.node);
            let node = path.and_then(|path| self.tree.node_of(|_, file| file.path == path));
            node.map(|node| Position { node, ..at })
        };
        let (top, cursor) = (moved(older.top), moved(older.cursor));
        (self.form, self.pan) = (older.form.clone(), older.pan);
        match cursor {
            Some(cursor) => {
                (self.top, self.cursor, self.anchor, self.landing) =
                    (top.unwrap_or(cursor), cursor, older.anchor, older.landing.take())
            }
            None => self.go_to(older.cursor.node.min(self.tree.nodes.len().saturating_sub(1)), None),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.tree.nodes.is_empty()
    }

    /// The index of the cursor's file, and its change.
    pub(crate) fn file(&self) -> Option<(usize, &FileChange)> {
        self.tree.file_at(self.cursor.node).map(|file| (file, &self.tree.diff.files[file]))
    }

    /// Says why a file is folded, if it is.
    pub(crate) fn why_folded(&self, file: usize) -> Option<&'static str> {
        let path = &self.tree.diff.files[file].path;
        let reason = match self.viewed.get(&file) {
            Some(Viewed::Whole) => Some("viewed"),
            _ if self.tree.drivers.contains_key(path) => {
                self.has_slow_drivers.then_some("open it to run its diff driver")
            }
            _ => generated::by_name(path).or(self.generated.contains(&file).then_some("generated")),
        };
        self.chosen.get(&file).map_or(reason, |is_open| (!is_open).then(|| reason.unwrap_or("folded")))
    }

    /// Opens or folds a file. With `None`, it is folded only if there is a reason.
    pub(super) fn set_open(&mut self, file: usize, is_open: Option<bool>) {
        match is_open {
            Some(is_open) => self.chosen.insert(file, is_open),
            None => self.chosen.remove(&file),
        };
    }

    /// The file whose diff a section shows below its header.
    pub(crate) fn open_file(&self, node: usize) -> Option<usize> {
        self.tree.file_at(node).filter(|&file| self.why_folded(file).is_none())
    }

    pub(crate) fn loaded(&self, file: usize) -> Option<&Result<Viewer>> {
        self.files.get(&file).map(|(_, viewer)| viewer)
    }

    pub(crate) fn viewer(&self, node: usize) -> Option<&Viewer> {
        self.loaded(self.open_file(node)?)?.as_ref().ok()
    }

    pub(super) fn viewer_mut(&mut self, file: usize) -> Option<&mut Viewer> {
        self.files.get_mut(&file)?.1.as_mut().ok()
    }

    /// The cursor's viewer and its item there. `None` on a header.
    pub(crate) fn line(&self) -> Option<(&Viewer, usize)> {
        self.viewer(self.cursor.node).zip(self.cursor.item.checked_sub(1))
    }

    /// The viewer's items that are selected, or else the one at the cursor.
    pub(crate) fn selection(&self) -> Option<(&Viewer, RangeInclusive<usize>)> {
        let (viewer, item) = self.line()?;
        let anchor = self.anchor.map_or(item, |anchor| anchor.saturating_sub(1));
        Some((viewer, item.min(anchor)..=item.max(anchor)))
    }

    /// Whether the loaded version of a file answers `key`. A diff driver is not run again for each look at the live state.
    pub(super) fn is_current(&self, file: usize, key: &ContentKey) -> bool {
        let has_driver = self.tree.drivers.contains_key(&self.tree.diff.files[file].path);
        self.files.get(&file).is_some_and(|(own, _)| {
            own == key || (has_driver && own.ignore_whitespace == key.ignore_whitespace)
        })
    }

    /// Drops the loaded files that are not among `near`, if there are too many.
    pub(super) fn trim(&mut self, near: &[usize]) {
        if self.files.len() > MAX_LOADED {
            self.files.retain(|file, (_, viewer)| {
                near.contains(file) || viewer.as_ref().is_ok_and(|own| own.content.is_converted)
            });
        }
    }

    pub(super) fn receive(
        &mut self,
        file: usize,
        key: ContentKey,
        loaded: Result<Loaded>,
        palette: &Palette,
    ) {
        self.changing(file, palette, |stream| {
            let older = stream.files.remove(&file).and_then(|(_, viewer)| viewer.ok());
            let viewer = loaded.map(|loaded| Viewer::new(loaded, older, palette));
            // A notice that this very change adds to a file is no reason to hide the change.
            let text = viewer.as_ref().ok().and_then(Viewer::text);
            let is_generated = text.is_some_and(|text| {
                generated::has_notice(if text.old.line_count() > 0 { &text.old } else { &text.new })
            });
            stream.generated.extend(is_generated.then_some(file));
            stream.files.insert(file, (key, viewer));
        });
    }

    pub(super) fn receive_moves(&mut self, moves: Vec<Move>, palette: &Palette) {
        let mut changed = HashSet::<usize>::from_iter(self.moves.drain().map(|(file, _)| file));
        for Move(ends) in moves {
            for (side, word) in [(OLD, "to"), (NEW, "from")] {
                let ((file, lines), (other, other_lines)) = (ends[side].clone(), &ends[1 - side]);
                let place = if file == *other {
                    "line ".to_owned()
                } else {
                    format!("{}:", self.tree.diff.files[*other].path)
                };
                let end = MoveEnd {
                    side,
                    lines,
                    label: format!("{word} {place}{}", other_lines.start + 1),
                    other: (*other, other_lines.start),
                };
                self.moves.entry(file).or_default().push(end);
                changed.insert(file);
            }
        }
        changed.retain(|file| self.files.contains_key(file));
        changed.into_iter().for_each(|file| self.changing(file, palette, |_| ()));
    }

    /// Lays the loaded files out again, if `form` differs from the one that they have.
    pub(super) fn reshape(&mut self, form: Form, palette: &Palette) {
        let older = std::mem::replace(&mut self.form, form);
        // Only comments depend on the width.
        let is_same = older == Form { width: older.width, ..self.form.clone() };
        let is_affected =
            |viewer: &Viewer| !is_same || (older.width != self.form.width && !viewer.comments.is_empty());
        let affected = self
            .files
            .iter()
            .filter(|(_, (_, viewer))| viewer.as_ref().is_ok_and(is_affected))
            .map(|(&file, _)| file);
        Vec::from_iter(affected).into_iter().for_each(|file| self.changing(file, palette, |_| ()));
    }

    /// Opens the fold of unchanged lines that is at `item` of the cursor's file.
    pub(super) fn unfold(&mut self, item: usize, palette: &Palette) {
        let fold = self.viewer(self.cursor.node).and_then(|viewer| viewer.document.fold_at(item));
        if let Some((file, fold)) = self.tree.file_at(self.cursor.node).zip(fold) {
            self.changing(file, palette, |stream| {
                stream.viewer_mut(file).into_iter().for_each(|viewer| _ = viewer.unfolded.insert(fold))
            });
        }
    }

    /// Makes `change`, lays the file out again, and keeps the view, the cursor and the selection on their lines.
    fn changing(&mut self, file: usize, palette: &Palette, change: impl FnOnce(&mut Self)) {
        let items = [
            (self.top.node, self.top.item),
            (self.cursor.node, self.cursor.item),
            (self.cursor.node, self.anchor.unwrap_or(0)),
        ];
        let lines = items.map(|(node, item)| {
            self.viewer(node)
                .filter(|_| self.tree.file_at(node) == Some(file))?
                .line_near(item.checked_sub(1)?)
        });
        let length = self.viewer_mut(file).map(|viewer| viewer.document.len());
        change(self);
        let Some((_, Ok(viewer))) = self.files.get_mut(&file) else { return };
        viewer.lay_out(&self.form, self.moves.get(&file).map_or(&[], Vec::as_slice), palette);
        if length == Some(viewer.document.len()) {
            return;
        }
        let [top, cursor, anchor] =
            lines.map(|line| line.and_then(|(side, line)| Some(viewer.document.item_of(side, line)? + 1)));
        (self.top.item, self.cursor.item, self.anchor) =
            (top.unwrap_or(self.top.item), cursor.unwrap_or(self.cursor.item), anchor.or(self.anchor));
    }
}
