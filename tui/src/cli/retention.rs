//! The commands that remove history: `prune`, `checkpoint rm`, `forget`, and `sandbox retain`.

use belay_backends::info::info;
use belay_base::error::Result;
use belay_engine::forget::checkpoints_with;
use belay_history::sandbox::Sandbox;
use belay_history::thinning::prune::{Pruning, check_removable, plan_pruning, remove_checkpoint};
use belay_themes::Role;
use belay_view::words::{age, count, size};
use belay_view::{Row, preview, words};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde_json::json;

use super::Session;
use super::args::{Consent, Paths, Prune, Retain};

const FOR_GOOD: &str = "  this cannot be undone";

pub(super) fn prune(session: &Session, prune: &Prune) -> Result<()> {
    let (console, only) =
        (&session.console, prune.name.as_deref().map(|name| session.open(name)).transpose()?);
    let mut plans = plan_pruning(&session.engine)?;
    plans.retain(|plan| only.as_ref().is_none_or(|only| only.is(&plan.sandbox)));
    let rows = |plans: &[Pruning]| plans.iter().filter_map(describe).collect::<Vec<_>>();
    let total = |plans: &[Pruning]| plans.iter().map(|plan| plan.removed.len()).sum::<usize>();
    let mut freed = 0;
    if !prune.dry_run {
        if total(&plans) > 0 {
            let what = count(total(&plans), "checkpoint");
            console.confirm(prune.consent, &format!("remove {what}"), || {
                [vec![Row::plain(format!("Remove {what}?"))], rows(&plans), vec![Row::plain(FOR_GOOD)]]
                    .concat()
            })?;
        }
        ((), freed) =
            session.freeing(|| belay_history::thinning::prune::prune(&session.engine, &mut plans))?;
    }
    let removed: Vec<_> =
        plans.iter().flat_map(|plan| &plan.removed).map(|checkpoint| &checkpoint.id).collect();
    let kept: usize = plans.iter().map(|plan| plan.kept).sum();
    console.result(
        &json!({"removed": removed, "kept": kept, "freed_bytes": freed, "dry_run": prune.dry_run}),
        || {
            console.say(match (count(removed.len(), "checkpoint"), prune.dry_run) {
                (_, true) if removed.is_empty() => "every checkpoint is kept".to_owned(),
                (what, true) => format!("would remove {what}"),
                (what, false) => format!("removed {what}, which freed {}", size(freed)),
            });
            rows(&plans).into_iter().for_each(|row| console.line(row));
        },
    );
    Ok(())
}

fn describe(plan: &Pruning) -> Option<Row> {
    let [oldest, newest] =
        [plan.removed.first()?, plan.removed.last()?].map(|one| age(one.created_at, Timestamp::now()));
    let room = if plan.for_room > 0 {
        format!(", {} of them for want of room", plan.for_room)
    } else {
        String::new()
    };
    Some(Row::plain(format!(
        "  {}: {} from {oldest} to {newest} ago{room}; keeps {}",
        plan.sandbox.name(),
        plan.removed.len(),
        plan.kept
    )))
}

pub(super) fn remove(session: &Session, sandbox: &Sandbox, reference: &str, consent: Consent) -> Result<()> {
    let console = &session.console;
    let checkpoint = sandbox.resolve(reference, &TimeZone::system())?;
    let id = &checkpoint.id;
    check_removable(sandbox, id.number())?;
    console.confirm(consent, &format!("remove {id}"), || {
        let question =
            Row::plain("Remove ").then(preview::target(&checkpoint, Timestamp::now(), &console.palette));
        vec![
            question.text("?"),
            Row::plain("  the commands that began or ended there leave the timeline, and stay in the log"),
            Row::plain(FOR_GOOD),
        ]
    })?;
    let ((), freed) = session.freeing(|| remove_checkpoint(sandbox, id.number()))?;
    console.result(&json!({"id": id, "removed": true, "freed_bytes": freed}), || {
        console.say(format!("{id} is removed, which freed {}", size(freed)))
    });
    Ok(())
}

pub(super) fn forget(session: &Session, what: &Paths, consent: Consent) -> Result<()> {
    let (of, operands) = session.split(&what.operands, usize::MAX)?;
    let (console, paths, sandbox) = (&session.console, operands.paths(&of)?, of.sandbox);
    let (named, name) = (preview::paths(&paths), sandbox.name());
    if !consent.yes {
        let question = format!(
            "Erase {named} from {} of {name}?",
            count(checkpoints_with(&sandbox, &paths)?, "checkpoint")
        );
        console.confirm(consent, &format!("erase {named}"), || {
            vec![Row::plain(question), Row::plain(FOR_GOOD)]
        })?;
    }
    let (forgotten, freed) = session.freeing(|| belay_engine::forget::forget(&sandbox, &paths))?;
    forgotten.warnings.iter().for_each(|warning| console.warn(warning));
    let mut result = json!(forgotten);
    (result["sandbox"], result["freed_bytes"]) = (json!(name), json!(freed));
    console.result(&result, || {
        console.say(format!(
            "erased {named} from {}, which freed {}",
            count(forgotten.checkpoints, "checkpoint"),
            size(freed)
        ))
    });
    Ok(())
}

pub(super) fn retain(session: &Session, wanted: &Retain) -> Result<()> {
    let (console, sandbox) = (&session.console, session.find(&wanted.sandbox.name)?);
    let (before, mut retention) = sandbox.retention().map(|own| (own, own))?;
    for (setting, given) in [
        (&mut retention.all_hours, wanted.all_hours),
        (&mut retention.hourly_days, wanted.hourly_days),
        (&mut retention.daily_days, wanted.daily_days),
        (&mut retention.last, wanted.last),
        (&mut retention.guard_days, wanted.guard_days),
        (&mut retention.run_days, wanted.run_days),
    ] {
        *setting = given.unwrap_or(*setting);
    }
    if retention != before {
        sandbox.set_retention(retention)?;
    }
    console.result(&info(&sandbox)?, || {
        let name = sandbox.name();
        console.say(format!("{name} keeps {}", words::retention(retention)));
        let (guards, runs) =
            (count(retention.guard_days as usize, "day"), count(retention.run_days as usize, "day"));
        console.aside(format!(
            "states before rewinds and around destructive commands for {guards}, and agents' steps for {runs}"
        ));
        if retention != before {
            let hint = format!("  `belay prune {name} --dry-run` shows what the next thinning removes");
            console.line(Row::of(hint, console.palette[Role::Warning]));
        }
    });
    Ok(())
}
