//! `belay checkpoint`: takes, lists, labels and removes checkpoints.

use belay_base::error::Result;
use belay_catalog::checkpoints::Checkpoint;
use belay_themes::Role;
use belay_view::words::{age, size};
use belay_view::{Row, preview};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::Session;
use super::args::CheckpointCommand;

pub(super) fn take(session: &Session, name: &str, label: Option<&str>) -> Result<()> {
    let console = &session.console;
    let checkpoint = belay_engine::checkpoint::checkpoint(&session.find(name)?, label)?;
    checkpoint.warnings.iter().for_each(|warning| console.warn(warning));
    console.result(&checkpoint, || {
        console.say(preview::saved(&checkpoint));
        console.aside(format!("rewind with `belay rewind {}`", checkpoint.sandbox));
    });
    Ok(())
}

pub(super) fn run(session: &Session, command: CheckpointCommand) -> Result<()> {
    let console = &session.console;
    match command {
        CheckpointCommand::Ls(named) => {
            let checkpoints = session.open(&named.name)?.checkpoints()?;
            let row = |checkpoint: &Checkpoint| {
                [
                    Row::of(if checkpoint.head { "@" } else { "" }, console.palette[Role::Accent]),
                    Row::plain(checkpoint.id.to_string()),
                    Row::plain(
                        checkpoint
                            .parent
                            .as_ref()
                            .map(|parent| parent.number().to_string())
                            .unwrap_or_default(),
                    ),
                    Row::plain(format!("{} ago", age(checkpoint.created_at, Timestamp::now()))),
                    Row::plain(format!(
                        "{}{}",
                        checkpoint.cause,
                        if checkpoint.forced { " (forced)" } else { "" }
                    )),
                    Row::plain(&checkpoint.actor),
                    Row::plain(size(checkpoint.stored_bytes)),
                    Row::of(checkpoint.label.as_deref().unwrap_or(""), console.palette[Role::Accent]),
                ]
            };
            let headers = ["", "ID", "PARENT", "SAVED", "CAUSE", "ACTOR", "STORED", "LABEL"];
            console.result(&checkpoints, || console.table(headers, checkpoints.iter().map(row)));
        }
        CheckpointCommand::Rm { operands, consent } => {
            let (of, mut operands) = session.split(&operands, 1)?;
            super::retention::remove(session, &of.sandbox, &operands.text("REF")?, consent)?
        }
        CheckpointCommand::Label { operands } => {
            let (of, mut operands) = session.split(&operands, 2)?;
            let (sandbox, reference, text) = (of.sandbox, operands.text("REF")?, operands.text("TEXT")?);
            let checkpoint =
                sandbox.label(sandbox.resolve(&reference, &TimeZone::system())?.id.number(), &text)?;
            console.result(&checkpoint, || match &checkpoint.label {
                Some(label) => console.say(format!("{} is labelled \"{label}\"", checkpoint.id)),
                None => console.say(format!("{} has no label", checkpoint.id)),
            });
        }
    }
    Ok(())
}
