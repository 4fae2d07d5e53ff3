//! The change of one host directory from its live snapshot to a target snapshot.

use std::sync::Arc;

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::path::TreePath;
use belay_catalog::moves::RewindOptions;
use belay_directory::plan::{Plan, Rules};
use belay_tree::files::LeftOut;
use belay_tree::left_out::LeftOutReason;
use belay_tree::snapshot::Body;
use belay_tree::view::FolderView;
use belay_tree::view::layer::is_unremarkable;

use super::in_use::InUse;
use crate::outside;
use crate::sandbox::Engine;
use crate::tracked::Tracked;

#[derive(Clone)]
pub struct Transition {
    pub folder: Tracked,
    pub live: Arc<FolderView>,
    pub target: Arc<FolderView>,
    /// Whether the target was computed from the live snapshot.
    /// If so, the target is wrong once a file that it replaces has changed.
    pub is_merge: bool,
    /// Whether the snapshots were built in memory, so that the store may lack parts of them.
    pub is_built_in_memory: bool,
    /// The databases that are written through SQLite even if no program has them open.
    pub databases: Vec<TreePath>,
}

impl Transition {
    pub fn merging(folder: Tracked, sides: [&Arc<FolderView>; 2], databases: Vec<TreePath>) -> Self {
        let [live, target] = sides.map(Arc::clone);
        Self { folder, live, target, is_merge: true, is_built_in_memory: false, databases }
    }

    /// The transitions for paths outside the folder. `sides` are two snapshots of `/` that hold only `paths`.
    pub fn outside(
        engine: &Engine,
        paths: &[TreePath],
        sides: [&Arc<FolderView>; 2],
        databases: &[TreePath],
    ) -> Result<Vec<Self>> {
        let part = |(folder, sides): (Tracked, [FolderView; 2])| {
            let own = folder
                .own(&Vec::from_iter(databases.iter().map(|path| TreePath::machine_root().below(path))));
            let [live, target] = sides.map(Arc::new);
            let databases = own.into_iter().filter(|path| matches!(live.entry(path), Ok(Some(_)))).collect();
            Self { folder, live, target, is_merge: true, is_built_in_memory: true, databases }
        };
        Ok(outside::split(engine, paths, sides.map(|side| &**side))?.into_iter().map(part).collect())
    }

    /// The same transition between directories as they are on disk. That differs only for a container's layer.
    pub fn on_disk(&self) -> Result<Self> {
        let Some(layer) = &self.live.layer else { return Ok(self.clone()) };
        let [live, target] = [layer.raw.clone(), layer.lowered(&self.target)?.raw]
            .map(|raw| Arc::new(self.target.with_snapshot(raw)));
        Ok(Self { live, target, is_merge: true, is_built_in_memory: true, ..self.clone() })
    }

    /// The reason to leave the whole directory alone, if there is one.
    fn reason_to_skip(&self, options: &RewindOptions) -> Option<LeftOutReason> {
        match (&self.live.snapshot.root.body, &self.target.snapshot.root.body) {
            (Body::LeftOut(reason), _) | (_, Body::LeftOut(reason)) => Some(*reason),
            _ if self.folder.is_read_only => Some(LeftOutReason::ReadOnlyMount),
            _ if options.keep_mounts && self.folder.is_mount() => Some(LeftOutReason::KeptMount),
            _ if options.keep_git && self.folder.is_repository() => Some(LeftOutReason::Git),
            _ => None,
        }
    }
}

/// What a transition writes, given the programs that have its files open.
pub struct Writing {
    pub plan: Plan,
    pub in_use: InUse,
}

impl Writing {
    /// Plans the writes, and adds the skipped paths to `left_alone`. `None` if the whole directory is left alone.
    /// The processes in `leaving` are about to be ended, and so are not in the way.
    pub fn plan(
        engine: &Engine,
        transition: &Transition,
        (options, leaving): (&RewindOptions, &[u32]),
        left_alone: &mut Vec<LeftOut>,
    ) -> Result<Option<Self>> {
        let (seen, transition) = ([&*transition.live, &*transition.target], &transition.on_disk()?);
        let Transition { folder, live, target, is_merge, .. } = transition;
        if let Some(reason) = transition.reason_to_skip(options) {
            let [now, then] = [live, target].map(|view| &view.snapshot.root);
            if !now.differs_only_in_times(then) || now.left_out().is_some() {
                left_alone.push(LeftOut { path: folder.place.clone(), reason });
            }
            return Ok(None);
        }
        let mut in_use = InUse::default();
        transition
            .databases
            .iter()
            .filter(|_| folder.shares_file_locks())
            .for_each(|path| in_use.add_database(path));
        let plan_with = |in_use: &InUse| {
            // A machine that is rewound together with its mounts may be in the middle of a git command.
            let programs_keep_running = *is_merge || !folder.is_mount();
            let is_taken =
                &|path: &TreePath| folder.spec.root.path().join(path.relative()).symlink_metadata().is_ok();
            let RewindOptions { exact_times, keep_git, .. } = *options;
            Plan::new(
                live,
                target,
                Rules {
                    exact_times,
                    keep_git,
                    has_hooks: engine.wiring.agents.has_hooks,
                    spared: &in_use.spared,
                    programs_keep_running,
                    is_taken,
                },
            )
        };
        let (mut plan, spared) = (plan_with(&in_use)?, in_use.spared.len());
        in_use.survey(folder, [live, target], seen, &plan, (options.force, leaving))?;
        if in_use.spared.len() != spared {
            plan = plan_with(&in_use)?;
        }
        left_alone.extend(
            plan.left_alone
                .iter()
                .filter(|left| !folder.is_layer() || !is_unremarkable(left.reason))
                .map(|left| LeftOut { path: folder.place.below(&left.path), ..*left }),
        );
        Ok(Some(Self { plan, in_use }))
    }

    pub fn moves_a_branch(&self) -> bool {
        self.plan.moves_a_branch
    }
}

/// Fails if restoring `path` would replace something that is not saved. `place` is the sandbox path of `live`.
pub fn check_replaceable(live: &FolderView, path: &TreePath, place: &TreePath) -> Result<()> {
    for here in path.ancestors() {
        let Some(entry) = live.entry(&here)? else { continue };
        let (why, hint) = match entry.left_out() {
            Some(LeftOutReason::Discarded) => continue,
            Some(reason) => (
                format!("is not saved now ({reason}), so it is not replaced"),
                "`belay cp --at REF` copies it anywhere",
            ),
            None if here != *path && !entry.is_dir() => {
                ("is not a directory now".to_owned(), "move it away, or restore it as a whole")
            }
            None => continue,
        };
        return Err(
            Error::new(ErrorKind::UnknownPath, format!("{} {why}", place.below(&here))).with_hint(hint)
        );
    }
    Ok(())
}
