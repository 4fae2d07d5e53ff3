//! Writes an archive.

use std::path::Path;

use belay_backends::kinds::Spec;
use belay_base::error::{Context, Error, Result};
use belay_base::names::CheckpointId;
use belay_catalog::archive::Version;
use belay_catalog::checkpoints::Cause;
use belay_catalog::log::ExportedLogHead;
use belay_engine::checkpoint::save_as_it_is;
use belay_history::draft::Draft;
use belay_history::sandbox::Sandbox;
use belay_history::state::State;
use belay_store::Live;
use serde::Serialize;

use crate::format::{Encoder, Kind};
use crate::header::Header;

#[derive(Clone, Debug, Serialize)]
pub struct Exported {
    pub head: CheckpointId,
    pub checkpoints: usize,
    pub bytes: u64,
    /// The BLAKE3 hash of the file without its last 32 bytes, which hold this hash.
    pub checksum: String,
    /// Whether the archive includes a machine's memory.
    pub memory: bool,
}

/// Saves the live state, and writes the sandbox with all its history to a new file that only its owner can read.
pub fn export(sandbox: &Sandbox, path: &Path, with_memory: bool) -> Result<Exported> {
    let (engine, store, action) =
        (&sandbox.engine, &*sandbox.engine.store, format!("write {}", path.display()));
    if path.symlink_metadata().is_ok() {
        return Err(
            Error::usage(format!("{} exists", path.display())).with_hint("give the name of a new file")
        );
    }
    let absolute = std::path::absolute(path).doing(&action)?;
    let directory = absolute.parent().unwrap_or(&absolute);
    rustix::fs::access(directory, rustix::fs::Access::WRITE_OK).doing(&action)?;
    // Turn tracing off, since the spans of the export itself would be written too late to be included.
    let _untraced = tracing::subscriber::set_default(tracing::subscriber::NoSubscriber::new());
    if let Err(error) = save_as_it_is(sandbox, &Draft::new(Cause::Command, &engine.host.actor)) {
        engine.reporter.check_cancelled()?;
        // Export anyway: a broken sandbox or a full store may be the very reason for the export.
        engine.reporter.notice(&format!("what came after head is not exported: {error}"));
    }

    let _lease = store.lease(&*engine.reporter)?;
    let staged = tempfile::Builder::new().prefix(".belay-export-").tempfile_in(directory).doing(&action)?;
    let mut archive = Encoder::new(staged.as_file(), Version::Two)?;
    let (header, states) = write_rows(sandbox, &mut archive, with_memory)?;
    for trace in sandbox.traces()? {
        let spans = engine.with_spans(|spans| spans.trace(&trace.trace_id))?;
        spans.iter().try_for_each(|span| archive.json(Kind::Span, span))?;
    }
    let mut live = Live::default();
    states.iter().try_for_each(|state| state.mark(store, &mut live))?;
    header.spec.backend().mark(store, &mut live)?;
    let objects = store.in_stored_order(&live)?;
    for (done, hash) in (0..).zip(&objects) {
        engine.reporter.step("exporting", done, Some(objects.len() as u64))?;
        archive.bytes(Kind::Object, &store.get(*hash)?)?;
    }
    let checksum = archive.finish()?.to_string();
    staged.as_file().sync_all().doing(&action)?;
    let file = staged.persist_noclobber(&absolute).doing(&action)?;
    std::fs::File::open(directory).and_then(|directory| directory.sync_all()).doing(&action)?;
    Ok(Exported {
        head: sandbox.name.checkpoint(header.counters.head),
        checkpoints: states.len(),
        bytes: file.metadata().doing(&action)?.len(),
        checksum,
        memory: with_memory && sandbox.capabilities().saves_processes,
    })
}

/// Writes the header and the catalog's rows in one read transaction. Returns the header and the checkpoint states.
fn write_rows(sandbox: &Sandbox, archive: &mut Encoder, with_memory: bool) -> Result<(Header, Vec<State>)> {
    let (mut spec, retention) = (Spec::of(sandbox)?, sandbox.retention()?);
    spec.drop_secrets();
    if !with_memory {
        spec.drop_memory();
    }
    sandbox.engine.store.read(|db| {
        let rows = sandbox.rows(db);
        let header = Header {
            name: sandbox.name.to_string(),
            spec,
            counters: rows.counters()?,
            retention,
            log: ExportedLogHead::read(db, sandbox.id)?,
        };
        archive.json(Kind::Header, &header)?;
        let mut states = Vec::new();
        rows.export_rows(|mut row| {
            if let Some((_, text)) = row.state() {
                let state = sandbox.backend.read_state(text)?.for_archive(with_memory);
                *text = state.to_json();
                states.push(state);
            }
            sandbox.engine.reporter.check_cancelled().and_then(|()| archive.json(Kind::Row, &row))
        })?;
        Ok((header, states))
    })
}
