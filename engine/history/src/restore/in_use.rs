//! Decides what to do when a rewind or an undo would replace files that a program is writing to.

use std::collections::{BTreeSet, HashMap};

use belay_base::error::{Error, ErrorKind, Remedy, Result};
use belay_base::path::{TreePath, path_bytes};
use belay_base::sys::processes;
use belay_base::sys::processes::Process;
use belay_base::sys::writers::{OpenForWriting, Writers};
use belay_directory::plan::Plan;
use belay_tree::left_out::LeftOutReason;
use belay_tree::snapshot::{Body, Entry};
use belay_tree::sqlite::Parts;
use belay_tree::view::FolderView;
use belay_tree::{sqlite, units};
use jiff::Timestamp;

use crate::sandbox::Sandbox;
use crate::tracked::Tracked;

#[derive(Default)]
pub struct InUse {
    /// The files that are not replaced. A file that has a reason is reported to the user with that reason.
    pub spared: HashMap<TreePath, Option<LeftOutReason>>,
    /// The databases that are written through SQLite.
    pub databases: Vec<TreePath>,
    /// The processes because of which the change cannot be made, each with the error to give.
    pub blockers: Vec<(u32, Error)>,
    pub warnings: Vec<String>,
}

impl InUse {
    /// Why the change cannot be made.
    pub fn refusal(&self) -> Option<Error> {
        self.blockers.first().map(|(_, error)| error.clone())
    }

    fn block(&mut self, file: &OpenForWriting, path: &TreePath, how: &str) {
        if self.blockers.iter().all(|(pid, _)| *pid != file.pid) {
            self.blockers.push((file.pid, refuse(file, path, how)));
        }
    }

    pub(crate) fn add_database(&mut self, path: &TreePath) {
        self.databases.extend((!self.databases.contains(path)).then(|| path.clone()));
        self.spared.extend(Parts::paths(path).map(|part| (part, None)));
    }

    /// Finds the open files that `plan` would replace, and decides what to do about each. `plan` leads from `live` to
    /// `target`, and takes no account of open files. `seen` are the same two as programs see them: a container's layer may have only
    /// a part of a database. The processes in `leaving` are about to be ended.
    pub fn survey(
        &mut self,
        folder: &Tracked,
        [live, target]: [&FolderView; 2],
        seen: [&FolderView; 2],
        plan: &Plan,
        (force, leaving): (bool, &[u32]),
    ) -> Result<()> {
        if plan.swaps().next().is_none() {
            return Ok(());
        }
        let Writers { mut open, deleted, is_unknown, .. } = folder.writers();
        if is_unknown && !force && plan.swaps().any(|swap| swap.old.is_some()) {
            let why = "this system does not tell which files are open, so a program may be writing to those that would be replaced";
            self.blockers.push((0, Error::new(ErrorKind::FileInUse, why).with_remedy(Remedy::StopOrForce)));
        }
        // A process that is leaving may have started another since it was listed.
        let is_leaving = |pid| {
            !leaving.is_empty()
                && (processes::ancestry(pid).any(|own| leaving.contains(&own)) || !processes::exists(pid))
        };
        let stays = |file: &OpenForWriting| file.pid != std::process::id() && !is_leaving(file.pid);
        for file in deleted.iter().filter(|file| stays(file)) {
            self.check_deleted(file, folder, seen[1], plan, force)?;
        }
        open.extend(postgres_servers(folder, live, plan)?);
        // The files that this process has open belong to the guest that it runs, which is rewound too.
        open.retain(stays);
        for file in &open {
            let database = main_file(&file.path);
            let [now, then] = [live, target].map(|view| Parts::find(&database, |path| view.entry(path)));
            let (now, then) = (now?, then?);
            let is_database = [now.is_database(live)?, then.is_database(target)?];
            let refusal = if let Some((directory, system)) = database_directory(seen[0], &file.path)? {
                plan.changes_below(&directory)
                    .then(|| (directory, format!("is using the {system} database in")))
            } else if is_database == [true; 2] && folder.shares_file_locks() {
                if !now.has_same_bytes(&then) {
                    self.add_database(&database);
                }
                self.spared.extend(Parts::paths(&database).map(|part| (part, None)));
                None
            } else if is_database.contains(&true) {
                let is_changed = Parts::paths(&database).iter().any(|part| plan.replaces(part));
                is_changed.then(|| (database, "is using the database".to_owned()))
            } else if !plan.replaces(&file.path) || force {
                None
            } else if open.iter().all(|other| other.path != file.path || other.is_stream) {
                let has_grown =
                    has_only_grown((target, target.entry(&file.path)?), (live, live.entry(&file.path)?))?;
                self.spared.insert(
                    file.path.clone(),
                    Some(if has_grown { LeftOutReason::Log } else { LeftOutReason::Open }),
                );
                None
            } else {
                Some((file.path.clone(), String::new()))
            };
            if let Some((path, how)) = refusal.filter(|_| !force) {
                self.block(file, &folder.place.below(&path), &how);
            }
        }
        Ok(())
    }

    /// Refuses or warns if a program still has a deleted file open, because it would never see the restored file.
    fn check_deleted(
        &mut self,
        file: &OpenForWriting,
        folder: &Tracked,
        target: &FolderView,
        plan: &Plan,
        force: bool,
    ) -> Result<()> {
        let main = main_file(&file.path);
        let database = match database_directory(target, &file.path)? {
            Some((directory, _)) => plan.changes_below(&directory).then_some(directory),
            None if Parts::find(&main, |path| target.entry(path))?.is_database(target)? => {
                Parts::paths(&main).iter().any(|part| plan.replaces(part)).then_some(main)
            }
            None => None,
        };
        if let Some(path) = database.filter(|_| !force) {
            self.block(file, &folder.place.below(&path), "is still using the deleted database");
        } else if plan.replaces(&file.path) && target.entry(&file.path)?.is_some() {
            let (program, path) = (processes::program_of(file.pid), folder.place.below(&file.path));
            let warning = format!(
                "{program} (pid {}) still writes to the {path} that was deleted; restart it so that it uses the restored one",
                shown_pid(file.pid)
            );
            self.warnings.extend((!self.warnings.contains(&warning)).then_some(warning));
        }
        Ok(())
    }
}

/// The database that `path` is a side file of, or else `path`.
fn main_file(path: &TreePath) -> TreePath {
    sqlite::database_of(path.name())
        .map_or_else(|| path.clone(), |name| path.parent().unwrap_or_default().join(name))
}

/// The id that a process has where it runs, which is the one that `belay ps` shows for a container.
fn shown_pid(pid: u32) -> u32 {
    processes::ids_of(pid).get(1).copied().unwrap_or(pid)
}

fn refuse(file: &OpenForWriting, path: &TreePath, how: &str) -> Error {
    let program = format!("{} (pid {})", processes::program_of(file.pid), shown_pid(file.pid));
    let error = |message: String| Error::new(ErrorKind::FileInUse, message);
    match how {
        "" => error(format!("{program} has {path} open for writing")).with_remedy(Remedy::StopOrForce),
        _ => error(format!("{program} {how} {path}")).with_hint("stop it first"),
    }
}

/// The topmost directory above `path` that holds a database, and the name of that database system.
fn database_directory(view: &FolderView, path: &TreePath) -> Result<Option<(TreePath, &'static str)>> {
    let mut found = None;
    for directory in path.ancestors().skip(1).filter(|directory| !directory.is_root()) {
        let entries =
            view.entry(&directory)?.map(|entry| view.entries(&entry.body)).transpose()?.unwrap_or_default();
        found = units::database_system(entries.iter().map(|entry| &**entry.name))
            .map(|system| (directory, system))
            .or(found);
    }
    Ok(found)
}

/// Finds running PostgreSQL servers by their lock files, because an idle server may have none of its files open.
fn postgres_servers(folder: &Tracked, live: &FolderView, plan: &Plan) -> Result<Vec<OpenForWriting>> {
    let mut servers = Vec::new();
    for directory in plan.touched_directories() {
        let path = directory.join("postmaster.pid");
        let Some(file @ Entry { body: Body::File { size: ..4096, .. }, .. }) = live.entry(&path)? else {
            continue;
        };
        let pid =
            String::from_utf8_lossy(&live.read(&file)?).lines().next().and_then(|line| line.parse().ok());
        let is_there = |pid: &u32| {
            processes::directory_of(*pid) == Some(folder.spec.root.path().join(directory.relative()))
        };
        // The file has the pid that the server has in its container.
        let place = folder.place.below(&directory);
        let is_inside =
            |pid: &u32| processes::directory_of(*pid).is_some_and(|own| path_bytes(&own) == place.as_bytes());
        let inside = folder.enclosure.iter().flat_map(|own| own.pids()).filter(is_inside);
        servers.extend(pid.filter(is_there).into_iter().chain(inside).map(|pid| OpenForWriting {
            appends: false,
            path: path.clone(),
            pid,
            is_stream: false,
        }));
    }
    Ok(servers)
}

/// Whether `new` is a file that only appends to `old`. A newly created file counts too.
pub fn has_only_grown(
    (old_view, old): (&FolderView, Option<Entry>),
    (new_view, new): (&FolderView, Option<Entry>),
) -> Result<bool> {
    let start = |view: &FolderView, body: &Body, length: u64| {
        let (mut hasher, mut left) = (blake3::Hasher::new(), length as usize);
        for chunk in view.chunks_of(body)? {
            let chunk = chunk?;
            hasher.update(&chunk[..chunk.len().min(left)]);
            left = left.saturating_sub(chunk.len());
            if left == 0 {
                break;
            }
        }
        Ok::<_, Error>(hasher.finalize())
    };
    match (old.map(|entry| entry.body), new.map(|entry| entry.body)) {
        (None, Some(Body::File { .. })) => Ok(true),
        (Some(old @ Body::File { size, .. }), Some(new @ Body::File { size: longer, .. }))
            if longer > size =>
        {
            Ok(start(old_view, &old, size)? == start(new_view, &new, size)?)
        }
        _ => Ok(false),
    }
}

/// The files that are open for writing in processes that started before `time`.
pub fn written_since_before(sandbox: &Sandbox, time: Timestamp) -> Vec<TreePath> {
    let is_older =
        |open: &OpenForWriting| Process::find(open.pid).is_some_and(|own| own.started_before(time));
    let mut paths = BTreeSet::new();
    for folder in sandbox.folders() {
        let open = folder.writers_lately(&sandbox.directory()).open;
        paths.extend(open.into_iter().filter(is_older).map(|open| folder.place.below(&open.path)));
    }
    paths.into_iter().collect()
}
