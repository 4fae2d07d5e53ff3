use belay_engine::{Checkpoint, Error, ErrorKind, Preview, Result, RewindOptions, Sandbox, Undo};
use belay_themes::Role;
use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::Session;
use super::args::Travel;
use crate::view::{Row, preview};

enum Goal {
    Rewind(Checkpoint),
    Undo(Undo),
    Redo(Checkpoint),
}

pub(super) fn rewind(session: &Session, name: &str, to: Option<&str>, how: &Travel) -> Result<()> {
    let sandbox = session.open(name)?;
    let target =
        to.map_or_else(|| sandbox.default_target(), |to| sandbox.resolve(to, &TimeZone::system()))?;
    travel(session, &sandbox, &Goal::Rewind(target), how)
}

pub(super) fn undo(session: &Session, name: &str, how: &Travel) -> Result<()> {
    let sandbox = session.open(name)?;
    if name == "."
        && let Some(other) = session.engine.busier_than(&sandbox)?
    {
        let (own, other) = (sandbox.name(), other.name());
        return Err(Error::new(
            ErrorKind::Usage,
            format!("{own} and {other} both have this folder, and the last command ran in {other}"),
        )
        .with_hint(format!("name one, as in `belay undo {other}`")));
    }
    travel(session, &sandbox, &Goal::Undo(sandbox.undo_target()?), how)
}

pub(super) fn redo(session: &Session, name: &str, how: &Travel) -> Result<()> {
    let sandbox = session.open(name)?;
    travel(session, &sandbox, &Goal::Redo(sandbox.redo_target()?), how)
}

fn travel(session: &Session, sandbox: &Sandbox, goal: &Goal, how: &Travel) -> Result<()> {
    let (console, palette) = (&session.console, &session.console.palette);
    let mut options = RewindOptions::default();
    options.note.clone_from(&how.note);
    options.keep_mounts = how.keep_mounts;
    options.discard = super::paths_in(sandbox, &how.discard)?;
    (options.keep_git, options.exact_times, options.force, options.boot) =
        (how.keep_git, how.exact_times, how.force, how.boot);

    let (name, now) = (sandbox.name(), Timestamp::now());
    let to = |verb: &str, target: &Checkpoint| {
        (target.clone(), Row::plain(format!("{verb} {name} to ")).then(preview::target(target, now, palette)))
    };
    let (target, heading) = match goal {
        Goal::Rewind(target) => to("Rewind", target),
        Goal::Redo(target) => to("Return", target),
        Goal::Undo(Undo { command, .. }) => {
            let line = Row::of(&command.line, palette[Role::Accent]).clip(console.columns() / 2);
            (
                sandbox.checkpoint_at(command.before)?,
                Row::plain("Take back ").then(line).text(format!(" in {name}")),
            )
        }
    };
    let look_ahead = || match goal {
        Goal::Undo(undo) => sandbox.preview_undo(undo, &options),
        _ => sandbox.preview(target.id.number(), &options),
    };
    let describe = |preview: Result<&Preview, &Error>, end: &str| {
        let heading = heading.clone().text(end);
        // A sandbox too broken to read is just the one that needs a rewind.
        let mut effects = preview.map_or_else(
            |error| vec![Row::of(format!("no preview: {error}"), palette[Role::Warning])],
            |preview| preview::effects(preview, console.columns().saturating_sub(2), palette),
        );
        effects.extend(
            options
                .discard
                .iter()
                .map(|path| Row::of(format!("{path} is not saved, and is lost"), palette[Role::Error])),
        );
        effects.push(Row::plain("the current state is saved first"));
        std::iter::once(heading)
            .chain(effects.into_iter().map(|row| Row::plain("  ").then(row)))
            .collect::<Vec<_>>()
    };
    let with_command = |mut result: serde_json::Value| {
        if let Goal::Undo(Undo { command, .. }) = goal {
            result["command"] = command.line.clone().into();
        }
        result
    };
    if how.dry_run {
        let preview = look_ahead()?;
        let result = with_command(
            serde_json::json!({"sandbox": sandbox.name(), "to": target.id, "saved": null, "duration_ms": 0, "preview": preview}),
        );
        console.result(&result, || describe(Ok(&preview), ":").into_iter().for_each(|row| console.line(row)));
        return Ok(());
    }
    let action = format!("take {} to {}", sandbox.name(), target.id);
    console.confirm(how.consent, &action, || describe(look_ahead().as_ref(), "?"))?;

    let moved = match goal {
        Goal::Rewind(_) => sandbox.rewind(target.id.number(), &options),
        Goal::Undo(undo) => sandbox.undo(undo, &options),
        Goal::Redo(_) => sandbox.redo(&options),
    }?;
    session.warn_of(&moved);
    console.result(&with_command(serde_json::json!(moved)), || {
        console.say(match goal {
            Goal::Undo(undo) => preview::undone(&moved, &undo.command),
            _ => preview::moved(&moved, moved.resumed.then_some(target.created_at)),
        });
        console.aside(match goal {
            Goal::Redo(_) => {
                format!("changed your mind? `belay rewind {name} --to {}`", moved.saved.number())
            }
            _ => format!("changed your mind? `belay redo {name}`"),
        });
    });
    Ok(())
}
