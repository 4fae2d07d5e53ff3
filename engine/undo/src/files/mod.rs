//! Plans the file changes of an undo, reject, restore or redo that is not done by a rewind.

mod changed_by;
mod steps;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::ids::{CheckpointNumber, StepNumber};
use belay_base::path::TreePath;
use belay_base::words::{count, first_few, shortened};
use belay_catalog::evidence::Outside;
use belay_catalog::moves::Choice;
use belay_history::outside;
use belay_history::restore::transition::check_replaceable;
use belay_history::tracked::Tracked;
use belay_history::view::Moment;
use belay_tree::sqlite::Additions;
use belay_tree::view::FolderView;

use crate::change::{Area, Change};
use crate::fork_changes::as_applied;
use crate::history::History;
use crate::intent::{Intent, Method};
use crate::lines::LineEdit;
use crate::planner::{Findings, Planner, Rules};
use crate::processes::ProcessPlan;
use crate::request::{Conflict, Fork, Request, UnitChange, cannot_keep};
use crate::subject::Subject;

const LISTED: usize = 5;

/// For how many conflicts the later steps are looked up.
pub(crate) const EXPLAINED_CONFLICTS: usize = 20;

pub struct FilePlan {
    /// For each area, the live snapshot and the planned snapshot.
    pub areas: BTreeMap<Area, [Arc<FolderView>; 2]>,
    pub findings: Findings,
    /// The paths that make up [`Area::Outside`].
    pub outside_paths: Vec<TreePath>,
    /// The paths that changed while the steps ran, but that the steps did not change.
    pub others: BTreeSet<TreePath>,
    /// The steps whose changes are all kept, as the user asked.
    pub spared: Vec<StepNumber>,
    pub warnings: Vec<String>,
    /// Whether the plan may also take back edits that no step made.
    pub may_lose_edits: bool,
    pub processes: ProcessPlan,
}

impl FilePlan {
    pub fn conflicts(&self) -> Vec<Conflict> {
        self.findings.conflicts.iter().map(|(.., conflict)| conflict.clone()).collect()
    }
}

impl<'a> History<'a> {
    /// Creates a planner with all areas open. If the live state has been saved, the caller must hold a store lease,
    /// which blocks garbage collection.
    pub(crate) fn planner(&'a self, rules: Rules, outside_paths: &[TreePath]) -> Result<Planner<'a>> {
        let (engine, mut planner) = (&self.sandbox.engine, Planner::new(self, rules));
        (0..).zip(self.live()?).for_each(|(index, live)| planner.open(Area::Saved(index), Arc::clone(live)));
        if !outside_paths.is_empty() && engine.host.is_inside {
            return Err(Error::usage("that would change the real home, which only the user may do")
                .with_hint("ask the user"));
        }
        if !outside_paths.is_empty() {
            let live = match self.is_saved {
                true => FolderView::of_outside(&engine.store, outside::save(self.sandbox, outside_paths)?)?,
                false => outside::look(self.sandbox, outside_paths)?,
            };
            planner.open(Area::Outside, Arc::new(live));
        }
        Ok(planner)
    }

    pub fn host_path(&self, area: Area, path: &TreePath) -> PathBuf {
        let root = if let Area::Saved(index) = area {
            self.directories[index].spec.root.path()
        } else {
            "/".as_ref()
        };
        root.join(path.relative())
    }

    /// Plans the changes to the files. The subjects in `replaceable` are taken back even if they have changed since.
    pub(crate) fn plan_contents(
        &'a self,
        request: &Request,
        intent: &Intent,
        must_change: bool,
        replaceable: Vec<(Area, Subject)>,
    ) -> Result<FilePlan> {
        let reason = match &intent.method {
            Method::Steps => format!("belay: undo step {}", first_few(intent.numbers(), LISTED)),
            Method::Move => "belay: redo".to_owned(),
            _ => "belay: restore".to_owned(),
        };
        let rules = Rules {
            choice: request.choice.clone(),
            keep_git: request.options.keep_git,
            reason,
            is_recovery: false,
            replaceable,
        };
        let mut plan = match (&intent.method, &intent.redoes) {
            (Method::Paths { paths, from }, _) => {
                self.plan_restore(rules, paths, *from, request.options.exact_times)?
            }
            (Method::Lines(edit), _) => self.plan_lines(rules, edit)?,
            (Method::Merge(fork), _) => return self.plan_merge(rules, fork),
            (Method::Move, Some(last)) => self.plan_between(
                rules,
                [last.saved, last.planned.unwrap_or(last.target)],
                last.outside.as_ref(),
            )?,
            _ => self.plan_steps(rules, &intent.steps, must_change)?,
        };
        for (index, only) in request.choice.only.iter().enumerate() {
            if !plan.findings.matched.contains(&index) {
                let place = only
                    .line
                    .map_or_else(|| only.path.to_string(), |line| format!("line {line} of {}", only.path));
                return Err(Error::new(
                    ErrorKind::UnknownPath,
                    format!("step {} has no change at {place}", first_few(intent.numbers(), LISTED)),
                )
                .with_hint("`belay step show STEP` lists a step's files"));
            }
        }
        check_kept(&request.choice, &plan)?;
        let since = intent.steps.first().filter(|_| intent.redoes.is_none()).map(|first| first.before);
        let since = since
            .or(if let Method::Lines(edit) = &intent.method {
                edit.to.checkpoint().or(Some(self.standing.head))
            } else {
                None
            })
            .or(intent.redoes.as_ref().map(|last| last.target))
            .unwrap_or(CheckpointNumber::FIRST);
        for (area, subject, conflict) in plan.findings.conflicts.iter_mut().take(EXPLAINED_CONFLICTS) {
            conflict.steps = self
                .steps_changing(&[(*area, subject)], since, &intent.numbers())?
                .iter()
                .map(|step| step.step)
                .collect();
        }
        Ok(plan)
    }

    /// The `changes` that are at or below one of `paths`, which are sandbox paths.
    fn among(&self, changes: Vec<Change>, paths: &[TreePath]) -> Result<Vec<Change>> {
        let mut found = Vec::new();
        for change in changes {
            found.extend(change.is_among(&self.within(change.area, paths))?.then_some(change));
        }
        Ok(found)
    }

    fn plan_merge(&'a self, rules: Rules, fork: &Fork) -> Result<FilePlan> {
        let ((changes, mut warnings), name) = (self.fork_changes(fork, &rules.choice)?, &fork.name);
        let (choice, disk) = (rules.choice.clone(), self.fork_disk_changes(fork, &rules.choice)?);
        let mut planner = self.planner(rules, &[])?;
        planner.reverse(changes, Additions::Any)?;
        let mut plan = self.finish(planner, Vec::new())?;
        for (index, only) in choice.only.iter().enumerate() {
            if !plan.findings.matched.contains(&index)
                && !disk.named.iter().any(|path| path.starts_with(&only.path))
            {
                return Err(Error::new(
                    ErrorKind::UnknownPath,
                    format!("{name} has no change to apply at {}", only.path),
                )
                .with_hint(format!("`belay diff {name} 0 now` lists its changes")));
            }
        }
        warnings.extend((disk.left > 0 && choice.only.is_empty()).then(|| {
            format!(
                "{} outside the mounts stay in {name}; `belay apply {name} PATH` takes those too",
                count(disk.left, "changed file")
            )
        }));
        plan.findings.kept.extend(disk.kept);
        plan.findings.details.iter_mut().for_each(|detail| detail.text = as_applied(&detail.text));
        let conflict = |conflict: Conflict| (Area::Outside, Subject::Path(conflict.path.clone()), conflict);
        plan.findings.conflicts.extend(disk.conflicts.into_iter().map(conflict));
        check_kept(&choice, &plan).map(|()| FilePlan { warnings, ..plan })
    }

    fn plan_lines(&'a self, rules: Rules, edit: &LineEdit) -> Result<FilePlan> {
        let live = self.sandbox.view_with(self.standing.head, "now".to_owned(), self.live()?.to_vec())?;
        let path = edit
            .to
            .checkpoint()
            .map_or_else(|| edit.path.clone(), |then| self.sandbox.path_in(&live, &edit.path, then));
        let holding = |(index, directory): (usize, &Tracked)| {
            let path = path
                .strip_prefix(&directory.place)
                .filter(|_| !directory.is_repository() && !directory.is_read_only)?;
            Some((Area::Saved(index), path))
        };
        let (area, path) =
            self.directories.iter().enumerate().filter_map(holding).next_back().ok_or_else(|| {
                Error::usage(format!(
                    "{} is not in a folder or a writable mount, where lines can be merged",
                    edit.path
                ))
                .with_hint("take back the whole file")
            })?;
        let mut planner = self.planner(rules, &[])?;
        planner.edit_lines(area, path, edit)?;
        self.finish(planner, Vec::new())
    }

    fn plan_restore(
        &'a self,
        rules: Rules,
        paths: &[TreePath],
        from: CheckpointNumber,
        with_times: bool,
    ) -> Result<FilePlan> {
        let mut planner = self.planner(rules, &[])?;
        for (index, live) in self.live()?.iter().enumerate() {
            let (area, own) = (Area::Saved(index), self.within(Area::Saved(index), paths));
            let Some(source) = self.view(Moment::Checkpoint(from), index)?.filter(|_| !own.is_empty()) else {
                continue;
            };
            if !self.directories[index].is_repository() {
                own.iter().try_for_each(|path| check_replaceable(live, path, &self.place(area)))?;
            }
            let changes = self.among(Change::all(area, &source, live, with_times)?, paths)?;
            planner.reverse(self.without_foreign(changes)?, Additions::Any)?;
        }
        let mut plan = self.finish(planner, Vec::new())?;
        let subjects = Vec::from_iter(plan.findings.reversed.keys().map(|(area, subject)| (*area, subject)));
        let lost = self.steps_changing(&subjects, from, &[])?;
        let named =
            lost.iter().rev().map(|step| format!("step {} (`{}`)", step.step, shortened(&step.line, 60)));
        plan.warnings.extend(
            (!lost.is_empty()).then(|| format!("this removes the edits of {}", first_few(named, LISTED))),
        );
        Ok(plan)
    }

    /// Plans to reverse every difference between the two checkpoints in `ends`, and between the two versions in
    /// `outside`.
    pub(crate) fn plan_between(
        &'a self,
        rules: Rules,
        ends: [CheckpointNumber; 2],
        outside: Option<&Outside>,
    ) -> Result<FilePlan> {
        let (paths, is_recovery) =
            (outside.map(|own| own.paths.clone()).unwrap_or_default(), rules.is_recovery);
        let (mut planner, mut changes) = (self.planner(rules, &paths)?, Vec::new());
        let mut versions = Vec::new();
        for index in 0..self.directories.len() {
            let [old, new] = ends.map(|number| self.view(Moment::Checkpoint(number), index));
            versions.extend(old?.zip(new?).map(|pair| (Area::Saved(index), pair)));
        }
        if let Some(&Outside { before, after: Some(after), .. }) = outside {
            let [old, new] = [before, after]
                .map(|hash| FolderView::of_outside(&self.sandbox.engine.store, hash).map(Arc::new));
            versions.push((Area::Outside, (old?, new?)));
        }
        for (area, (old, new)) in versions {
            changes.extend(Change::all(area, &old, &new, false)?);
            if is_recovery {
                planner.remove_spares(area, &old)?;
            }
        }
        planner.reverse(changes, Additions::Any)?;
        self.finish(planner, paths)
    }

    pub fn finish(&self, mut planner: Planner, outside_paths: Vec<TreePath>) -> Result<FilePlan> {
        let may_lose_edits = !planner.findings.conflicts.is_empty() && planner.rules.choice.overwrite;
        let mut lives = BTreeMap::new();
        for area in planner.areas() {
            lives.insert(area, Arc::clone(planner.editor(area).view()));
        }
        let (targets, mut findings) = planner.finish()?;
        let areas: BTreeMap<Area, [Arc<FolderView>; 2]> = lives
            .into_iter()
            .zip(targets)
            .map(|((area, live), (_, target))| (area, [live, Arc::new(target)]))
            .collect();
        if let Some([live, target]) = areas.get(&Area::Outside) {
            for top in BTreeSet::from_iter(&outside_paths) {
                let deed = match (live.entry(top)?, target.entry(top)?) {
                    (Some(now), Some(then)) if !now.differs_only_in_times(&then) => "changes too",
                    (None, Some(_)) => "is restored",
                    (Some(_), None) => "is removed",
                    _ => continue,
                };
                let place = if self.sandbox.backend.container().is_some() {
                    "in the real home"
                } else {
                    "outside the folder"
                };
                findings.details.push(UnitChange {
                    path: TreePath::machine_root().below(top),
                    text: format!("{place}, and {deed}"),
                });
            }
        }
        Ok(FilePlan {
            areas,
            findings,
            outside_paths,
            others: BTreeSet::new(),
            spared: Vec::new(),
            warnings: Vec::new(),
            may_lose_edits,
            processes: ProcessPlan::default(),
        })
    }
}

/// Fails if a `--keep` path matches nothing. Otherwise a typo would revert the file that the user meant to keep.
pub(crate) fn check_kept(choice: &Choice, plan: &FilePlan) -> Result<()> {
    let is_known = |path: &&TreePath| {
        let stay = plan.findings.kept.iter().map(|kept| &kept.path).chain(&plan.others);
        !choice.only.is_empty() || stay.into_iter().any(|own| path.starts_with(own) || own.starts_with(path))
    };
    choice.keep.iter().find(|path| !is_known(path)).map_or(Ok(()), |path| Err(cannot_keep(path)))
}
