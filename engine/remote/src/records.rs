//! A sandbox's history as records, which archives and remotes share.

use std::collections::HashSet;

use belay_backends::kinds::Spec;
use belay_base::error::{Context, Error, Result};
use belay_catalog::archive::Counters;
use belay_catalog::checkpoints::Cause;
use belay_catalog::kinship::{Attempt, Identity};
use belay_catalog::log::ExportedLogHead;
use belay_catalog::retention::Retention;
use belay_engine::checkpoint::save_as_it_is;
use belay_history::draft::Draft;
use belay_history::sandbox::Sandbox;
use belay_history::state::State;
use belay_store::{Live, Store};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The kinds of record, in the order in which they come. All but objects are JSON.
#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
pub(crate) enum Kind {
    Header = 1,
    Row,
    Span,
    Object,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    pub kind: Kind,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
}

/// The first record.
#[derive(Serialize, Deserialize)]
pub(crate) struct Header {
    pub name: String,
    pub spec: Spec,
    #[serde(flatten)]
    pub counters: Counters,
    pub retention: Retention,
    pub log: ExportedLogHead,
    /// Archives of format 1 have none.
    #[serde(default = "Identity::random")]
    pub identity: Identity,
    pub attempt: Option<Attempt>,
}

/// What [`write`] has given out.
pub(crate) struct Written {
    pub header: Header,
    pub states: Vec<State>,
    /// The number of the log's last entry that records a removal.
    pub last_removal: u32,
}

impl Record {
    pub(crate) fn of(kind: Kind, value: &impl Serialize) -> Result<Self> {
        Ok(Self { kind, bytes: serde_json::to_vec(value).doing("write a record")? })
    }

    pub(crate) fn json<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.bytes)
            .map_err(|error| Error::archive(format_args!("a record does not decode: {error}")))
    }
}

impl Written {
    /// The objects that the records refer to.
    pub(crate) fn objects(&self, store: &Store) -> Result<Live> {
        let mut live = Live::default();
        self.states.iter().try_for_each(|state| state.mark(store, &mut live))?;
        self.header.spec.backend().mark(store, &mut live).map(|()| live)
    }
}

/// Takes a checkpoint, so that the live state travels too. `verb` completes "what came after head is not".
pub(crate) fn save_first(sandbox: &Sandbox, verb: &str) -> Result<()> {
    let engine = &sandbox.engine;
    if let Err(error) = save_as_it_is(sandbox, &Draft::new(Cause::Command, &engine.host.actor)) {
        engine.reporter.check_cancelled()?;
        // Go on anyway: a broken sandbox or a full store may be the very reason for taking the history elsewhere.
        engine.reporter.notice(&format!("what came after head is not {verb}: {error}"));
    }
    Ok(())
}

/// Gives each of the sandbox's records to `take`. The header and the rows are of one read transaction.
pub(crate) fn write(
    sandbox: &Sandbox,
    with_memory: bool,
    mut take: impl FnMut(Record) -> Result<()>,
) -> Result<Written> {
    let (mut spec, retention) = (Spec::of(sandbox)?, sandbox.retention()?);
    spec.drop_secrets();
    if !with_memory {
        spec.drop_memory();
    }
    let written = sandbox.engine.store.read(|db| {
        let rows = sandbox.rows(db);
        let header = Header {
            name: sandbox.name.to_string(),
            spec,
            counters: rows.counters()?,
            retention,
            log: ExportedLogHead::read(db, sandbox.id)?,
            identity: rows.identity()?,
            attempt: rows.attempt()?,
        };
        take(Record::of(Kind::Header, &header)?)?;
        let mut states = Vec::new();
        rows.export_rows(|mut row| {
            if let Some((_, text)) = row.state() {
                let state = sandbox.backend.read_state(text)?.for_archive(with_memory);
                *text = state.to_json();
                states.push(state);
            }
            sandbox.engine.reporter.check_cancelled().and_then(|()| take(Record::of(Kind::Row, &row)?))
        })?;
        Ok(Written { header, states, last_removal: rows.last_removal()? })
    })?;
    // A look for changes that finds none leaves a trace, and each push begins with such a look.
    let timeline = sandbox.timeline()?;
    let saved = HashSet::<&String>::from_iter(timeline.checkpoints.iter().flat_map(|own| &own.trace_id));
    for trace in
        sandbox.traces()?.iter().filter(|trace| trace.name != "checkpoint" || saved.contains(&trace.trace_id))
    {
        let spans = sandbox.engine.with_spans(|spans| spans.trace(&trace.trace_id))?;
        spans.iter().try_for_each(|span| take(Record::of(Kind::Span, span)?))?;
    }
    Ok(written)
}
