//! A machine's or a container's files as its programs see them: a base, with each host directory in its place.

use std::collections::BTreeSet;
use std::sync::Arc;

use belay_base::error::Result;
use belay_base::path::TreePath;
use belay_store::Hash;
use bstr::{BStr, BString};

use crate::files::{Chunks, FileKind, Handle, Node, Tree};
use crate::view::FolderView;

pub struct MountedTree<Base> {
    /// A machine's disk, or a container's layer.
    pub base: Arc<Base>,
    /// Each mount's guest path and files.
    pub mounts: Vec<(TreePath, Arc<FolderView>)>,
}

impl<Base: Tree> MountedTree<Base> {
    /// The node at `path`, given the base's node there. A directory above a mount exists even if the base lacks it.
    fn at(&self, path: TreePath, in_base: Option<Node>) -> Result<Option<Node>> {
        match self.mounts.iter().find(|(point, _)| point.starts_with(&path)) {
            Some((point, view)) if *point == path => view.root().map(Some),
            Some(_) => {
                let below = in_base.filter(|node| node.kind == FileKind::Dir);
                let plain = below.clone().map_or_else(|| self.base.root(), Ok)?;
                Ok(Some(Node { handle: Handle::AboveMount(Box::new((path, below))), ..plain }))
            }
            None => Ok(in_base),
        }
    }

    fn owner(&self, node: &Node) -> &dyn Tree {
        let is_owner = |(_, view): &&(TreePath, Arc<FolderView>)| matches!(node.handle, Handle::Saved(index, _) if index == view.index());
        self.mounts.iter().find(is_owner).map_or(&*self.base as &dyn Tree, |(_, view)| &**view)
    }
}

impl<Base: Tree> Tree for MountedTree<Base> {
    fn is_partial_at(&self, path: &TreePath) -> bool {
        self.base.is_partial_at(path) && !self.mounts.iter().any(|(point, _)| path.starts_with(point))
    }

    fn root(&self) -> Result<Node> {
        let root = self.base.root()?;
        Ok(self.at(TreePath::machine_root(), Some(root.clone()))?.unwrap_or(root))
    }

    fn list(&self, directory: &Node) -> Result<Vec<(BString, Node)>> {
        let Handle::AboveMount(above) = &directory.handle else {
            return self.owner(directory).list(directory);
        };
        let (path, below) = &**above;
        let mut entries = below.as_ref().map_or_else(|| Ok(Vec::new()), |below| self.base.list(below))?;
        let points = self.mounts.iter().map(|(point, _)| point).filter(|point| point.starts_with(path));
        let leading: BTreeSet<&BStr> =
            points.filter_map(|point| point.parts().nth(path.parts().count())).collect();
        entries.retain(|(name, _)| !leading.contains(BStr::new(name)));
        for name in leading {
            entries.extend(self.child(directory, name)?.map(|node| (name.into(), node)));
        }
        entries.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(entries)
    }

    fn child(&self, directory: &Node, name: &BStr) -> Result<Option<Node>> {
        let Handle::AboveMount(above) = &directory.handle else {
            return self.owner(directory).child(directory, name);
        };
        let (path, below) = &**above;
        self.at(path.join(name), below.as_ref().map_or(Ok(None), |below| self.base.child(below, name))?)
    }

    fn chunks(&self, node: &Node) -> Result<Chunks<'_>> {
        self.owner(node).chunks(node)
    }

    fn content_id(&self, node: &Node) -> Result<Hash> {
        self.owner(node).content_id(node)
    }
}
