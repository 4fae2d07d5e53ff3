//! `belay apply`: merges a fork into its origin, or copies a container's home to the real one, after a preview.

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::path::host_path;
use belay_catalog::moves::{Choice, Only};
use belay_engine::fork::way_home;
use belay_engine::real_home::{HomePlan, HomeRequest, apply, plan};
use belay_history::sandbox::Sandbox;
use belay_themes::Role;
use belay_undo::request::Request;
use belay_view::{Row, real_home};

use super::Session;
use super::args::Apply;
use super::undo::{IN_PART, carry_out};

pub(super) fn run(session: &Session, args: &Apply) -> Result<u8> {
    let (console, (of, operands)) = (&session.console, session.split(&args.operands, usize::MAX)?);
    let is_fork = of.sandbox.read(|rows| rows.origin())?.is_some();
    if !args.home && (is_fork || of.sandbox.backend.container().is_none()) {
        let only = of.paths(&operands.rest())?.into_iter().map(|path| Only { path, line: None }).collect();
        let choice =
            Choice { only, keep: of.paths(&args.keep)?, overwrite: args.overwrite, files_only: false };
        let (origin, goal) = way_home(&of.sandbox)?;
        return carry_out(
            session,
            &origin,
            &Request { choice, ..Request::new(goal) },
            args.dry_run,
            args.consent,
        );
    }
    of.sandbox.check_owned()?;
    if !args.keep.is_empty() {
        return Err(Error::usage("--keep is for a fork").with_hint("name the paths to apply instead"));
    }
    // With a NAME, paths start at the root of what can be applied, which is the home.
    let home = of
        .sandbox
        .backend
        .container()
        .filter(|_| of.is_named)
        .map_or("".as_ref(), |own| host_path(own.home().as_bytes()));
    let (sandbox, paths) =
        (&of.sandbox, of.paths(&Vec::from_iter(operands.rest().iter().map(|path| home.join(path))))?);
    let request = HomeRequest { paths, overwrite: args.overwrite };
    if args.dry_run {
        let plan = plan(sandbox, &request)?;
        console.result(&plan, || describe(session, &plan, ":").into_iter().for_each(|row| console.line(row)));
        return Ok(0);
    }
    let done = match ask_and_apply(session, sandbox, &request, args) {
        Err(error) if error.kind() == ErrorKind::Conflict && console.is_json() => {
            let (kept, conflicts) =
                plan(sandbox, &request).map(|plan| (plan.kept, plan.conflicts)).unwrap_or_default();
            console.fail_with(
                &error,
                serde_json::json!({"complete": false, "kept": kept, "conflicts": conflicts}),
            );
            return Ok(1);
        }
        done => done?,
    };
    real_home::shortfall(&done)
        .into_iter()
        .for_each(|text| console.tell(Row::of(text, console.palette[Role::Error])));
    console.result(&done, || {
        console.say(real_home::summary(&done));
        done.step.iter().for_each(|step| {
            console.aside(format!("changed your mind? `belay undo {} --step {step}`", done.sandbox))
        });
    });
    Ok(if done.complete { 0 } else { IN_PART })
}

/// Asks again whenever the plan changed while the user was deciding.
fn ask_and_apply(
    session: &Session,
    sandbox: &Sandbox,
    request: &HomeRequest,
    args: &Apply,
) -> Result<HomePlan> {
    if args.consent.yes {
        return apply(sandbox, request, None);
    }
    loop {
        let shown = plan(sandbox, request)?;
        shown.obstacle().map_or(Ok(()), Err)?;
        if !shown.is_empty() {
            session
                .console
                .confirm(args.consent, "change the real home", || describe(session, &shown, "?"))?;
        }
        match apply(sandbox, request, Some(&shown)) {
            Err(error) if error.kind() == ErrorKind::PlanChanged => session.console.warn(&error.to_string()),
            done => return done,
        }
    }
}

fn describe(session: &Session, plan: &HomePlan, end: &str) -> Vec<Row> {
    let effects =
        real_home::of_plan(plan, &session.console.palette).into_iter().map(|row| Row::plain("  ").then(row));
    std::iter::once(Row::plain(format!("Apply the changes in {} to the real home{end}", plan.sandbox)))
        .chain(effects)
        .collect()
}
