//! Makes a sandbox of an archive.

use std::collections::HashSet;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use belay_backends::kinds::load_backend;
use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_base::names::SandboxName;
use belay_catalog::archive::Version;
use belay_catalog::log::{Event, LogKind};
use belay_catalog::sandboxes;
use belay_engine::fork_folders::Copies;
use belay_history::garbage::collect_garbage;
use belay_history::sandbox::{Engine, Sandbox};
use belay_store::{Rewrite, Sink, Writer, private_directory};
use bytesize::ByteSize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::format::{self, Decoder};
use crate::intake::{self, Brought, States};
use crate::records::{Header, Kind, Record};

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
        let first = records(engine, &file)?.next().transpose()?.filter(|record| record.kind == Kind::Header);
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
    run().map_err(intake::blame_sender).map_err(|error| error.within(format_args!("cannot {action}")))
}

fn records<'a>(engine: &Engine, file: &'a File) -> Result<Decoder<'a>> {
    Decoder::new(file, engine.store.limits().max_bytes.min(engine.store.room()?))
}

/// The records of one kind, decoded. Reading ends where that kind does.
fn values<T: DeserializeOwned>(records: Decoder, kind: Kind) -> impl Iterator<Item = Result<T>> {
    let order = move |record: &Result<Record>| record.as_ref().map_or(kind, |record| record.kind);
    records
        .skip_while(move |record| order(record) < kind)
        .take_while(move |record| order(record) == kind)
        .map(|record| record?.json())
}

impl Import<'_> {
    fn run(mut self, mut copies: Copies) -> Result<Sandbox> {
        let (engine, store) = (self.engine, &*self.engine.store);
        let _lease = store.lease(&*engine.reporter)?;
        let states = self.store_objects()?;
        let head =
            states.get(&self.header.counters.head).ok_or_else(|| Error::archive("it lacks its own head"))?;
        copies.make(&self.name, &mut self.header.spec, head)?;

        let (rows, spec) =
            (values(records(engine, self.file)?, Kind::Row), self.header.spec.backend().to_json());
        let sandbox = store.write(|db| {
            let (id, backend) = (sandboxes::insert(db, &self.name, &spec)?, load_backend(&spec)?);
            let sandbox =
                Sandbox { engine: engine.clone(), id, name: self.name.clone(), backend, mirror: None };
            intake::insert_rows((db, &sandbox), (&self.header, self.version), rows, &states)?;
            let details = json!({"from": self.header.name, "checksum": self.checksum.to_string()});
            let event = Event::new(LogKind::Import, &engine.host.actor, details);
            sandbox.rows(db).log(Event { checkpoint: Some(self.header.counters.head), ..event })?;
            Ok(sandbox)
        })?;
        copies.keep();
        private_directory(&sandbox.directory())?;
        intake::add_spans(
            &sandbox,
            &self.header.name,
            values(records(engine, self.file)?, Kind::Span),
            HashSet::new(),
        );
        Ok(sandbox)
    }

    /// Stores the archive's objects. Returns the states of the checkpoints, with their snapshots sanitized.
    fn store_objects(&self) -> Result<States> {
        let (store, reporter) = (&*self.engine.store, &*self.engine.reporter);
        let (mut states, mut brought, writer) =
            (States::new(), Brought::new(), Writer::new(store, reporter)?);
        for record in records(self.engine, self.file)? {
            reporter.step("importing", brought.len() as u64, None)?;
            match record? {
                Record { kind: Kind::Object, bytes } => {
                    _ = brought.insert(writer.put(&bytes)?, bytes.len() as u64)
                }
                record if record.kind == Kind::Row => intake::note_state(&self.header, &record, &mut states)?,
                _ => {}
            }
        }
        writer.commit(|_, _| Ok(()))?;
        let bytes = intake::sanitize(self.engine, &self.header, &mut states, &brought)?;
        if bytes > store.room()? {
            let message =
                format!("its files take {}, and the store's disk has no room for that", ByteSize(bytes));
            return Err(
                Error::new(ErrorKind::StoreFull, message).with_hint("make room, or lower store.min_free")
            );
        }
        Ok(states)
    }
}
