use belay_engine::{Checkpoint, Moved, Preview, Result, RewindOptions, Sandbox};
use belay_themes::Role;
use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::Session;
use super::args::Travel;
use crate::view::{Row, preview};

pub(super) fn rewind(session: &Session, name: &str, to: Option<&str>, how: &Travel) -> Result<()> {
    let sandbox = session.open(name)?;
    let target =
        to.map_or_else(|| sandbox.default_target(), |to| sandbox.resolve(to, &TimeZone::system()))?;
    let go = |options: &RewindOptions| sandbox.rewind(target.id.number(), options);
    travel(session, &sandbox, "Rewind", &target, how, go, |_| format!("belay redo {}", sandbox.name()))
}

pub(super) fn redo(session: &Session, name: &str, how: &Travel) -> Result<()> {
    let sandbox = session.open(name)?;
    let way_back = |moved: &Moved| format!("belay rewind {} --to {}", moved.sandbox, moved.saved.number());
    travel(
        session,
        &sandbox,
        "Return",
        &sandbox.redo_target()?,
        how,
        |options| sandbox.redo(options),
        way_back,
    )
}

fn travel(
    session: &Session,
    sandbox: &Sandbox,
    verb: &str,
    target: &Checkpoint,
    how: &Travel,
    go: impl FnOnce(&RewindOptions) -> Result<Moved>,
    way_back: impl FnOnce(&Moved) -> String,
) -> Result<()> {
    let (console, palette) = (&session.console, &session.console.palette);
    let mut options = RewindOptions::default();
    options.note.clone_from(&how.note);
    options.keep_mounts = how.keep_mounts;
    options.discard = how.discard.iter().map(|path| sandbox.path(path)).collect::<Result<_>>()?;
    (options.keep_git, options.exact_times, options.force, options.boot) =
        (how.keep_git, how.exact_times, how.force, how.boot);

    let describe = |preview: Result<&Preview, &belay_engine::Error>, end: &str| {
        let heading = Row::plain(format!("{verb} {} to ", sandbox.name()))
            .then(preview::target(target, Timestamp::now(), palette))
            .text(end);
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
    if how.dry_run {
        let preview = sandbox.preview(target.id.number(), &options)?;
        let result = serde_json::json!({"sandbox": sandbox.name(), "to": target.id, "saved": null, "duration_ms": 0, "preview": preview});
        console.result(&result, || describe(Ok(&preview), ":").into_iter().for_each(|row| console.line(row)));
        return Ok(());
    }
    let action = format!("take {} to {}", sandbox.name(), target.id);
    console.confirm(how.consent, &action, || {
        describe(sandbox.preview(target.id.number(), &options).as_ref(), "?")
    })?;

    let moved = go(&options)?;
    preview::left_alone(&moved.left_alone)
        .iter()
        .chain(&moved.warnings)
        .for_each(|warning| console.warn(warning));
    console.result(&moved, || {
        console.say(preview::moved(
            &moved,
            (sandbox.folder().is_none() && !how.boot).then_some(target.created_at),
        ));
        console.aside(format!("changed your mind? `{}`", way_back(&moved)));
    });
    Ok(())
}
