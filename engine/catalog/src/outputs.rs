//! What steps printed. An output is compressed, and is kept for as long as its step.

use belay_base::error::{Context, Result};
use belay_base::ids::StepId;
use belay_store::Limits;

use crate::rows::Rows;
use crate::sql;

const MAX_BYTES: usize = PackedOutput::MAX_BYTES;

const SHARE_OF_STORE: u64 = 20;

/// A step's output, compressed. It is made before the transaction that stores it, to keep that transaction short.
pub struct PackedOutput(Vec<u8>);

impl PackedOutput {
    /// Text beyond this length is dropped.
    pub const MAX_BYTES: usize = 1 << 20;

    pub fn new(text: &str) -> Result<Self> {
        pack(text).map(Self)
    }
}

/// Compresses output for the catalog.
pub(crate) fn pack(text: &str) -> Result<Vec<u8>> {
    zstd::bulk::compress(&text.as_bytes()[..text.floor_char_boundary(MAX_BYTES)], 3)
        .doing("compress a step's output")
}

pub(crate) fn unpack(packed: &[u8]) -> Result<String> {
    let bytes = zstd::bulk::decompress(packed, MAX_BYTES).doing("read a step's output")?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

impl Rows<'_> {
    /// Stores a step's output, unless the step has been removed. The oldest outputs are deleted when all outputs together
    /// exceed their share of the store.
    pub fn keep_output(
        &self,
        step: StepId,
        PackedOutput(packed): &PackedOutput,
        limits: Limits,
    ) -> Result<()> {
        let sql = "INSERT OR REPLACE INTO outputs SELECT id, ? FROM commands WHERE id = ?";
        self.db.prepare_cached(sql)?.execute((packed, step))?;
        // Summing the sizes reads every row, so after a small output do it only for every 64th step.
        if packed.len() > 16 << 10 || step.0.is_multiple_of(64) {
            let sql = "DELETE FROM outputs WHERE command < ?1 AND command IN (SELECT command FROM
                       (SELECT command, sum(length(packed)) OVER (ORDER BY command DESC) AS bytes FROM outputs) WHERE bytes > ?2)";
            self.db.execute(sql, (step, limits.max_bytes / SHARE_OF_STORE))?;
        }
        Ok(())
    }

    /// A step's output, with its escape codes and with credentials masked. If the output was over 1 MiB, only its start and its end.
    pub fn output(&self, step: StepId) -> Result<Option<String>> {
        match sql::first(self.db, "SELECT packed FROM outputs WHERE command = ?", [step], |row| {
            row.get::<_, Vec<u8>>(0)
        })? {
            Some(packed) => unpack(&packed).map(Some),
            // The short output of a tool call is stored only in the call's own row.
            None => Ok(sql::first(self.db, "SELECT output FROM calls WHERE command = ?", [step], |row| {
                row.get(0)
            })?
            .flatten()),
        }
    }
}
