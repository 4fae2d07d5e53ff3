//! A [`View`] is a sandbox at one moment: its files, and for a machine its processes. Two views give a [`Diff`].

use std::cell::RefCell;
use std::sync::Arc;

use belay_base::error::{Error, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::path::TreePath;
use belay_tree::changes::{Changes, FileChange, detect_renames, walk_changes};
use belay_tree::diff::Diff;
use belay_tree::files::Files;
use belay_tree::view::{FolderView, same_subtree};
use belay_wire::Process;

use crate::sandbox::{Contents, Sandbox};
use crate::scan;
use crate::state::State;
use crate::tracked::Tracked;

/// A state of a sandbox that can be read: a checkpoint or the live state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Moment {
    Checkpoint(CheckpointNumber),
    /// The live state.
    Now,
}

impl Moment {
    /// `None` for the live state.
    pub fn checkpoint(self) -> Option<CheckpointNumber> {
        if let Self::Checkpoint(number) = self { Some(number) } else { None }
    }
}

pub struct View {
    name: String,
    contents: Contents,
    folders: Vec<Arc<FolderView>>,
}

impl View {
    /// The sandbox's processes. Empty if they are unknown.
    pub fn into_processes(self) -> Vec<Process> {
        self.contents.processes.unwrap_or_default()
    }

    pub fn folder(&self, index: usize) -> &Arc<FolderView> {
        &self.folders[index]
    }

    pub fn files(&self) -> Files {
        self.contents.files.clone()
    }
}

impl Sandbox {
    pub fn view(&self, at: Moment) -> Result<View> {
        self.engine.store.open_packs()?;
        let head = self.mirror.as_ref().map(|_| self.head_number()).transpose()?;
        if let Some(number) = at.checkpoint().or(head) {
            return self.view_of(number, &self.state(number)?);
        }
        let look = |folder: &Tracked| scan::look(self, folder).map(Arc::new);
        self.assemble("now".to_owned(), None, || self.current()?.folders().iter().map(look).collect())
    }

    pub fn view_of(&self, number: CheckpointNumber, state: &State) -> Result<View> {
        let view = |folder: &Tracked| {
            let own = Arc::new(folder.shown(folder.stored(&self.engine.store, state)?, number.0)?);
            // A file that a later step was the first to change must be there, for its history to start with the real one.
            match folder.is_layer() {
                true => own.over_same_files_as(&folder.view(&self.engine.store, &self.newest_state()?)?),
                false => Ok(own),
            }
        };
        self.assemble(self.name.checkpoint(number).to_string(), Some(state), || {
            self.folders().iter().map(view).collect()
        })
    }

    /// A view of checkpoint `number` whose host directories are replaced by `folders`.
    pub fn view_with(
        &self,
        number: CheckpointNumber,
        name: String,
        folders: Vec<Arc<FolderView>>,
    ) -> Result<View> {
        self.assemble(name, Some(&self.state(number)?), || Ok(folders.clone()))
    }

    /// The backend decides when `read` is called, because a machine must first flush its writes to the host directories.
    fn assemble(
        &self,
        name: String,
        state: Option<&State>,
        read: impl Fn() -> Result<Vec<Arc<FolderView>>>,
    ) -> Result<View> {
        let folders = RefCell::new(Vec::new());
        let contents = self.backend.contents(self, state, &|| {
            folders.replace(read()?);
            // A directory's host path may have changed since this handle was made, but its path in the sandbox cannot.
            Ok(self.folders().into_iter().map(|folder| folder.place).zip(folders.borrow().clone()).collect())
        })?;
        Ok(View { name, contents, folders: folders.into_inner() })
    }

    pub fn walk(&self, from: &View, to: &View) -> Result<Changes> {
        let [old, new] = self.comparable_files(from, to)?;
        self.backend.changes(self, &old, &new)
    }

    /// The files of two views. A container's layers are both laid over the real files as the later one knows them.
    fn comparable_files(&self, from: &View, to: &View) -> Result<[Files; 2]> {
        let layers = [from, to]
            .map(|view| view.folders.first().and_then(|folder| Some((folder, folder.layer.as_ref()?))));
        let [Some(old), Some(new)] = layers else { return Ok([from.files(), to.files()]) };
        let later = if old.1.rank > new.1.rank { old.0 } else { new.0 };
        let files = |view: &View| {
            let mut folders = view.folders.clone();
            folders[0] = folders[0].over_same_files_as(later)?;
            let state = self.state(self.head_number()?)?;
            self.assemble(String::new(), Some(&state), || Ok(folders.clone())).map(|view| view.files())
        };
        Ok([files(from)?, files(to)?])
    }

    pub fn files(&self, at: Moment) -> Result<Files> {
        Ok(self.view(at)?.files())
    }

    pub fn diff(&self, from: Moment, to: Moment) -> Result<Diff> {
        self.compare(&self.view(from)?, &self.view(to)?)
    }

    pub fn compare(&self, from: &View, to: &View) -> Result<Diff> {
        let (names, trees) = ([from, to].map(|view| view.name.clone()), self.comparable_files(from, to)?);
        let changes = self.backend.changes(self, &trees[0], &trees[1])?;
        let mut diff = Diff::new(names, trees, changes, &self.engine.store, &*self.engine.reporter)?;
        if self.capabilities().lists_processes {
            diff.compare_processes(from.contents.processes.as_deref().zip(to.contents.processes.as_deref()));
        }
        Ok(diff)
    }

    /// The diff from this sandbox at `from` to `other` at `to`. If the two keep their files in different places, as a
    /// folder and a machine do, their projects are compared.
    pub fn diff_with(&self, from: Moment, other: &Self, to: Moment) -> Result<Diff> {
        let sides = [(self, from), (other, to)];
        let [old, new] = sides.map(|(sandbox, at)| {
            let name = at.checkpoint().map_or_else(
                || format!("{}:now", sandbox.name),
                |number| sandbox.name.checkpoint(number).to_string(),
            );
            sandbox.view(at).map(|view| View { name, ..view })
        });
        let (old, new) = (old?, new?);
        let places =
            |sandbox: &Self| Vec::from_iter(sandbox.folders().into_iter().map(|folder| folder.place));
        if self.kind() == other.kind()
            && (self.capabilities().saves_system_files || places(self) == places(other))
        {
            return self.compare(&old, &new);
        }
        let project = |sandbox: &Self, view: &View| match sandbox.shared_folders().first() {
            Some(folder) => Ok(Files {
                tree: Arc::<FolderView>::clone(&view.folders[folder.index]),
                root: TreePath::default(),
            }),
            None => Err(Error::usage(format!("{} has no mount to compare with a project", sandbox.name))
                .with_hint("compare it with another machine")),
        };
        let (files, reporter) = ([project(self, &old)?, project(other, &new)?], &*self.engine.reporter);
        let changes = walk_changes(&files[0], &files[1], &same_subtree, reporter)?;
        Diff::new([old.name, new.name], files, changes, &self.engine.store, reporter)
    }

    /// The changed files alone. This is cheaper than a whole [`Diff`], since it skips packages and renames.
    pub fn changed_files(&self, from: &View, to: &View) -> Result<Vec<FileChange>> {
        Ok(self.walk(from, to)?.files)
    }

    /// The path in `live` of the file that checkpoint `then` has at `path`. It is `path` unless a rename is known.
    pub fn path_in(&self, live: &View, path: &TreePath, then: CheckpointNumber) -> TreePath {
        let renamed = || {
            live.files().find(path, true).ok().filter(Option::is_none)?;
            let changes = self.changed_and_renamed(&self.view(Moment::Checkpoint(then)).ok()?, live).ok()?;
            changes.into_iter().find(|file| file.old_path.as_ref() == Some(path))
        };
        renamed().map_or_else(|| path.clone(), |file| file.path)
    }

    /// Like [`changed_files`](Self::changed_files), but also detects renames.
    pub fn changed_and_renamed(&self, from: &View, to: &View) -> Result<Vec<FileChange>> {
        let [old, new] = self.comparable_files(from, to)?;
        let mut files = self.backend.changes(self, &old, &new)?.files;
        detect_renames(&mut files, &old, &new).map(|()| files)
    }
}
