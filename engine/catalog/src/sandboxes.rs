//! Each sandbox's own row: its name, its settings, and the counters and flags that change as it is used.

use std::path::Path;

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::ids::SandboxId;
use belay_base::names::SandboxName;
use belay_directory::increment::Base;
use belay_store::{Blocks, Json};
use rusqlite::{Connection, Params, Row};

use crate::kinship::{Identity, Mirror};
use crate::rows::{Rows, removed};
use crate::{log, sql};

pub struct SandboxRow {
    pub id: SandboxId,
    pub name: String,
    /// The backend's settings, as JSON.
    pub spec: String,
    pub mirror: Option<Mirror>,
}

fn select(db: &Connection, clause: &str, values: impl Params) -> Result<Vec<SandboxRow>> {
    let read = |row: &Row| {
        Ok(SandboxRow {
            id: row.get(0)?,
            name: row.get(1)?,
            spec: row.get(2)?,
            mirror: sql::optional_json(row, 3)?,
        })
    };
    sql::all(db, &format!("SELECT id, name, spec, mirror FROM sandboxes {clause}"), values, read)
}

/// All sandboxes, sorted by name, with `app-try-2` before `app-try-10`.
pub fn all(db: &Connection) -> Result<Vec<SandboxRow>> {
    select(db, "ORDER BY rtrim(name, '0123456789'), length(name), name", [])
}

pub fn named(db: &Connection, name: &str) -> Result<Option<SandboxRow>> {
    Ok(select(db, "WHERE name = ?", [name])?.pop())
}

pub fn with_id(db: &Connection, id: SandboxId) -> Result<SandboxRow> {
    select(db, "WHERE id = ?", [id])?.pop().ok_or_else(removed)
}

/// The spec of every sandbox in the store at `store`. Nothing is locked or written, so this works on a full disk.
pub fn peek_specs(store: &Path) -> Result<Vec<String>> {
    sql::all(&belay_store::peek(store)?, "SELECT spec FROM sandboxes", [], |row| row.get(0))
}

pub fn check_name_is_free(db: &Connection, name: &SandboxName) -> Result<()> {
    if db.prepare_cached("SELECT 1 FROM sandboxes WHERE name = ?")?.exists([name.as_str()])? {
        let hint = format!("choose another name, or remove that one with `belay sandbox rm {name}`");
        return Err(Error::new(ErrorKind::NameTaken, format!("there is already a sandbox named {name}"))
            .with_hint(hint));
    }
    Ok(())
}

/// Adds a sandbox with an empty log and no checkpoint.
pub fn insert(db: &Connection, name: &SandboxName, spec: &str) -> Result<SandboxId> {
    check_name_is_free(db, name)?;
    let insert = "INSERT INTO sandboxes (name, spec, identity) VALUES (?, ?, ?)";
    db.execute(insert, (name.as_str(), spec, Json(Identity::random())))?;
    let id = SandboxId(db.last_insert_rowid());
    log::begin(db, id).map(|()| id)
}

impl Rows<'_> {
    /// Deletes the sandbox and all its rows.
    pub fn delete_sandbox(&self) -> Result<()> {
        sql::change(self.db, "DELETE FROM sandboxes WHERE id = ?", [self.id])
    }

    pub fn spec(&self) -> Result<String> {
        self.column("spec")
    }

    pub fn set_spec(&self, spec: &str) -> Result<()> {
        self.set_column("spec", spec)
    }

    /// Whether a supervisor has started and has not stopped cleanly since.
    pub fn is_running(&self) -> Result<bool> {
        self.column("is_running")
    }

    pub fn set_running(&self, is_running: bool) -> Result<()> {
        self.set_column("is_running", is_running).and_then(|()| self.set_column("live_disk", None::<&str>))
    }

    /// A running machine's disk as it was last read. No checkpoint holds that disk, and the machine still reads it.
    pub fn live_disk(&self) -> Result<Option<Blocks>> {
        Ok(self.column::<Option<Json<_>>>("live_disk")?.map(|Json(disk)| disk))
    }

    pub fn set_live_disk(&self, disk: Blocks) -> Result<()> {
        self.set_column("live_disk", Json(disk))
    }

    /// Whether the user has turned watching on or off. `None` if they have done neither.
    pub fn is_watched(&self) -> Result<Option<bool>> {
        self.column("is_watched")
    }

    pub fn set_watched(&self, is_watched: bool) -> Result<()> {
        self.set_column("is_watched", is_watched)
    }

    /// The last watched scan of each host directory. The list may be shorter than the list of directories.
    pub fn watch_bases(&self) -> Result<Vec<Option<Base>>> {
        self.column("watch_bases").map(|Json(bases)| bases)
    }

    pub fn set_watch_bases(&self, bases: &[Option<Base>]) -> Result<()> {
        self.set_column("watch_bases", Json(bases))
    }
}
