//! Lists the paths that were deleted from a directory.

use std::collections::{BTreeMap, HashSet};

use belay_base::error::Result;
use belay_base::ids::CheckpointNumber;
use belay_base::names::CheckpointId;
use belay_base::path::TreePath;
use belay_history::sandbox::Sandbox;
use belay_history::view::Moment;
use belay_tree::files::Node;
use belay_tree::view::same_subtree;
use bstr::BString;

use super::Past;

#[derive(Clone, Debug)]
pub struct Deleted {
    pub path: TreePath,
    pub node: Node,
    /// The newest checkpoint that has this path.
    pub last_in: CheckpointId,
}

/// The entries of `directory` that `at` lacks, but an older checkpoint on any branch has. Sorted by name.
pub fn deleted(sandbox: &Sandbox, directory: &TreePath, at: Moment) -> Result<Vec<Deleted>> {
    let (past, mut present) = (Past::of(sandbox)?, HashSet::new());
    let (mut found, mut previous) = (BTreeMap::<BString, Deleted>::new(), None::<Node>);
    let is_older = |number: &CheckpointNumber| !matches!(at, Moment::Checkpoint(last) if *number >= last);
    let older = past.timeline.checkpoints.iter().rev().map(|one| one.id.number()).filter(is_older);
    for (done, moment) in (0..).zip([at].into_iter().chain(older.map(Moment::Checkpoint))) {
        sandbox.engine.reporter.step("reading checkpoints", done, None)?;
        let files = match moment {
            Moment::Checkpoint(number) if moment != at => past.view(number),
            _ => sandbox.view(at),
        }?
        .files();
        let Some(node) = files.find(directory, true)? else { continue };
        if previous.replace(node.clone()).is_some_and(|previous| same_subtree(&previous, &node)) {
            continue;
        }
        for (name, node) in files.list(&node)? {
            match moment {
                Moment::Checkpoint(number) if moment != at => {
                    if !present.contains(&name) && node.left_out.is_none() {
                        let (path, last_in) = (directory.join(&name), sandbox.name.checkpoint(number));
                        found.entry(name).or_insert(Deleted { path, node, last_in });
                    }
                }
                _ => drop(present.insert(name)),
            }
        }
    }
    Ok(found.into_values().collect())
}
