//! `belay apply`: copies changes from a container's home to the real one.
//!
//! An apply is a step that changes nothing in the container. It saves the real paths before and after, as a folder's step
//! saves the paths outside the folder, and so it is undone like one.

use std::collections::BTreeSet;
use std::sync::Arc;

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::ids::StepNumber;
use belay_base::names::SandboxName;
use belay_base::path::TreePath;
use belay_base::quoting::quote;
use belay_base::risk::{Risk, Targets};
use belay_base::words::first_few;
use belay_catalog::evidence::Outside;
use belay_catalog::moves::{HeadMove, MoveKind, Partial, RewindOptions};
use belay_catalog::notices::Notice;
use belay_history::outside;
use belay_history::restore::put_back::put_back;
use belay_history::restore::transition::{Transition, Writing};
use belay_history::sandbox::Sandbox;
use belay_history::view::Moment;
use belay_store::{Writer, encode};
use belay_tree::changes::walk_changes;
use belay_tree::diff::Diff;
use belay_tree::editor::Editor;
use belay_tree::files::Files;
use belay_tree::view::{FolderView, same_subtree};
use belay_undo::recovery::lock_settled;
use belay_undo::request::{Conflict, Kept};
use serde::Serialize;

use crate::checkpoint::save_changes;
use crate::layer::pending::{Search, is_still, on_host};
use crate::steps::beginning::Beginning;
use crate::steps::open::OpenStep;

const LISTED: usize = 5;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct HomeRequest {
    /// The paths to apply, as the container names them. With none, all changes but those in caches are applied.
    pub paths: Vec<TreePath>,
    /// Replace real files even if they have changed since the container changed them.
    pub overwrite: bool,
}

/// What an apply does, or has done.
#[derive(Clone, Serialize)]
pub struct HomePlan {
    pub sandbox: SandboxName,
    #[serde(skip)]
    pub request: HomeRequest,
    /// The step that has applied the changes. `None` in a preview, and if there was nothing to apply.
    pub step: Option<StepNumber>,
    /// The diff from the real home to what it becomes.
    pub changes: Diff,
    /// False if a chosen change is not applied.
    pub complete: bool,
    pub kept: Vec<Kept>,
    pub conflicts: Vec<Conflict>,
    /// The error for a program of the host that is using one of the files.
    #[serde(skip)]
    refusal: Option<Error>,
    /// The real paths that are replaced, relative to `/`.
    #[serde(skip)]
    tops: Vec<TreePath>,
    /// Snapshots of `/` that hold only those paths: as they are, and as they become.
    #[serde(skip)]
    sides: [Arc<FolderView>; 2],
}

/// The topmost paths in a container's home that differ from the real home, other than caches. Reads nothing there.
pub fn unapplied(sandbox: &Sandbox) -> Result<Vec<TreePath>> {
    let (search, home) = (
        Search::run(sandbox, Moment::Now, &[])?,
        sandbox.backend.container().map(|own| own.home().clone()).unwrap_or_default(),
    );
    Ok(search
        .pending
        .iter()
        .map(|own| home.below(&own.path))
        .chain(search.kept.into_iter().map(|kept| kept.path))
        .collect())
}

/// Says what [`apply`] would do. Changes nothing in the real home.
pub fn plan(sandbox: &Sandbox, request: &HomeRequest) -> Result<HomePlan> {
    make_plan(sandbox, request, |paths| outside::look(sandbox, paths))
}

/// Applies the changes, unless they differ from those that were `shown`.
pub fn apply(sandbox: &Sandbox, request: &HomeRequest, shown: Option<&HomePlan>) -> Result<HomePlan> {
    let (engine, _lease) = (&sandbox.engine, sandbox.engine.store.lease(&*sandbox.engine.reporter)?);
    let mut plan = make_plan(sandbox, request, |paths| {
        FolderView::of_outside(&engine.store, outside::save(sandbox, paths)?)
    })?;
    if shown.is_some_and(|shown| shown.fingerprint() != plan.fingerprint()) {
        return Err(Error::new(
            ErrorKind::PlanChanged,
            "nothing was changed, since the files have moved on and the plan is another now",
        )
        .with_hint("look at the new plan, and confirm again"));
    }
    plan.obstacle().map_or(Ok(()), Err)?;
    if plan.tops.is_empty() {
        return Ok(plan);
    }
    let writer = Writer::for_guard(&engine.store, &*engine.reporter)?;
    let (before, after) = (plan.sides[0].save(&writer)?, plan.sides[1].save(&writer)?);
    writer.commit(|_, _| Ok(()))?;
    let begun =
        Outside { paths: plan.tops.clone(), before, after: None, is_everything: true, is_apply: true };
    let line =
        ["belay apply".to_owned()].into_iter().chain(request.paths.iter().map(|path| quote(path.as_bytes())));
    let (line, judged) = (
        Vec::from_iter(line).join(" "),
        (Risk::UNKNOWN, Targets { is_complete: true, ..Targets::default() }),
    );
    let step = OpenStep::begin(
        sandbox,
        &Beginning { outside: Some(&begun), ..Beginning::new(sandbox, "apply", &line, &judged) },
    )?;
    match step.span.in_scope(|| write(sandbox, &plan, Outside { after: Some(after), ..begun })) {
        Ok(missed) => plan.kept.extend(missed),
        Err(error) => return Err(step.abandon(error)),
    }
    (plan.step, plan.complete) = (Some(step.step().step), plan.kept.is_empty());
    step.end(Some(0), true).map(|_| plan)
}

/// Writes the real home, and returns what could not be written. If this is killed, the next command completes it.
fn write(sandbox: &Sandbox, plan: &HomePlan, outside: Outside) -> Result<Vec<Kept>> {
    let locked = lock_settled(sandbox)?;
    let head = locked.head_number()?;
    let wanted = HeadMove {
        target: head,
        kind: MoveKind::Restore {
            paths: Vec::from_iter(plan.tops.iter().map(|path| TreePath::machine_root().below(path))),
            from: head,
        },
        actor: sandbox.engine.host.actor.clone(),
        options: RewindOptions { exact_times: true, ..RewindOptions::default() },
        trace_id: None,
        notice: Notice { text: String::new(), target: None, sessions: BTreeSet::new() },
        steps: Vec::new(),
        kept: Vec::new(),
        rejects: None,
        partial: Some(Partial { base: head, planned: head, outside: Some(outside), has_disk: false }),
        spares_host_edits: None,
        ends: Vec::new(),
    };
    let outcome = put_back(&locked, &wanted, head, plan.transitions(sandbox)?, || Ok(()))?;
    locked.write(|rows| rows.set_journal(None))?;
    outcome.warnings.iter().for_each(|warning| sandbox.engine.reporter.notice(warning));
    Ok(outcome.left_alone.into_iter().map(|left| Kept::new(left.path, left.reason)).collect())
}

/// `read` gives the real files at the paths that it is given.
fn make_plan(
    sandbox: &Sandbox,
    request: &HomeRequest,
    read: impl Fn(&[TreePath]) -> Result<FolderView>,
) -> Result<HomePlan> {
    let (sandbox, engine) = (&sandbox.current()?, &sandbox.engine);
    let head = sandbox
        .backend
        .container()
        .map(|_| save_changes(sandbox))
        .transpose()?
        .map_or(Moment::Now, |saved| Moment::Checkpoint(saved.id.number()));
    let Search { view: layer, pending, kept, .. } = Search::run(sandbox, head, &request.paths)?;
    let container = sandbox.backend.container().ok_or_else(|| Error::usage("this is for containers"))?;
    // For a path whose directories the real home lacks, the topmost of those is what gets created.
    let top = |path: &TreePath| {
        let is_missing = |above: &TreePath| {
            !container.real_home().join(above.relative()).symlink_metadata().is_ok_and(|own| own.is_dir())
        };
        on_host(
            container,
            &path.ancestors().skip(1).filter(is_missing).last().unwrap_or_else(|| path.clone()),
        )
    };
    let live =
        Arc::new(read(&Vec::from_iter(BTreeSet::from_iter(pending.iter().map(|own| top(&own.path)))))?);
    // The merged directories exist only in memory, so the real home's view needs them too.
    layer.save(&*live.unsaved)?;
    let (mut editor, mut conflicts, mut tops) = (Editor::new(Arc::clone(&live)), Vec::new(), BTreeSet::new());
    for own in pending {
        let (path, top) = (on_host(container, &own.path), top(&own.path));
        let real = live.entry(&path)?;
        if is_still(&live, real.as_ref(), own.wanted.as_ref())? {
            continue;
        }
        let is_expected = own.expected.iter().try_fold(false, |any, known| {
            Ok::<_, Error>(any || is_still(&live, real.as_ref(), known.as_ref())?)
        })?;
        if !is_expected || (top != path && live.entry(&top)?.is_some()) {
            let reason = match (&real, &own.expected[0]) {
                (None, Some(_)) => "the real one has been deleted since",
                (Some(_), None) => "the real home has one of its own by now",
                _ => "the real one has changed since",
            };
            conflicts.push(Conflict {
                path: container.home().below(&own.path),
                reason: reason.to_owned(),
                steps: Vec::new(),
            });
        }
        editor.set(&path, own.wanted, &layer)?;
        tops.insert(top);
    }
    let sides = [live, Arc::new(editor.finish(true)?)];
    let files = sides.clone().map(|tree| Files { tree, root: TreePath::machine_root() });
    let changes = walk_changes(&files[0], &files[1], &same_subtree, &*engine.reporter)?;
    let changes = Diff::new(
        ["the real home".to_owned(), sandbox.name.to_string()],
        files,
        changes,
        &engine.store,
        &*engine.reporter,
    )?;
    let complete = kept.is_empty() && (conflicts.is_empty() || request.overwrite);
    let (name, request, tops) = (sandbox.name.clone(), request.clone(), Vec::from_iter(tops));
    let mut plan = HomePlan {
        sandbox: name,
        request,
        step: None,
        changes,
        complete,
        kept,
        conflicts,
        refusal: None,
        tops,
        sides,
    };
    for transition in plan.transitions(sandbox)? {
        let writing = Writing::plan(engine, &transition, (&RewindOptions::default(), &[]), &mut Vec::new())?;
        plan.refusal = plan.refusal.or(writing
            .and_then(|writing| writing.in_use.refusal())
            .map(|error| error.with_hint("stop it first")));
    }
    Ok(plan)
}

impl HomePlan {
    pub fn is_empty(&self) -> bool {
        self.tops.is_empty()
    }

    /// The error that applying this plan would fail with, if any.
    pub fn obstacle(&self) -> Option<Error> {
        let conflict = (!self.conflicts.is_empty() && !self.request.overwrite).then(|| {
            let message = format!(
                "nothing was changed, since the real home has moved on: {}",
                first_few(&self.conflicts, LISTED)
            );
            Error::new(ErrorKind::Conflict, message).with_flag_hint(
                "name only the other paths, or replace these too with --overwrite",
                "overwrite them, or apply the other files one by one",
            )
        });
        conflict.or_else(|| self.refusal.clone())
    }

    fn transitions(&self, sandbox: &Sandbox) -> Result<Vec<Transition>> {
        Transition::outside(&sandbox.engine, &self.tops, self.sides.each_ref(), &[])
    }

    fn fingerprint(&self) -> Vec<u8> {
        let content = |view: &FolderView, path| {
            view.entry(path).ok().flatten().map(|own| match own.body {
                belay_tree::snapshot::Body::Dir { shape, .. } => encode(&shape),
                body => encode(&body),
            })
        };
        encode(&Vec::from_iter(
            self.tops.iter().map(|path| (path, self.sides.each_ref().map(|side| content(side, path)))),
        ))
    }
}
