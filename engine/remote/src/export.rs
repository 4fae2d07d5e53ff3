//! Writes an archive.

use std::path::Path;

use belay_base::error::{Context, Error, Result};
use belay_base::names::CheckpointId;
use belay_base::sys::files::sync;
use belay_catalog::archive::Version;
use belay_history::sandbox::Sandbox;
use serde::Serialize;

use crate::format::Encoder;
use crate::records::{self, Kind};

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
    records::save_first(sandbox, "exported")?;

    let _lease = store.lease(&*engine.reporter)?;
    let staged = tempfile::Builder::new().prefix(".belay-export-").tempfile_in(directory).doing(&action)?;
    let mut archive = Encoder::new(staged.as_file(), Version::Two)?;
    let written = records::write(sandbox, with_memory, |record| archive.bytes(record.kind, &record.bytes))?;
    let objects = store.in_stored_order(&written.objects(store)?)?;
    for (done, (hash, _)) in (0..).zip(&objects) {
        engine.reporter.step("exporting", done, Some(objects.len() as u64))?;
        archive.bytes(Kind::Object, &store.get(*hash)?)?;
    }
    let checksum = archive.finish()?.to_string();
    sync(staged.as_file()).doing(&action)?;
    let file = staged.persist_noclobber(&absolute).doing(&action)?;
    std::fs::File::open(directory).and_then(|directory| sync(&directory)).doing(&action)?;
    Ok(Exported {
        head: sandbox.name.checkpoint(written.header.counters.head),
        checkpoints: written.states.len(),
        bytes: file.metadata().doing(&action)?.len(),
        checksum,
        memory: with_memory && sandbox.capabilities().saves_processes,
    })
}
