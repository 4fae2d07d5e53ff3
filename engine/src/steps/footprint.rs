//! Works out from a step's command line which paths and worktrees the step touches.

use std::path::{Path, PathBuf};

use belay_base::path::{TreePath, path_bytes, resolved};
use belay_base::risk::{Effect, Risk, Targets};
use belay_catalog::evidence::Footprint;
use belay_history::draft::Recheck;
use belay_history::sandbox::Sandbox;

/// A step that names more paths than this is treated as if it could have changed any path.
const MAX_NAMES: usize = 1000;

/// What must be read again before a step, since the step may destroy a version that no watcher has reported.
pub fn recheck_before(sandbox: &Sandbox, risk: Risk, targets: &Targets, is_on_host: bool) -> Recheck {
    match risk.effect {
        Effect::Destructive => Recheck::Everything,
        _ if targets.paths.is_empty() => Recheck::Nothing,
        _ => Recheck::Files(footprint_of(sandbox, targets, is_on_host).0.names),
    }
}

/// Builds a step's footprint. Also returns the paths outside the sandbox that the step names. If `is_on_host` is
/// set, `targets` holds host paths.
pub(crate) fn footprint_of(
    sandbox: &Sandbox,
    targets: &Targets,
    is_on_host: bool,
) -> (Footprint, Vec<PathBuf>) {
    let on_host = |path: &Path| if is_on_host { Some(path.to_owned()) } else { sandbox.host_path_of(path) };
    let mut paths = Vec::new();
    for target in &targets.paths {
        match on_host(&target.path).is_some_and(|path| path.is_dir()) && !target.names.is_empty() {
            true => paths.extend(target.names.iter().map(|name| target.path.join(name))),
            false => paths.push(target.path.clone()),
        }
    }
    if is_on_host {
        // A program may change a symbolic link or the link's target, so name both.
        let unlinked = |path: &PathBuf| {
            path.parent().zip(path.file_name()).map(|(parent, name)| resolved(parent).join(name))
        };
        paths = paths
            .iter()
            .flat_map(|path| [unlinked(path).unwrap_or_else(|| path.clone()), resolved(path)])
            .collect();
    }
    paths.sort();
    paths.dedup();
    let roots = Vec::from_iter(sandbox.directories().iter().map(|own| own.spec.root.path().to_owned()));
    let place = |path: &Path| match is_on_host {
        true => sandbox.tree_path_of(path).or_else(|| {
            let is_in_repository = roots.iter().any(|root| path.starts_with(root));
            TreePath::machine_root().resolve(path_bytes(path)).filter(|_| is_in_repository)
        }),
        false => TreePath::machine_root().resolve(path_bytes(path)),
    };
    let covers_a_root =
        |path: &PathBuf| is_on_host && roots.iter().any(|root| root != path && root.starts_with(path));
    // A container sees the links in the real home, and no checkpoint has those.
    let passes_link =
        |path: &PathBuf| !is_on_host && sandbox.backend.container().is_some() && resolved(path) != *path;
    let is_complete = targets.is_complete
        && !paths.iter().any(passes_link)
        && paths.len() <= MAX_NAMES
        && !paths.iter().any(covers_a_root);
    let mut footprint = Footprint {
        names: paths.iter().filter_map(|path| place(path)).take(MAX_NAMES).collect(),
        is_complete,
        is_query: targets.is_query,
        inserts_nothing: targets.inserts_nothing,
        starts_background: targets.starts_background,
        is_beside_machine: is_on_host && sandbox.capabilities().isolates_programs,
        ..Footprint::default()
    };
    if !sandbox.capabilities().isolates_programs {
        let parents = Vec::from_iter(
            paths.iter().filter(|path| sandbox.tree_path_of(path).is_some()).filter_map(|path| path.parent()),
        );
        let directories = targets.directories.iter().map(PathBuf::as_path);
        let places = if is_complete && !parents.is_empty() { parents } else { directories.collect() };
        for worktree in places.into_iter().map(|directory| sandbox.worktree_at(&resolved(directory))) {
            footprint.worktrees.extend((!footprint.worktrees.contains(&worktree)).then_some(worktree));
        }
    }
    paths.retain(|path| place(path).is_none() && !covers_a_root(path));
    (footprint, paths)
}
