//! A machine's files as its programs see them: the disk, with each mount in its place.

use std::collections::BTreeSet;
use std::sync::Arc;

use belay_base::error::Result;
use belay_base::path::TreePath;
use belay_image::ext4::Ext4;
use belay_store::Hash;
use belay_tree::files::{Chunks, FileKind, Handle, Node, Tree};
use belay_tree::view::FolderView;
use bstr::{BStr, BString};

pub struct MachineTree {
    pub disk: Ext4,
    /// Each mount's guest path and files. The index in this list is the one in [`Handle::Saved`].
    pub mounts: Vec<(TreePath, Arc<FolderView>)>,
}

impl MachineTree {
    /// The node at `path`, given the disk's node there. A directory above a mount exists even if the disk lacks it.
    fn at(&self, path: TreePath, on_disk: Option<Node>) -> Result<Option<Node>> {
        match self.mounts.iter().find(|(point, _)| point.starts_with(&path)) {
            Some((point, view)) if *point == path => view.root().map(Some),
            Some(_) => {
                let below = on_disk.filter(|node| node.kind == FileKind::Dir);
                let plain = below.clone().map_or_else(|| self.disk.root(), Ok)?;
                Ok(Some(Node { handle: Handle::AboveMount(Box::new((path, below))), ..plain }))
            }
            None => Ok(on_disk),
        }
    }

    fn owner(&self, node: &Node) -> &dyn Tree {
        match &node.handle {
            Handle::Saved(index, _) => &*self.mounts[*index].1,
            _ => &self.disk,
        }
    }
}

impl Tree for MachineTree {
    fn root(&self) -> Result<Node> {
        let root = self.disk.root()?;
        Ok(self.at(TreePath::machine_root(), Some(root.clone()))?.unwrap_or(root))
    }

    fn list(&self, directory: &Node) -> Result<Vec<(BString, Node)>> {
        let Handle::AboveMount(above) = &directory.handle else {
            return self.owner(directory).list(directory);
        };
        let (path, below) = &**above;
        let mut entries = below.as_ref().map_or_else(|| Ok(Vec::new()), |below| self.disk.list(below))?;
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
        self.at(path.join(name), below.as_ref().map_or(Ok(None), |below| self.disk.child(below, name))?)
    }

    fn chunks(&self, node: &Node) -> Result<Chunks<'_>> {
        self.owner(node).chunks(node)
    }

    fn content_id(&self, node: &Node) -> Result<Hash> {
        self.owner(node).content_id(node)
    }
}
