//! Formats each version of a path as one row, and the author of a line.

use belay_base::ids::CheckpointNumber;
use belay_base::path::TreePath;
use belay_catalog::checkpoints::Cause;
use belay_engine::file_history::{Author, Version};
use belay_history::view::Moment;
use belay_themes::{Palette, Role};
use belay_tree::changes::Change;
use belay_tree::files::FileKind;
use jiff::SignedDuration;
use jiff::tz::TimeZone;

use super::Row;
use super::words::{actor, one_line, size};

/// Returns a version's time, kind of change, size and author. The time can be used as a REF.
pub fn cells(version: &Version, asked: &TreePath, zone: &TimeZone, palette: &Palette) -> [Row; 4] {
    let change = match (version.change, &version.old_path) {
        (_, Some(old)) => Row::of(format!("{old} → {}", version.path), palette[Role::Renamed]),
        (Change::Added, _) => Row::of("added", palette[Role::Added]),
        (Change::Removed, _) => Row::of("removed", palette[Role::Removed]),
        (Change::Metadata, _) => Row::of("mode or owner", palette[Role::Changed]),
        _ => Row::of("modified", palette[Role::Changed]),
    };
    let dim = |text: &str| Row::of(text, palette[Role::Dim]);
    let maker = match (version.actor.as_deref().map(actor), &version.command, version.cause) {
        (None, ..) => dim("a step that was thinned out; see the log"),
        (Some(who), Some(line), _) => {
            dim(&format!("step {}, {who} $ ", version.step.unwrap_or_default())).text(one_line(line))
        }
        (.., Cause::Create) => dim("there from the start"),
        (Some(who), _, Cause::Undo) => dim(&format!("an undo by {who}")),
        (Some(who), _, Cause::Restore) => dim(&format!("a restore by {who}")),
        _ => dim("outside edit"),
    };
    let is_elsewhere = version.old_path.is_none() && version.path != *asked;
    let change =
        change.then(dim(&if is_elsewhere { format!(" as {}", version.path) } else { String::new() }));
    let bytes = version.size.filter(|_| version.kind == FileKind::File).map(size).unwrap_or_default();
    // Round up to the millisecond, so that the time, used as a REF, is not earlier than its own checkpoint.
    let time =
        zone.to_datetime(version.time + SignedDuration::from_micros(999)).strftime("%F %T%.3f").to_string();
    [dim(&time), change, Row::plain(format!("{bytes:>9}")), maker]
}

/// Says who wrote a line: the step, the actor, and the prompt or else the command.
pub fn author(author: &Author, palette: &Palette) -> Row {
    let Some(step) = author.step else {
        let text = match author.actor.as_deref() {
            Some("human") => "outside edit",
            Some(other) => other,
            None if author.at == Moment::Checkpoint(CheckpointNumber::FIRST) => "from the start",
            None => "thinned out",
        };
        return Row::of(text, palette[Role::Dim]);
    };
    let cause = author.run.as_ref().map(|run| &run.prompt).or(author.command.as_ref());
    Row::of(format!("#{step} "), palette[Role::Focus])
        .and(format!("{} ", actor(author.actor.as_deref().unwrap_or_default())), palette[Role::Dim])
        .and(cause.map(|text| one_line(text)).unwrap_or_default(), palette[Role::Renamed])
}
