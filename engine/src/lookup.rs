//! Finds the sandbox for a directory of the host. Commands, hooks, the dashboard and the MCP server all use this.

use std::path::Path;

use belay_backends::folder::create_folder;
use belay_base::error::{Error, ErrorKind, Result};
use belay_base::path::resolved;
use belay_base::risk::{Place, Scope};
use belay_history::sandbox::{Engine, Sandbox};
use belay_history::tracked::{FolderSpec, Tracked};
use belay_store::lock::{Access, Lock};
use belay_tree::git::Checkout;
use belay_undo::recovery::lock_settled;

/// The sandboxes whose folder or mount contains `directory`, the deepest root first. At equal depth, folders come
/// before machines, and newer sandboxes before older ones.
///
/// If a folder sandbox's root was renamed to `directory` or a directory above it, the sandbox is relocated there.
pub fn sandboxes_holding(engine: &Engine, directory: &Path) -> Result<Vec<Sandbox>> {
    let (directory, mut holders) = (resolved(directory), Vec::new());
    for sandbox in engine.sandboxes()? {
        let sandbox = follow_to(sandbox, &directory)?;
        let root = sandbox.host_paths().into_iter().find(|root| directory.starts_with(root));
        holders.extend(root.map(|root| {
            ((root.as_os_str().len(), !sandbox.capabilities().isolates_programs, sandbox.id), sandbox)
        }));
    }
    holders.sort_by_key(|(rank, _)| std::cmp::Reverse(*rank));
    Ok(holders.into_iter().map(|(_, sandbox)| sandbox).collect())
}

/// The first of [`sandboxes_holding`].
pub fn find_sandbox(engine: &Engine, directory: &Path) -> Result<Option<Sandbox>> {
    Ok(sandboxes_holding(engine, directory)?.into_iter().next())
}

/// Like [`find_sandbox`], but fails if no sandbox contains `directory`.
pub fn sandbox_holding(engine: &Engine, directory: &Path) -> Result<Sandbox> {
    find_sandbox(engine, directory)?.ok_or_else(|| {
        Error::new(ErrorKind::UnknownSandbox, format!("no sandbox holds {}", directory.display()))
            .with_hint("name a sandbox, or track this folder with `belay init`")
    })
}

/// The sandbox that saves a step in `directory`. For a new worktree of a tracked repository, a sandbox is created.
pub fn sandbox_for_step(engine: &Engine, directory: &Path) -> Result<Option<Sandbox>> {
    if let Some(found) = find_sandbox(engine, directory)? {
        return Ok(Some(found));
    }
    let linked = resolved(directory).ancestors().filter_map(Checkout::at).find(|own| own.name.is_some());
    let Some(checkout) = linked else { return Ok(None) };
    let sandboxes = engine.sandboxes()?;
    let has_repository = |own: &&Sandbox| {
        own.directories().iter().any(|own| checkout.repository.starts_with(own.spec.root.path()))
    };
    let Some(model) = sandboxes.iter().filter(has_repository).find_map(|own| own.backend.root()) else {
        return Ok(None);
    };
    // An agent's first tool calls in the worktree may arrive at the same time, and only one may create the sandbox.
    let _alone = Lock::take(&engine.store.lock_path("worktrees"), Access::Exclusive, &*engine.reporter)?;
    if let Some(found) = find_sandbox(engine, directory)? {
        return Ok(Some(found));
    }
    let sandbox =
        create_folder(engine, &engine.name_for(&checkout.root, "")?, &checkout.root, &model.options)?;
    engine.reporter.notice(&format!(
        "the worktree {} is now saved too, as {}",
        checkout.root.display(),
        sandbox.name
    ));
    Ok(Some(sandbox))
}

/// The sandbox of `directory`, and the other folders that `line` may act on when it is typed there.
pub fn folders_for_line(engine: &Engine, line: &str, directory: &Path) -> Result<Vec<Sandbox>> {
    let mut found = Vec::from_iter(sandbox_for_step(engine, directory)?);
    let own = found.first().and_then(|own| own.host_root());
    let mut others = engine.sandboxes()?;
    // A folder around this one is not saved for its inner folder's lines.
    others.retain(|other| other.host_root().is_some_and(|root| own.is_none_or(|own| !own.starts_with(root))));
    if !others.is_empty() {
        let scope =
            Scope::of(line, Place { directory, home: engine.host.home.as_deref(), ..Place::anywhere() });
        found.extend(
            others.into_iter().filter(|other| other.host_root().is_some_and(|root| scope.meets(root))),
        );
    }
    Ok(found)
}

/// Relocates a folder sandbox whose root was moved to `directory`, or to a directory above it.
fn follow_to(sandbox: Sandbox, directory: &Path) -> Result<Sandbox> {
    let Some(folder) = sandbox.backend.root() else { return Ok(sandbox) };
    let is_gone = folder.root.path().symlink_metadata().is_err();
    let Some(root) = directory.ancestors().filter(|_| is_gone).find(|own| folder.root.has_moved_to(own))
    else {
        return Ok(sandbox);
    };
    sandbox.engine.reporter.notice(&format!(
        "{} has moved to {}, and its history follows it",
        sandbox.name,
        root.display()
    ));
    relocate(&sandbox, root)
}

/// Finds another sandbox that shares a directory with `sandbox`, and has a more recent step that is not read-only.
pub fn busier_than(engine: &Engine, sandbox: &Sandbox) -> Result<Option<Sandbox>> {
    let last = |sandbox: &Sandbox| {
        Ok::<_, Error>(
            sandbox
                .timeline()?
                .steps
                .iter()
                .rfind(|command| !command.is_read_only())
                .map(|command| command.started_at),
        )
    };
    let roots = sandbox.host_paths();
    for other in engine.sandboxes()?.into_iter().filter(|other| !other.is(sandbox)) {
        if other.host_paths().iter().any(|root| roots.contains(root)) && last(&other)? > last(sandbox)? {
            return Ok(Some(other));
        }
    }
    Ok(None)
}

/// Records `path` as the new location of a folder's root, or of a machine's missing mount. No file is touched.
pub fn relocate(sandbox: &Sandbox, path: &Path) -> Result<Sandbox> {
    let mut folders = sandbox.current()?.shared_folders();
    if folders.len() > 1 {
        folders.retain(|folder| folder.spec.require_root(&sandbox.name).is_err());
    }
    let Some(Tracked { index, spec: old, .. }) = folders.first() else {
        return Err(Error::usage(format!("{} has no mount that is missing", sandbox.name))
            .with_hint(format!("`belay sandbox show {}` lists its mounts", sandbox.name)));
    };
    let new = FolderSpec::new(&sandbox.engine.host, path, &old.options)?;
    let mut new = FolderSpec { repository: old.repository.clone(), ..new };
    if sandbox.capabilities().isolates_programs {
        new = new.hiding_our_own(&sandbox.engine.host);
    }
    if sandbox.backend.container().is_some() {
        new.hidden.extend(old.hidden.iter().cloned());
    }
    if sandbox.capabilities().has_supervisor {
        // The machine's supervisor still serves the old path. The next command that needs the machine restarts it.
        lock_settled(sandbox)?.with_supervisor(|supervisor| supervisor.stop())?;
    }
    let _lock = sandbox.lock()?;
    sandbox.set_directory(*index, new)?;
    sandbox.current()
}

/// The sandbox whose root is exactly `directory`.
pub fn sandbox_of(engine: &Engine, directory: &Path) -> Result<Option<Sandbox>> {
    Ok(engine.sandboxes()?.into_iter().rfind(|sandbox| sandbox.host_root() == Some(directory)))
}
