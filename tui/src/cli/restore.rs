use belay_engine::{Result, RewindOptions};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::args::Restore;
use super::{Session, paths_in};
use crate::view::{Row, preview};

pub(super) fn run(session: &Session, restore: &Restore) -> Result<()> {
    let (console, palette, sandbox) =
        (&session.console, &session.console.palette, session.open(&restore.what.name)?);
    let (paths, from) =
        (paths_in(&sandbox, &restore.what.paths)?, sandbox.resolve(&restore.from, &TimeZone::system())?);
    let (name, number, what) = (sandbox.name(), from.id.number(), preview::paths(&paths));
    if restore.dry_run || !restore.consent.yes {
        let changes = sandbox.preview_restore(&paths, number)?;
        let describe = |end: &str| {
            let heading = Row::plain(format!("Restore {what} from ")).then(preview::target(
                &from,
                Timestamp::now(),
                palette,
            ));
            let mut effects = preview::restoring(&changes, console.columns().saturating_sub(2), palette);
            effects.push(Row::plain("the current state is saved first"));
            [heading.text(end)]
                .into_iter()
                .chain(effects.into_iter().map(|row| Row::plain("  ").then(row)))
                .collect::<Vec<_>>()
        };
        if restore.dry_run {
            let result = serde_json::json!({"sandbox": name, "from": from.id, "to": null, "saved": null, "files": changes});
            console.result(&result, || describe(":").into_iter().for_each(|row| console.line(row)));
            return Ok(());
        }
        console.confirm(restore.consent, &format!("restore {what}"), || describe("?"))?;
    }

    let mut options = RewindOptions::default();
    (options.exact_times, options.force) = (restore.exact_times, restore.force);
    let moved = sandbox.restore(&paths, number, &options)?;
    session.warn_of(&moved);
    let mut result = serde_json::json!(moved);
    result["from"] = serde_json::json!(from.id);
    console.result(&result, || {
        console.say(preview::restored(&moved, &paths, &from.id));
        console.aside(format!("changed your mind? `belay redo {name}`"));
    });
    Ok(())
}
