//! Fuzzes the package readers. The input describes two trees. Each file is written as its path, a newline and its
//! bytes, and ends with a form feed. An ASCII file separator (0x1c) ends the older tree.

use std::collections::BTreeMap;
use std::sync::Arc;

use belay_base::error::Result;
use belay_base::path::TreePath;
use belay_base::progress::Silent;
use belay_store::Hash;
use belay_store::testing::with_fuzzing_store;
use bstr::{BStr, BString, ByteSlice};

use super::{compare, golang, rpm};
use crate::changes::walk_changes;
use crate::files::{Chunks, FileKind, Files, Handle, Node, Tree};

pub fn run(input: &[u8]) -> bool {
    // Call these two parsers directly, because their data normally sits in files too large to be fuzzing inputs.
    let is_embedded = rpm::package_of(input).is_some() | matches!(golang::main_module(input), Ok(Some(_)));
    let (old, new) = input.split_once_str("\x1c").unwrap_or((b"", input));
    let [old, new] =
        [old, new].map(|text| Files { tree: Arc::new(Listed::new(text)), root: TreePath::machine_root() });
    let changed = walk_changes(&old, &new, &|_, _| false, &Silent).unwrap().files;
    let report = with_fuzzing_store(|store, _| compare(store, &Silent, [&old, &new], &changed)).unwrap();
    is_embedded || !report.changes.is_empty()
}

/// A tree as a list of nodes, with the root first. Any other node without children is a file.
struct Listed(Vec<(BTreeMap<BString, usize>, Vec<u8>)>);

impl Listed {
    fn new(text: &[u8]) -> Self {
        let mut nodes: Vec<(BTreeMap<BString, usize>, Vec<u8>)> = vec![Default::default()];
        for (path, bytes) in text.split_str("\x0c").filter_map(|file| file.split_once_str("\n")) {
            let names = path.split_str("/").filter(|name| !matches!(*name, b"" | b"." | b".."));
            let file = names.fold(0, |parent, name| {
                let fresh = nodes.len();
                nodes.push(Default::default());
                *nodes[parent].0.entry(name.into()).or_insert(fresh)
            });
            nodes[file].1 = bytes.to_vec();
        }
        Self(nodes)
    }

    fn node(&self, index: usize) -> Node {
        let (children, bytes) = &self.0[index];
        Node {
            kind: if children.is_empty() && index > 0 { FileKind::File } else { FileKind::Dir },
            mode: 0o644,
            uid: 0,
            gid: 0,
            size: bytes.len() as u64,
            modified: jiff::Timestamp::UNIX_EPOCH,
            left_out: None,
            xattrs: Hash::ZERO,
            handle: Handle::Inode(index as u32),
        }
    }

    fn at(&self, node: &Node) -> &(BTreeMap<BString, usize>, Vec<u8>) {
        let Handle::Inode(index) = node.handle else { unreachable!("it makes no other handle") };
        &self.0[index as usize]
    }
}

impl Tree for Listed {
    fn root(&self) -> Result<Node> {
        Ok(self.node(0))
    }

    fn list(&self, directory: &Node) -> Result<Vec<(BString, Node)>> {
        Ok(self.at(directory).0.iter().map(|(name, &index)| (name.clone(), self.node(index))).collect())
    }

    fn child(&self, directory: &Node, name: &BStr) -> Result<Option<Node>> {
        Ok(self.at(directory).0.get(name).map(|&index| self.node(index)))
    }

    fn chunks(&self, node: &Node) -> Result<Chunks<'_>> {
        Ok(Box::new(std::iter::once(Ok(self.at(node).1.clone()))))
    }

    fn content_id(&self, node: &Node) -> Result<Hash> {
        Ok(Hash::of(&self.at(node).1))
    }
}

#[test]
fn seeds_are_understood_and_past_findings_do_no_harm() {
    belay_base::fuzzing::replay("packages", run);
}
