//! `belay check`.

use belay_base::error::Result;
use belay_base::names::CheckpointId;
use belay_engine::integrity::{Audit, Repair};
use belay_themes::Role;
use belay_view::Row;
use belay_view::words::count;
use serde_json::json;

use super::Session;
use super::console::Console;

/// Verifies the store, repairs it if `repairs` is set, and returns the exit code.
pub(super) fn run(session: &Session, repairs: bool) -> Result<u8> {
    let (console, found) = (&session.console, belay_engine::integrity::audit(&session.engine)?);
    if found.ok || !repairs {
        console.result(&found, || {
            show(console, &found);
            if !found.ok {
                console
                    .aside("put back any of those files that a backup has, then run `belay check --repair`");
            }
        });
        return Ok(u8::from(!found.ok));
    }
    let repair = belay_engine::integrity::repair::repair(&session.engine)?;
    // Print the repair's results first, because the second check may be interrupted.
    if !console.is_json() {
        show(console, &found);
        show_repair(console, &repair);
        console.flush();
    }
    let left = belay_engine::integrity::audit(&session.engine)?;
    let mut result = json!(left);
    (result["found"], result["repair"]) = (json!(found), json!(repair));
    console.result(&result, || {
        show(console, &left);
        if left.affected.iter().any(|id| session.find(id.sandbox().as_str()).is_ok_and(|own| own.capabilities().saves_system_files)) {
            console.aside("a machine's disk cannot be mended: `belay cp --at` copies what is undamaged, and `belay checkpoint rm` removes the rest");
        }
    });
    Ok(u8::from(!left.ok))
}

fn show(console: &Console, audit: &Audit) {
    let palette = &console.palette;
    if audit.ok {
        let checked = format!("{}, {}", count(audit.checkpoints, "checkpoint"), count(audit.packs, "pack"));
        return console
            .line(Row::of("✓ ", palette[Role::Added]).text(format!("the store is intact: {checked}")));
    }
    audit
        .problems
        .iter()
        .for_each(|problem| console.line(Row::of(format!("✗ {}", problem.message), palette[Role::Error])));
    console.say(match audit.affected.len() {
        0 => "no checkpoint is affected".to_owned(),
        some => format!("affected, {some} of {}: {}", audit.checkpoints, ranges(audit.affected.iter())),
    });
}

fn show_repair(console: &Console, repair: &Repair) {
    console.say("");
    repair.set_aside.iter().for_each(|path| console.say(format!("salvaged a pack, and kept it as {path}")));
    for alike in repair.lost.chunk_by(|a, b| (&a.paths, a.memory) == (&b.paths, b.memory)) {
        let text = format!(
            "lost from {}: {}",
            ranges(alike.iter().map(|loss| &loss.checkpoint)),
            alike[0].in_words()
        );
        console.line(Row::of(text, console.palette[Role::Warning]));
    }
}

/// Lists the ids, with consecutive ones as a range: "app-ckpt-3 to app-ckpt-7, web-ckpt-1".
fn ranges<'a>(ids: impl Iterator<Item = &'a CheckpointId>) -> String {
    let ids = Vec::from_iter(ids);
    let runs = ids.chunk_by(|a, b| a.sandbox() == b.sandbox() && a.number().next() == b.number());
    let range = |run: &[&CheckpointId]| match run {
        [first, _, .., last] => format!("{first} to {last}"),
        few => Vec::from_iter(few.iter().map(ToString::to_string)).join(", "),
    };
    Vec::from_iter(runs.map(range)).join(", ")
}
