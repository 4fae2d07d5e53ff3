//! Makes a new snapshot from an old one, path by path. Nothing is written to the store or the folder.

use std::collections::BTreeMap;
use std::sync::Arc;

use belay_base::error::Result;
use belay_base::path::TreePath;
use bstr::BString;

use super::snapshot::{Body, Entry, Meta, Snapshot};
use super::view::FolderView;
use crate::left_out::LeftOutReason;

pub struct Editor {
    view: Arc<FolderView>,
    root: Node,
}

enum Node {
    Untouched(Entry),
    Directory(Meta, BTreeMap<BString, Node>),
}

/// What the edited snapshot has at a path.
pub enum PathState {
    Nothing,
    /// One of the path's ancestors is not a directory.
    Blocked,
    /// The path, or a directory above it, was left out of the snapshot.
    Unknown(LeftOutReason),
    Directory {
        meta: Meta,
        is_empty: bool,
    },
    Other(Entry),
}

impl Editor {
    pub fn new(view: Arc<FolderView>) -> Self {
        Self { root: Node::Untouched(view.snapshot.root.clone()), view }
    }

    /// The view that can read any entry, whether it is saved, live or created by this editor.
    pub fn view(&self) -> &Arc<FolderView> {
        &self.view
    }

    pub fn look(&mut self, path: &TreePath) -> Result<PathState> {
        let mut node = &mut self.root;
        for name in path.parts() {
            if let Node::Untouched(Entry { body: Body::LeftOut(reason), .. }) = node {
                return Ok(PathState::Unknown(*reason));
            }
            let Some(children) = node.open(&self.view)? else { return Ok(PathState::Blocked) };
            let Some(child) = children.get_mut(name) else { return Ok(PathState::Nothing) };
            node = child;
        }
        Ok(match node {
            Node::Directory(meta, children) => {
                PathState::Directory { meta: meta.clone(), is_empty: children.is_empty() }
            }
            Node::Untouched(Entry { body: Body::LeftOut(reason), .. }) => PathState::Unknown(*reason),
            Node::Untouched(entry) if entry.is_dir() => PathState::Directory {
                meta: entry.meta.clone(),
                is_empty: self.view.entries(&entry.body)?.is_empty(),
            },
            Node::Untouched(entry) => PathState::Other(entry.clone()),
        })
    }

    /// Returns the entry at `path`, including the edits made below it.
    pub fn get(&mut self, path: &TreePath) -> Result<Option<Entry>> {
        let mut node = &mut self.root;
        for name in path.parts() {
            match node.open(&self.view)?.and_then(|children| children.get_mut(name)) {
                Some(child) => node = child,
                None => return Ok(None),
            }
        }
        node.entry(path.name().into(), &self.view).map(Some)
    }

    pub fn remove(&mut self, path: &TreePath) -> Result<()> {
        let mut node = &mut self.root;
        for name in path.parent().unwrap_or_default().parts() {
            match node.open(&self.view)?.and_then(|children| children.get_mut(name)) {
                Some(child) => node = child,
                None => return Ok(()),
            }
        }
        node.open(&self.view).map(|children| _ = children.and_then(|children| children.remove(path.name())))
    }

    /// Puts `entry` at `path`. Missing parent directories are created with the metadata that they have in `model`, or
    /// else with the metadata of their own parent.
    pub fn put(&mut self, path: &TreePath, entry: Entry, model: &FolderView) -> Result<()> {
        *self.reach(path, model)? = Node::Untouched(entry);
        Ok(())
    }

    pub fn set(&mut self, path: &TreePath, entry: Option<Entry>, model: &FolderView) -> Result<()> {
        match entry {
            Some(entry) => self.put(path, entry, model),
            None => self.remove(path),
        }
    }

    /// Puts a directory with `meta` at `path`. An existing directory keeps its contents.
    pub fn put_directory(&mut self, path: &TreePath, meta: Meta, model: &FolderView) -> Result<()> {
        let view = Arc::clone(&self.view);
        let node = self.reach(path, model)?;
        let children = node.open(&view)?.map(std::mem::take).unwrap_or_default();
        *node = Node::Directory(meta, children);
        Ok(())
    }

    /// Returns a view of the edited snapshot. The new view shares its unsaved data with the original view.
    pub fn finish(&self, exists: bool) -> Result<FolderView> {
        let root = self.root.entry(BString::default(), &self.view)?;
        Ok(self.view.with_snapshot(Snapshot { root, exists, ..self.view.snapshot.clone() }))
    }

    fn reach(&mut self, path: &TreePath, model: &FolderView) -> Result<&mut Node> {
        let (mut node, mut here) = (&mut self.root, TreePath::default());
        for name in path.parts() {
            if node.open(&self.view)?.is_none() {
                let own = model.entry(&here)?.filter(Entry::is_dir).map(|entry| entry.meta);
                *node = Node::Directory(
                    own.unwrap_or_else(|| self.view.snapshot.root.meta.clone()),
                    BTreeMap::new(),
                );
            }
            let Node::Directory(meta, children) = node else {
                unreachable!("it has just been opened or made")
            };
            here = here.join(name);
            if !children.contains_key(name) {
                let own = model.entry(&here)?.filter(Entry::is_dir).map(|entry| entry.meta);
                children.insert(
                    name.into(),
                    Node::Directory(own.unwrap_or_else(|| meta.clone()), BTreeMap::new()),
                );
            }
            node = children.get_mut(name).expect("it has just been found or made");
        }
        Ok(node)
    }
}

impl Node {
    /// Returns this directory's children, and reads them on first use. `None` if the node is not a directory.
    fn open(&mut self, view: &FolderView) -> Result<Option<&mut BTreeMap<BString, Self>>> {
        if let Self::Untouched(entry) = self
            && entry.is_dir()
        {
            let entries = view.entries(&entry.body)?;
            let children = entries.iter().map(|child| (child.name.clone(), Self::Untouched(child.clone())));
            *self = Self::Directory(entry.meta.clone(), children.collect());
        }
        Ok(if let Self::Directory(_, children) = self { Some(children) } else { None })
    }

    fn entry(&self, name: BString, view: &FolderView) -> Result<Entry> {
        match self {
            Self::Untouched(entry) => Ok(Entry { name, ..entry.clone() }),
            Self::Directory(meta, children) => {
                let children = children.iter().map(|(name, child)| child.entry(name.clone(), view));
                let body = view.make_directory(&children.collect::<Result<Vec<_>>>()?)?;
                Ok(Entry { name, meta: meta.clone(), body })
            }
        }
    }
}
