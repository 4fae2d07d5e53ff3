//! `rewind`, `undo`, `redo`, `restore` and `run reject`: each makes a request, shows its plan, and applies it.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use belay_agents::runs::find_run;
use belay_base::error::{Error, ErrorKind, Result};
use belay_base::words::first_few;
use belay_catalog::moves::{Choice, Only};
use belay_engine::lookup::busier_than;
use belay_environment as environment;
use belay_history::sandbox::Sandbox;
use belay_themes::Role;
use belay_undo::apply::{Applied, apply};
use belay_undo::plan::Plan;
use belay_undo::request::{Goal, Request};
use belay_view::{Row, outcome, preview};
use bstr::ByteSlice;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde_json::json;

use super::Session;
use super::args::{Conflicts, Consent, Reject, Restore, RewindFlags, Undo};
use super::operands::Addressed;

/// The exit code when some paths that should have been put back were not.
pub(super) const IN_PART: u8 = 3;

pub(super) fn rewind(session: &Session, name: &str, to: Option<&str>, how: &RewindFlags) -> Result<u8> {
    let of = session.address(name)?;
    let target =
        to.map_or_else(|| of.sandbox.default_target(), |to| of.sandbox.resolve(to, &TimeZone::system()))?;
    carry_out(
        session,
        &of.sandbox,
        &how.request(&of, Goal::Rewind(target.id.number()))?,
        how.dry_run,
        how.consent,
    )
}

pub(super) fn undo(session: &Session, undo: &Undo) -> Result<u8> {
    let of = session.address(&undo.sandbox.name)?;
    let goal = if undo.step.is_empty() { last_step(session, &of)? } else { Goal::Undo(undo.step.clone()) };
    let mut request = undo.how.request(&of, goal)?;
    request.choice = undo.conflicts.choice(&of)?;
    request.choice.only = undo.only.iter().map(|text| only(&of, text)).collect::<Result<_>>()?;
    request.choice.files_only = undo.files_only;
    carry_out(session, &of.sandbox, &request, undo.how.dry_run, undo.how.consent)
}

fn last_step(session: &Session, Addressed { sandbox, is_named }: &Addressed) -> Result<Goal> {
    if let Some(other) = (!is_named).then(|| busier_than(&session.engine, sandbox)).transpose()?.flatten() {
        let (own, other) = (sandbox.name(), other.name());
        return Err(Error::new(
            ErrorKind::Usage,
            format!("{own} and {other} both have this folder, and the last command ran in {other}"),
        )
        .with_hint(format!("name one, as in `belay undo {other}`")));
    }
    let worktree = environment::current_directory().ok().and_then(|here| sandbox.worktree_of(&here));
    Ok(Goal::UndoLast(worktree.filter(|root| !is_named || !root.is_root())))
}

/// Parses PATH or PATH:LINE. If a file exists whose name ends in a colon and a number, the whole text is a PATH.
fn only(of: &Addressed, text: &Path) -> Result<Only> {
    let split = text.as_os_str().as_bytes().rsplit_once_str(":").filter(|_| text.symlink_metadata().is_err());
    match split.and_then(|(path, line)| Some((path, line.to_str().ok()?.parse().ok()?))) {
        Some((path, line)) => Ok(Only {
            path: of.path_or_outside(std::ffi::OsStr::from_bytes(path).as_ref())?,
            line: Some(line),
        }),
        None => Ok(Only { path: of.path_or_outside(text)?, line: None }),
    }
}

pub(super) fn redo(session: &Session, name: &str, conflicts: &Conflicts, how: &RewindFlags) -> Result<u8> {
    let of = session.address(name)?;
    let mut request = how.request(&of, Goal::Redo)?;
    request.choice = conflicts.choice(&of)?;
    carry_out(session, &of.sandbox, &request, how.dry_run, how.consent)
}

pub(super) fn restore(session: &Session, restore: &Restore) -> Result<u8> {
    let (of, operands) = session.split(&restore.what.operands, usize::MAX)?;
    let (paths, from) = (operands.paths(&of)?, of.sandbox.resolve(&restore.from, &TimeZone::system())?);
    let mut request = Request::new(Goal::Restore { paths, from: from.id.number() });
    (request.options.exact_times, request.options.force) = (restore.exact_times, restore.force);
    carry_out(session, &of.sandbox, &request, restore.dry_run, restore.consent)
}

pub(super) fn reject(session: &Session, reject: &Reject) -> Result<u8> {
    let (sandbox, run) = match &reject.run {
        Some(id) => find_run(&session.engine, id)?,
        None => super::run::last(session)?,
    };
    let of = Addressed { sandbox, is_named: false };
    let mut request = Request::new(Goal::Reject(run.number));
    (request.options.note, request.options.force) = (reject.note.clone(), reject.force);
    request.choice = reject.conflicts.choice(&of)?;
    carry_out(session, &of.sandbox, &request, reject.dry_run, reject.consent)
}

impl RewindFlags {
    fn request(&self, of: &Addressed, goal: Goal) -> Result<Request> {
        let mut request = Request::new(goal);
        let options = &mut request.options;
        (options.note, options.discard) = (self.note.clone(), of.paths(&self.discard)?);
        (options.keep_mounts, options.keep_git) = (self.keep_mounts, self.keep_git);
        (options.exact_times, options.force, options.boot) = (self.exact_times, self.force, self.boot);
        Ok(request)
    }
}

impl Conflicts {
    fn choice(&self, of: &Addressed) -> Result<Choice> {
        let keep = self.keep.iter().map(|text| of.path_or_outside(text)).collect::<Result<_>>()?;
        Ok(Choice { keep, overwrite: self.overwrite, ..Choice::default() })
    }
}

/// Shows the plan of a dry run, or else confirms and applies the request. Returns the exit code.
pub(super) fn carry_out(
    session: &Session,
    sandbox: &Sandbox,
    request: &Request,
    is_dry_run: bool,
    consent: Consent,
) -> Result<u8> {
    let console = &session.console;
    if is_dry_run {
        let plan = belay_undo::plan::plan(sandbox, request)?;
        plan.preview.as_ref().map_err(Error::clone)?;
        console.result(&plan, || describe(session, &plan, ":").into_iter().for_each(|row| console.line(row)));
        return Ok(0);
    }
    let applied =
        if consent.yes { apply(sandbox, request, None) } else { ask_and_apply(session, sandbox, request) };
    match applied {
        Ok(applied) => report(session, sandbox, &applied),
        Err(error) if error.kind() == ErrorKind::Conflict && console.is_json() => {
            let (kept, conflicts) = belay_undo::plan::plan(sandbox, request)
                .map(|plan| (plan.kept, plan.conflicts))
                .unwrap_or_default();
            console.fail_with(&error, json!({"complete": false, "kept": kept, "conflicts": conflicts}));
            Ok(1)
        }
        Err(error) => Err(error),
    }
}

/// Shows the plan, asks, and applies it. Asks again whenever the plan changed while the user was deciding.
fn ask_and_apply(session: &Session, sandbox: &Sandbox, request: &Request) -> Result<Applied> {
    let mut request = request.clone();
    loop {
        let mut plan = belay_undo::plan::plan(sandbox, &request)?;
        plan.obstacle().map_or(Ok(()), Err)?;
        if plan.has_effect {
            let action = heading(session, &plan).to_string();
            let action = format!("{}{}", action[..1].to_lowercase(), &action[1..]);
            session.console.confirm(Consent { yes: false }, &action, || describe(session, &plan, "?"))?;
        }
        match apply(sandbox, &request, Some(&plan)) {
            Err(error) if error.kind() == ErrorKind::PlanChanged => session.console.warn(&error.to_string()),
            applied => return applied,
        }
        plan.pin();
        request = plan.request;
    }
}

fn heading(session: &Session, plan: &Plan) -> Row {
    let (palette, name) = (&session.console.palette, &plan.sandbox);
    let target = preview::target(&plan.target, Timestamp::now(), palette);
    let steps = preview::steps(&plan.steps, session.console.columns() / 2, palette);
    match &plan.request.goal {
        Goal::Rewind(_) => Row::plain(format!("Rewind {name} to ")).then(target),
        Goal::Undo(_) | Goal::UndoLast(_) => Row::plain("Take back ").then(steps).text(format!(" in {name}")),
        Goal::Reject(number) => Row::plain("Reject ").and(name.run(*number), palette[Role::Accent]),
        Goal::Restore { paths, .. } => {
            Row::plain(format!("Restore {} from ", preview::paths(paths))).then(target)
        }
        Goal::Lines(edit) => Row::plain(format!("Take back {}", edit.describe())),
        Goal::Merge(fork) => {
            Row::plain("Apply ").and(fork.name.as_str(), palette[Role::Accent]).text(format!(" to {name}"))
        }
        Goal::Redo if plan.is_rewind => Row::plain(format!("Return {name} to ")).then(target),
        Goal::Redo if plan.steps.is_empty() => {
            Row::plain(format!("Bring back what was last put back in {name}"))
        }
        Goal::Redo => Row::plain("Bring back ").then(steps).text(format!(" in {name}")),
    }
}

fn describe(session: &Session, plan: &Plan, end: &str) -> Vec<Row> {
    let columns = session.console.columns().saturating_sub(2);
    let mut effects = preview::of_plan(plan, columns, &session.console.palette);
    effects.extend(plan.has_effect.then(|| Row::plain("the current state is saved first")));
    let indented = effects.into_iter().map(|row| Row::plain("  ").then(row));
    std::iter::once(heading(session, plan).text(end)).chain(indented).collect()
}

fn report(session: &Session, sandbox: &Sandbox, applied: &Applied) -> Result<u8> {
    let (console, name) = (&session.console, sandbox.name());
    outcome::shortfall(applied)
        .into_iter()
        .for_each(|text| console.tell(Row::of(text, console.palette[Role::Error])));
    outcome::warnings(applied).iter().for_each(|text| console.warn(text));
    let resumed = applied
        .moved
        .as_ref()
        .filter(|moved| moved.resumed && matches!(applied.goal, Goal::Rewind(_) | Goal::Redo));
    let resumed_from =
        resumed.and_then(|moved| sandbox.checkpoint_at(moved.to.number()).ok()).map(|own| own.created_at);
    console.result(applied, || {
        console.say(outcome::summary(applied, resumed_from));
        outcome::details(applied).iter().for_each(|text| console.aside(text));
        applied.moved.iter().for_each(|moved| {
            console.aside(match applied.goal {
                Goal::Redo => {
                    format!("changed your mind? `belay rewind {name} --to {}`", moved.saved.number())
                }
                Goal::Merge(_) => format!(
                    "changed your mind? `belay undo {name} --step {}`",
                    first_few(applied.steps.iter().map(|own| own.step), 1)
                ),
                _ => format!("changed your mind? `belay redo {name}`"),
            });
        });
    });
    Ok(if applied.is_complete() { 0 } else { IN_PART })
}
