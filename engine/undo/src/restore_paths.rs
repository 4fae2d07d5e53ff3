//! Resolves and checks the paths that a restore is given.

use belay_base::error::{Error, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::path::TreePath;
use belay_history::sandbox::Sandbox;
use belay_history::view::Moment;

/// Resolves symbolic links in the parents of `paths`, as in checkpoint `from`. Fails if a path cannot be restored.
pub(crate) fn real_paths(
    sandbox: &Sandbox,
    paths: &[TreePath],
    from: CheckpointNumber,
) -> Result<Vec<TreePath>> {
    let (source, folders) = (sandbox.files(Moment::Checkpoint(from))?, sandbox.shared_folders());
    let real = |path: &TreePath| {
        source.get(path, false).map_err(|error| {
            error.within(sandbox.name.checkpoint(from)).with_hint(format!(
                "`belay history {} {}` lists its versions",
                sandbox.name,
                belay_base::quoting::quote(path.to_string().as_bytes())
            ))
        })?;
        let path = source.locate(path, false)?.map_or_else(|| path.clone(), |(real, _)| real);
        let refuse = |why: &str, hint: &str| Err(Error::usage(format!("{path} {why}")).with_hint(hint));
        match folders.iter().find(|folder| path.starts_with(&folder.place)) {
            Some(mount) if mount.is_read_only => {
                refuse("is in a read-only mount", "`belay cp --at REF` copies it anywhere")
            }
            None if path.is_root() || folders.iter().any(|mount| mount.place.starts_with(&path)) => {
                refuse("has other filesystems below it", "give the paths inside it, or use `belay rewind`")
            }
            _ => Ok(path),
        }
    };
    paths.iter().map(real).collect()
}
