use belay_engine::{Context, LogEntry, Result, Sandbox};
use belay_themes::Role;

use super::Session;
use super::args::LogCommand;
use crate::view::{Row, log};

pub(super) fn list(session: &Session, name: &str, last: Option<u64>) -> Result<()> {
    let (console, entries) = (&session.console, read(&session.open(name)?, last)?);
    let zone = jiff::tz::TimeZone::system();
    console.result(&entries, || {
        entries.iter().for_each(|entry| console.line(log::row(entry, &zone, &console.palette)))
    });
    Ok(())
}

/// Returns the exit code.
pub(super) fn run(session: &Session, command: LogCommand) -> Result<u8> {
    let console = &session.console;
    match command {
        LogCommand::Verify { sandbox, head } => {
            let verdict = session.find(&sandbox.name)?.verify_log(head.as_deref())?;
            console.result(&verdict, || {
                console.line(log::verdict(&verdict, &console.palette));
                if verdict.ok {
                    console.line(Row::of("  head ", console.palette[Role::Dim]).text(&verdict.head));
                }
            });
            Ok(u8::from(!verdict.ok))
        }
        LogCommand::Export(named) if console.is_json() => list(session, &named.name, None).map(|()| 0),
        LogCommand::Export(named) => {
            let write = |entry: LogEntry| {
                console
                    .write(&[serde_json::to_vec(&entry).doing("write an entry")?, b"\n".to_vec()].concat());
                Ok(())
            };
            session.find(&named.name)?.read_log(u64::MAX, write).map(|()| 0)
        }
    }
}

fn read(sandbox: &Sandbox, last: Option<u64>) -> Result<Vec<LogEntry>> {
    let mut entries = Vec::new();
    sandbox.read_log(last.unwrap_or(u64::MAX), |entry| {
        entries.push(entry);
        Ok(())
    })?;
    Ok(entries)
}
