//! Writes an archive.

use std::path::Path;

use belay_base::error::{Context, Error, Result};
use belay_base::names::CheckpointId;
use belay_store::Live;
use serde::Serialize;

use super::format::{Encoder, Kind, Version};
use super::{Header, tables};
use crate::log::ExportedLogHead;
use crate::sandbox::{Sandbox, Spec};
use crate::timeline::{Cause, Draft, State};

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Exported {
    pub head: CheckpointId,
    pub checkpoints: usize,
    pub bytes: u64,
    /// The BLAKE3 hash of the file without its last 32 bytes, which hold this hash.
    pub checksum: String,
    /// Whether the archive includes a machine's memory.
    pub memory: bool,
}

impl Sandbox {
    /// Saves the live state, and writes the sandbox with all its history to a new file that only its owner can read.
    pub fn export(&self, path: &Path, with_memory: bool) -> Result<Exported> {
        let (engine, store, action) =
            (&self.engine, &*self.engine.store, format!("write {}", path.display()));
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
        if let Err(error) = self.save_as_it_is(&Draft::new(Cause::Command, &engine.host.actor)) {
            engine.reporter.check_cancelled()?;
            // Export anyway: a broken sandbox or a full store may be the very reason for the export.
            engine.reporter.notice(&format!("what came after head is not exported: {error}"));
        }

        let _lease = store.lease(&*engine.reporter)?;
        let staged =
            tempfile::Builder::new().prefix(".belay-export-").tempfile_in(directory).doing(&action)?;
        let mut archive = Encoder::new(staged.as_file(), Version::Two)?;
        let (header, states) = self.export_rows(&mut archive, with_memory)?;
        for trace in self.traces()? {
            let spans = engine.with_spans(|spans| spans.trace(&trace.trace_id))?;
            spans.iter().try_for_each(|span| archive.json(Kind::Span, span))?;
        }
        let mut live = Live::default();
        states.iter().try_for_each(|state| state.mark(store, &mut live))?;
        if let Spec::Machine(machine) = &header.spec {
            machine.mark(store, &mut live)?;
        }
        let objects = store.in_stored_order(&live)?;
        for (done, hash) in (0..).zip(&objects) {
            engine.reporter.step("exporting", done, Some(objects.len() as u64))?;
            archive.bytes(Kind::Object, &store.get(*hash)?)?;
        }
        let checksum = archive.finish()?.to_string();
        staged.as_file().sync_all().doing(&action)?;
        let file = staged.persist_noclobber(path).doing(&action)?;
        std::fs::File::open(directory).and_then(|directory| directory.sync_all()).doing(&action)?;
        Ok(Exported {
            head: self.name.checkpoint(header.head),
            checkpoints: states.len(),
            bytes: file.metadata().doing(&action)?.len(),
            checksum,
            memory: with_memory && self.folder().is_none(),
        })
    }

    /// Writes the header and the catalog's rows in one read transaction. Returns the header and the checkpoint states.
    fn export_rows(&self, archive: &mut Encoder, with_memory: bool) -> Result<(Header, Vec<State>)> {
        let (mut spec, retention) = (Spec::clone(&self.current()?.spec), self.retention()?);
        if let (Spec::Machine(machine), false) = (&mut spec, with_memory) {
            machine.drop_memory();
        }
        self.engine.store.read(|db| {
            let sql = "SELECT head, next_number, last_step FROM sandboxes WHERE id = ?";
            let (head, next_number, last_step) = db.query_row(sql, [self.id], |row| row.try_into())?;
            let header = Header {
                name: self.name.to_string(),
                spec,
                head,
                next_number,
                last_step,
                retention,
                log: ExportedLogHead::read(db, self.id)?,
            };
            archive.json(Kind::Header, &header)?;
            let mut states = Vec::new();
            tables::read_all(db, self.id, |mut row| {
                if let Some((_, text)) = row.state() {
                    let mut state = serde_json::from_str(text).map_err(Error::damaged)?;
                    match &mut state {
                        State::Machine(machine) if !with_memory => machine.drop_memory(),
                        // Leave out a worktree's repository: other worktrees share it, and an import has no place for
                        // it.
                        &mut State::Worktree { files, .. } => state = State::Folder(files),
                        _ => {}
                    }
                    *text = serde_json::to_string(&state).map_err(Error::store)?;
                    states.push(state);
                }
                self.engine.reporter.check_cancelled().and_then(|()| archive.json(Kind::Row, &row))
            })?;
            Ok((header, states))
        })
    }
}
