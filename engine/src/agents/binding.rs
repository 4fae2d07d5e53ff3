//! Which sandbox saves the steps of an agent on the host.

use std::path::{Path, PathBuf};

use rusqlite::{Connection, OptionalExtension};

use super::event::Kind;
use super::{HookEvent, Session, SessionId};
use crate::engine::Engine;
use crate::error::Result;
use crate::sandbox::{Sandbox, SandboxId, Spec, deepest_holding};
use crate::store::{Json, peek};

pub(super) enum Bound {
    To(Session),
    Nowhere { is_news: bool },
}

#[derive(Clone, Copy)]
struct Binding {
    id: SessionId,
    sandbox: Option<SandboxId>,
}

impl Engine {
    pub(super) fn bind(&self, event: &HookEvent, pid: u32, launched_in: Option<&str>) -> Result<Bound> {
        let (known, all) = (self.store.read(|db| self.binding(db, &event.session))?, self.sandboxes()?);
        let directories: Vec<PathBuf> = event.directories.iter().map(|directory| real(directory)).collect();
        let holder = || directories.iter().find_map(|directory| deepest_holding(all.clone(), directory));
        let find = |is_it: &dyn Fn(&Sandbox) -> bool| all.iter().find(|sandbox| is_it(sandbox)).cloned();
        let earlier = find(&|sandbox| known.is_some_and(|known| known.sandbox == Some(sandbox.id)));
        let has_left =
            |sandbox: &Sandbox| directories.iter().all(|directory| sandbox.place_of(directory).is_none());
        let sandbox = find(&|sandbox| Some(sandbox.name.as_str()) == launched_in).or_else(|| {
            match (&event.kind, earlier) {
                // A conversation may be resumed elsewhere, and one without an id may be any.
                (Kind::Start, _) | (_, None) => holder(),
                _ if event.session.is_empty() => holder(),
                (Kind::Before(_) | Kind::Prompt(_), Some(earlier)) if has_left(&earlier) => {
                    holder().or(Some(earlier))
                }
                (_, earlier) => earlier,
            }
        });
        let id = sandbox.as_ref().map(|sandbox| sandbox.id);
        let binding = known
            .filter(|known| known.sandbox == id)
            .map_or_else(|| self.rebind(&event.session, id), |known| Ok((known.id, false)));
        Ok(match sandbox {
            Some(sandbox) => Bound::To(Session::on_host(sandbox, binding?.0, pid)),
            None => Bound::Nowhere { is_news: binding.is_ok_and(|(_, is_new)| is_new) },
        })
    }

    /// Says whether the session is new: two hooks may be called for one event.
    fn rebind(&self, key: &str, sandbox: Option<SandboxId>) -> Result<(SessionId, bool)> {
        self.store.write(|db| {
            let known = self.binding(db, key)?;
            if let Some(same) = known.filter(|known| known.sandbox == sandbox) {
                return Ok((same.id, false));
            }
            let sql = "INSERT INTO sessions (sandbox, actor, key, is_inside) VALUES (?, ?, ?, 0)";
            db.execute(sql, (sandbox, &self.host.actor, key))?;
            let id = db.last_insert_rowid();
            db.execute(
                "UPDATE notices SET session = ? WHERE session = ?",
                (id, known.map(|known| known.id)),
            )?;
            Ok((id, true))
        })
    }

    fn binding(&self, db: &Connection, key: &str) -> Result<Option<Binding>> {
        let sql =
            "SELECT id, sandbox FROM sessions WHERE key = ? AND actor = ? AND NOT is_inside ORDER BY id DESC";
        Ok(db
            .query_row(sql, (key, &self.host.actor), |row| {
                Ok(Binding { id: row.get(0)?, sandbox: row.get(1)? })
            })
            .optional()?)
    }
}

impl HookEvent {
    /// Whether it is surely in no sandbox of a store that cannot be used, as on a full disk.
    pub fn is_outside(&self, store: &Path) -> bool {
        let holds = |Json(spec): &Json<Spec>| {
            let folders = spec.folders();
            self.directories.iter().any(|directory| {
                folders.iter().any(|folder| real(directory).starts_with(folder.spec.root.path()))
            })
        };
        let specs = || {
            peek(store)?
                .prepare("SELECT spec FROM sandboxes")?
                .query_map([], |row| row.get(0))?
                .collect::<rusqlite::Result<Vec<_>>>()
        };
        let has_none = std::fs::read_dir(store.join("sandboxes")).map_or_else(
            |error| error.kind() == std::io::ErrorKind::NotFound,
            |mut all| all.next().is_none(),
        );
        has_none || specs().is_ok_and(|specs| !specs.is_empty() && !specs.iter().any(holds))
    }
}

/// Sandboxes know their roots without links.
pub(super) fn real(directory: &Path) -> PathBuf {
    directory.canonicalize().unwrap_or_else(|_| directory.to_owned())
}
