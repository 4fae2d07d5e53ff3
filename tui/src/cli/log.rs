//! `belay log`: lists, verifies and exports a sandbox's log.

use belay_base::error::{Context, Result};
use belay_catalog::log::LogEntry;
use belay_history::sandbox::Sandbox;
use belay_themes::Role;
use belay_view::{Row, log};
use serde::ser::{Error as _, Serialize, SerializeSeq, Serializer};

use super::Session;
use super::args::LogCommand;

/// The given number of last log entries. They are serialized as they are read, since a log can be larger than memory.
struct Entries<'a>(&'a Sandbox, u64);

impl Serialize for Entries<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (mut array, mut written) = (serializer.serialize_seq(None)?, Ok(()));
        let read = self.0.read_log(self.1, |entry| {
            if written.is_ok() {
                written = array.serialize_element(&entry);
            }
            Ok(())
        });
        written.and(read.map_err(S::Error::custom)).and_then(|()| array.end())
    }
}

pub(super) fn list(session: &Session, name: &str, last: Option<u64>) -> Result<()> {
    let (console, sandbox, last) = (&session.console, session.open(name)?, last.unwrap_or(u64::MAX));
    if console.is_json() {
        // Read the entries once first, so that an unreadable entry gives an error instead of half an array.
        sandbox.read_log(last, |_| Ok(()))?;
        console.result(&Entries(&sandbox, last), || ());
        return Ok(());
    }
    let zone = jiff::tz::TimeZone::system();
    sandbox.read_log(last, |entry| {
        console.line(log::row(&entry, &zone, &console.palette));
        Ok(())
    })
}

/// Runs `log verify` or `log export`, and returns the exit code.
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
