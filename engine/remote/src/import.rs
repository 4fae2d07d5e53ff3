//! Reads an archive as untrusted input.
//!
//! Objects are named by the hash of their content, so one cannot pose as another. Snapshots are rebuilt, and every
//! reference must lead to data from the archive itself.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use belay_backends::kinds::load_backend;
use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_base::ids::{CheckpointNumber, StepNumber};
use belay_base::names::SandboxName;
use belay_catalog::archive::{Inserter, Row, Version};
use belay_catalog::log::{Event, LogKind};
use belay_catalog::timeline::Timeline;
use belay_catalog::{Transaction, sandboxes};
use belay_directory::sanitize::Sanitizer;
use belay_engine::fork_folders::Copies;
use belay_history::garbage::collect_garbage;
use belay_history::sandbox::{Engine, Sandbox};
use belay_history::state::State;
use belay_store::{Live, Rewrite, Sink, Writer, private_directory};
use belay_tracing::Span;
use bytesize::ByteSize;
use serde_json::json;

use crate::format;
use crate::format::{Decoder, Kind};
use crate::header::Header;

const MAX_CHECKPOINTS: usize = 1_000_000;
const SPAN_BATCH: usize = 1000;

type States = HashMap<CheckpointNumber, State>;

struct Import<'a> {
    engine: &'a Engine,
    file: &'a File,
    header: Header,
    name: SandboxName,
    checksum: blake3::Hash,
    version: Version,
}

/// Creates a sandbox from an archive, by default under its original name. A machine is left stopped, with no
/// network access.
///
/// The files go to `directory`, which must be new or empty. By default a folder's files go to a directory in
/// `beside` that is named after the sandbox, and a machine's mounts are kept in the store.
pub fn import(
    engine: &Engine,
    archive: &Path,
    name: Option<SandboxName>,
    directory: Option<&Path>,
    beside: &Path,
) -> Result<Sandbox> {
    let action = format!("import {}", archive.display());
    if !archive.metadata().doing(&action)?.is_file() {
        return Err(Error::usage(format!("{} is not a file", archive.display()))
            .with_hint("give what `belay export` wrote"));
    }
    let file = File::open(archive).doing(&action)?;
    let run = || {
        let (checksum, version) = format::verify(&file, &*engine.reporter)?;
        let first = records(engine, &file)?.next()?.filter(|record| record.kind == Kind::Header);
        let mut header: Header = first.ok_or_else(|| Error::archive("it has no header"))?.json()?;
        let name = name.map_or_else(|| header.name.parse(), Ok)?;
        let is_free = engine.store.read(|db| sandboxes::check_name_is_free(db, &name));
        is_free.map_err(|error| error.with_hint("give another with --name"))?;
        let own = header.spec.backend().root().map(|_| beside.join(name.as_str()));
        header.spec.confine(engine)?;
        let copies = Copies::plan(engine, &header.spec, directory.map(Path::to_owned).or(own), Vec::new())?;
        Import { engine, file: &file, header, name, checksum, version }.run(copies).inspect_err(|_| {
            // Free what the failed import stored. If this fails too, the next garbage collection frees it.
            let _ = collect_garbage(
                &engine.with_reporter(Arc::new(belay_base::progress::Silent)),
                Rewrite::WhereWorthwhile,
            );
        })
    };
    run()
        .map_err(|error| match error.kind() {
            ErrorKind::Damaged => Error::archive("it has saved data that is not whole"),
            _ => error,
        })
        .map_err(|error| error.within(format_args!("cannot {action}")))
}

fn records<'a>(engine: &Engine, file: &'a File) -> Result<Decoder<'a>> {
    Decoder::new(file, engine.store.limits().max_bytes.min(engine.store.room()?))
}

impl Import<'_> {
    fn run(mut self, mut copies: Copies) -> Result<Sandbox> {
        let (engine, store) = (self.engine, &*self.engine.store);
        let _lease = store.lease(&*engine.reporter)?;
        let states = self.store_objects()?;
        let head =
            states.get(&self.header.counters.head).ok_or_else(|| Error::archive("it lacks its own head"))?;
        copies.make(&self.name, &mut self.header.spec, head)?;

        let mut records = records(engine, self.file)?;
        let (sandbox, mut next) = store.write(|db| self.insert_rows(db, &mut records, &states))?;
        copies.keep();
        private_directory(&sandbox.directory())?;
        let mut add_spans = || {
            let (mut batch, mut fresh) = (Vec::new(), HashSet::new());
            loop {
                let record = next.take().map_or_else(|| records.next(), |record| Ok(Some(record)))?;
                let span = record
                    .filter(|record| record.kind == Kind::Span)
                    .map(|record| record.json::<Span>())
                    .transpose()?;
                let is_last = span.is_none();
                batch.extend(span);
                if is_last || batch.len() >= SPAN_BATCH {
                    let names = [self.header.name.as_str(), self.name.as_str()];
                    engine.with_spans(|spans| spans.adopt(std::mem::take(&mut batch), names, &mut fresh))?;
                }
                if is_last {
                    return Ok::<_, Error>(());
                }
            }
        };
        add_spans()
            .unwrap_or_else(|error| engine.reporter.notice(&format!("some spans are not imported: {error}")));
        Ok(sandbox)
    }

    /// Stores the archive's objects. Returns the states of the checkpoints, with their snapshots sanitized.
    fn store_objects(&self) -> Result<States> {
        let (store, reporter) = (&*self.engine.store, &*self.engine.reporter);
        let (mut records, mut states, mut brought) =
            (records(self.engine, self.file)?, States::new(), HashMap::new());
        let writer = Writer::new(store, reporter)?;
        while let Some(record) = records.next()? {
            reporter.step("importing", brought.len() as u64, None)?;
            if record.kind == Kind::Object {
                brought.insert(writer.put(&record.bytes)?, record.bytes.len() as u64);
            } else if record.kind == Kind::Row
                && let Some((number, text)) = record.json::<Row>()?.state()
            {
                let state = self.header.spec.imported_state(text).filter(|_| states.len() < MAX_CHECKPOINTS);
                states.insert(
                    number,
                    state.ok_or_else(|| Error::archive("it has a checkpoint that cannot be"))?,
                );
            }
        }
        writer.commit(|_, _| Ok(()))?;

        let writer = Writer::new(store, reporter)?;
        let mut sanitizer = Sanitizer::new(store, &writer, reporter, &brought);
        for (number, state) in &mut states {
            let sound = state.snapshots().into_iter().map(|hash| sanitizer.snapshot(hash));
            let (snapshots, sizes): (Vec<_>, Vec<u64>) = sound.collect::<Result<_>>()?;
            *state = state.with_snapshots(&snapshots);
            let bytes = sizes.into_iter().fold(0, u64::saturating_add);
            if *number == self.header.counters.head && bytes > self.engine.store.room()? {
                let message =
                    format!("its files take {}, and the store's disk has no room for that", ByteSize(bytes));
                return Err(
                    Error::new(ErrorKind::StoreFull, message).with_hint("make room, or lower store.min_free")
                );
            }
        }
        if sanitizer.has_cleared_bits {
            reporter.notice("imported files have lost their set-user-id and set-group-id bits");
        }
        let built = sanitizer.built;
        writer.commit(|_, _| Ok(()))?;

        let mut live = Live::default();
        states.values().try_for_each(|state| state.mark(store, &mut live))?;
        self.header.spec.backend().mark(store, &mut live)?;
        if live.is_all(|hash| brought.contains_key(hash) || built.contains(hash)) {
            Ok(states)
        } else {
            Err(Error::archive("it has a reference to data that it lacks"))
        }
    }

    /// Inserts the sandbox and its rows. Returns the sandbox, and the first record after the rows.
    fn insert_rows(
        &self,
        db: &Transaction,
        records: &mut Decoder,
        states: &States,
    ) -> Result<(Sandbox, Option<format::Record>)> {
        let Header { spec, counters, retention, log, .. } = &self.header;
        let spec = spec.backend().to_json();
        let id = sandboxes::insert(db, &self.name, &spec)?;
        let mut inserter = Inserter::new(db, id, self.version);
        records.next()?;
        let next = loop {
            self.engine.reporter.check_cancelled()?;
            let mut row: Row = match records.next()? {
                Some(record) if record.kind == Kind::Row => record.json()?,
                next => break next,
            };
            if let Some((number, text)) = row.state() {
                let state =
                    states.get(&number).ok_or_else(|| Error::archive("it changed while it was read"))?;
                *text = state.to_json();
            }
            inserter.insert(row)?;
        };
        inserter.finish(counters, *retention)?;
        log.write(db, id)?;
        let sandbox = Sandbox {
            engine: self.engine.clone(),
            id,
            name: self.name.clone(),
            backend: load_backend(&spec)?,
        };
        let rows = sandbox.rows(db);
        let last_step = StepNumber(rows.counters()?.last_step.into());
        if !rows.timeline().is_ok_and(|timeline| {
            is_connected(&timeline, CheckpointNumber(counters.next_number.into()))
                && is_numbered(&timeline, last_step)
        }) {
            return Err(Error::archive("its timeline is not one tree"));
        }
        let details = json!({"from": self.header.name, "checksum": self.checksum.to_string()});
        let event = Event::new(LogKind::Import, &self.engine.host.actor, details);
        rows.log(Event { checkpoint: Some(counters.head), ..event })?;
        Ok((sandbox, next))
    }
}

fn is_connected(timeline: &Timeline, next_number: CheckpointNumber) -> bool {
    let mut known = HashSet::new();
    let is_tree = timeline.checkpoints.iter().all(|checkpoint| {
        let number = checkpoint.id.number();
        let is_rooted = checkpoint
            .parent
            .as_ref()
            .map_or(number == CheckpointNumber::FIRST, |parent| known.contains(&parent.number()));
        is_rooted && number < next_number && known.insert(number)
    });
    let steps = timeline.steps.iter().flat_map(|step| step.after.into_iter().chain([step.before]));
    let rewinds = timeline
        .rewinds
        .iter()
        .flat_map(|rewind| rewind.planned.into_iter().chain([rewind.saved, rewind.target]));
    is_tree
        && timeline.checkpoints.iter().any(|one| one.head)
        && steps.chain(rewinds).all(|number| known.contains(&number))
}

fn is_numbered(timeline: &Timeline, last_step: StepNumber) -> bool {
    let numbers = timeline.steps.iter().map(|step| step.step.0);
    [0].into_iter().chain(numbers).chain([last_step.0 + 1]).is_sorted_by(|a, b| a < b)
}
