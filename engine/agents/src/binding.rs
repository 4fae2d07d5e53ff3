//! Decides which sandbox saves the steps of an agent that runs on the host.

use std::path::{Path, PathBuf};

use belay_backends::kinds::Spec;
use belay_base::error::Result;
use belay_base::ids::{SandboxId, SessionId};
use belay_base::risk::Place;
use belay_catalog::{sandboxes, sessions};
use belay_engine::lookup::{find_sandbox, sandbox_for_step};
use belay_history::sandbox::{Engine, Sandbox};

use crate::event::{HookEvent, Kind};
use crate::session::Session;

pub(crate) enum Bound {
    To(Session),
    Nowhere {
        is_news: bool,
    },
    /// The conversation's folder is gone, and the agent works in a directory that may be the same folder, renamed.
    Lost(Sandbox),
}

pub(crate) fn bind(engine: &Engine, event: &HookEvent, pid: u32, launched_in: Option<&str>) -> Result<Bound> {
    let known = engine.store.read(|db| sessions::binding(db, &engine.host.actor, &event.session))?;
    let earlier = known.and_then(|known| engine.sandbox_by_id(known.sandbox?).ok());
    let launcher = launched_in.and_then(|name| engine.sandbox(name).ok());
    // A conversation may be resumed in another directory, and an event without an id may belong to any
    // conversation. In both cases, ignore the earlier sandbox.
    let is_fresh = matches!(event.kind, Kind::Start) || event.session.is_empty();
    let home = earlier.filter(|_| !is_fresh).or(launcher);
    let directories = working_directories(engine, event);
    let has_left =
        |sandbox: &Sandbox| directories.iter().all(|directory| sandbox.place_of(directory).is_none());
    let may_move = matches!(event.kind, Kind::Before(_) | Kind::Prompt(_));
    let sandbox = match home {
        Some(home) if !has_left(&home) || !(may_move || is_gone(&home)) => Some(home),
        home => match (holder(engine, event, &directories)?, home) {
            (None, Some(home)) if is_gone(&home) && event.is_before_tool() => {
                return Ok(Bound::Lost(home));
            }
            (holder, home) => holder.or(home),
        },
    };
    let id = sandbox.as_ref().map(|sandbox| sandbox.id);
    let binding = known
        .filter(|known| known.sandbox == id)
        .map_or_else(|| rebind(engine, &event.session, id), |known| Ok((known.id, false)));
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
fn working_directories(engine: &Engine, event: &HookEvent) -> Vec<PathBuf> {
    let own = Vec::from_iter(event.directories.iter().map(|directory| real(directory)));
    let Kind::Before(tool) = &event.kind else { return own };
    let place = Place { directory: &own[0], home: engine.host.home.as_deref(), ..Place::anywhere() };
    match &tool.judge(place).1.1.directories[..] {
        [only] if !only.starts_with(&own[0]) && matches!(sandbox_for_step(engine, only), Ok(Some(_))) => {
            vec![real(only)]
        }
        _ => own,
    }
}

fn holder(engine: &Engine, event: &HookEvent, directories: &[PathBuf]) -> Result<Option<Sandbox>> {
    let find = |directory: &PathBuf| match event.kind {
        Kind::Start | Kind::Prompt(_) | Kind::Before(_) => sandbox_for_step(engine, directory),
        _ => find_sandbox(engine, directory),
    };
    directories.iter().find_map(|directory| find(directory).transpose()).transpose()
}

/// Binds the conversation to `sandbox`, and returns the session and whether the binding changed. It may be
/// unchanged because two hooks can be called for one event.
fn rebind(engine: &Engine, key: &str, sandbox: Option<SandboxId>) -> Result<(SessionId, bool)> {
    engine.store.write(|db| {
        if let Some(same) =
            sessions::binding(db, &engine.host.actor, key)?.filter(|known| known.sandbox == sandbox)
        {
            return Ok((same.id, false));
        }
        Ok((sessions::bind(db, &engine.host.actor, key, sandbox)?, true))
    })
}

fn is_gone(sandbox: &Sandbox) -> bool {
    sandbox.host_root().is_some_and(|root| !root.exists())
}

impl HookEvent {
    /// Whether the event is certainly outside every sandbox. This works when the store is unusable, as on a full disk.
    pub fn is_outside(&self, store: &Path) -> bool {
        let holds = |spec: &Spec| {
            let folders = spec.backend().folders();
            self.directories.iter().any(|directory| {
                folders.iter().any(|folder| real(directory).starts_with(folder.spec.root.path()))
            })
        };
        let specs =
            || sandboxes::peek_specs(store)?.iter().map(|json| Spec::parse(json)).collect::<Result<Vec<_>>>();
        let has_none = std::fs::read_dir(store.join("sandboxes")).map_or_else(
            |error| error.kind() == std::io::ErrorKind::NotFound,
            |mut all| all.next().is_none(),
        );
        has_none || specs().is_ok_and(|specs| !specs.is_empty() && !specs.iter().any(holds))
    }
}

/// Resolves the symbolic links in `directory`, since sandboxes record their roots with links resolved.
pub(crate) fn real(directory: &Path) -> PathBuf {
    directory.canonicalize().unwrap_or_else(|_| directory.to_owned())
}
