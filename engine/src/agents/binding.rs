//! Decides which sandbox saves the steps of an agent that runs on the host.

use std::path::{Path, PathBuf};

use belay_base::error::Result;
use belay_base::risk::Place;
use belay_store::{Json, Time, peek};
use rusqlite::{Connection, OptionalExtension};

use super::event::Kind;
use super::{HookEvent, Session, SessionId};
use crate::engine::Engine;
use crate::sandbox::{Sandbox, SandboxId, Spec};

pub(super) enum Bound {
    To(Session),
    Nowhere {
        is_news: bool,
    },
    /// The conversation's folder is gone, and the agent works in a directory that may be the same folder, renamed.
    Lost(Sandbox),
}

#[derive(Clone, Copy)]
struct Binding {
    id: SessionId,
    sandbox: Option<SandboxId>,
}

impl Engine {
    pub(super) fn bind(&self, event: &HookEvent, pid: u32, launched_in: Option<&str>) -> Result<Bound> {
        let known = self.store.read(|db| self.binding(db, &event.session))?;
        let earlier = known.and_then(|known| self.sandbox_by_id(known.sandbox?).ok());
        let launcher = launched_in.and_then(|name| self.sandbox(name).ok());
        // A conversation may be resumed in another directory, and an event without an id may belong to any
        // conversation. In both cases, ignore the earlier sandbox.
        let is_fresh = matches!(event.kind, Kind::Start) || event.session.is_empty();
        let home = earlier.filter(|_| !is_fresh).or(launcher);
        let directories = self.working_directories(event);
        let has_left =
            |sandbox: &Sandbox| directories.iter().all(|directory| sandbox.place_of(directory).is_none());
        let may_move = matches!(event.kind, Kind::Before(_) | Kind::Prompt(_));
        let sandbox = match home {
            Some(home) if !has_left(&home) || !(may_move || is_gone(&home)) => Some(home),
            home => match (self.holder(event, &directories)?, home) {
                (None, Some(home)) if is_gone(&home) && event.is_before_tool() => {
                    return Ok(Bound::Lost(home));
                }
                (holder, home) => holder.or(home),
            },
        };
        let id = sandbox.as_ref().map(|sandbox| sandbox.id);
        let binding = known
            .filter(|known| known.sandbox == id)
            .map_or_else(|| self.rebind(&event.session, id), |known| Ok((known.id, false)));
        let Some(sandbox) = sandbox else {
            return Ok(Bound::Nowhere { is_news: binding.is_ok_and(|(_, has_moved)| has_moved) });
        };
        let (id, has_moved) = binding?;
        let session = Session::on_host(sandbox, id, pid);
        if has_moved && event.is_before_tool() {
            session.take_over_run(event)?;
        }
        Ok(Bound::To(session))
    }

    /// The directories that the event may act in, the likeliest first. A line such as `cd ../other && make` belongs to
    /// the sandbox that it enters.
    fn working_directories(&self, event: &HookEvent) -> Vec<PathBuf> {
        let own = Vec::from_iter(event.directories.iter().map(|directory| real(directory)));
        let Kind::Before(tool) = &event.kind else { return own };
        let place = Place { directory: &own[0], home: self.host.home.as_deref(), ..Place::anywhere() };
        match &tool.judge(place).1.1.directories[..] {
            [only] if !only.starts_with(&own[0]) && matches!(self.sandbox_for_step(only), Ok(Some(_))) => {
                vec![real(only)]
            }
            _ => own,
        }
    }

    fn holder(&self, event: &HookEvent, directories: &[PathBuf]) -> Result<Option<Sandbox>> {
        let find = |directory: &PathBuf| match event.kind {
            Kind::Start | Kind::Prompt(_) | Kind::Before(_) => self.sandbox_for_step(directory),
            _ => self.find_sandbox(directory),
        };
        directories.iter().find_map(|directory| find(directory).transpose()).transpose()
    }

    /// Binds the conversation to `sandbox`, and returns the session and whether the binding changed. It may be
    /// unchanged because two hooks can be called for one event.
    fn rebind(&self, key: &str, sandbox: Option<SandboxId>) -> Result<(SessionId, bool)> {
        self.store.write(|db| {
            if let Some(same) = self.binding(db, key)?.filter(|known| known.sandbox == sandbox) {
                return Ok((same.id, false));
            }
            let values = (sandbox, &self.host.actor, key, Time::now());
            let update = "UPDATE sessions SET bound_at = ?4 WHERE id =
                          (SELECT max(id) FROM sessions WHERE sandbox IS ?1 AND actor = ?2 AND key = ?3 AND NOT is_inside) RETURNING id";
            let insert = "INSERT INTO sessions (sandbox, actor, key, bound_at, is_inside) VALUES (?, ?, ?, ?, 0) RETURNING id";
            let run = |sql| db.query_row(sql, (values.0, values.1, values.2, &values.3), |row| row.get(0));
            Ok((run(update).optional()?.map_or_else(|| run(insert), Ok)?, true))
        })
    }

    fn binding(&self, db: &Connection, key: &str) -> Result<Option<Binding>> {
        let sql = "SELECT id, sandbox FROM sessions WHERE key = ? AND actor = ? AND NOT is_inside ORDER BY bound_at DESC, id DESC";
        Ok(db
            .query_row(sql, (key, &self.host.actor), |row| {
                Ok(Binding { id: row.get(0)?, sandbox: row.get(1)? })
            })
            .optional()?)
    }
}

fn is_gone(sandbox: &Sandbox) -> bool {
    sandbox.folder().is_some_and(|root| !root.exists())
}

impl HookEvent {
    /// Whether the event is certainly outside every sandbox. This works when the store is unusable, as on a full disk.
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

/// Resolves the symbolic links in `directory`, since sandboxes record their roots with links resolved.
pub(super) fn real(directory: &Path) -> PathBuf {
    directory.canonicalize().unwrap_or_else(|_| directory.to_owned())
}
