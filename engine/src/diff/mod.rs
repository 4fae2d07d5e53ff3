//! What differs between two moments of a sandbox.
//!
//! A [`View`] is one moment. A [`Diff`] of two lists the changed [`files`], packages and [`processes`], and
//! gives the [`content`] of any one change on request.

mod content;
mod files;
mod noise;
mod patch;
mod processes;
mod renames;
mod scope;
mod sqlite;
mod text;

use std::sync::Arc;

use belay_wire::Process;
pub use content::{ContentDiff, Detail, DiffOptions};
pub use files::{Change, FileChange};
pub(crate) use files::{as_old_path_field, have_same_bytes, walk_changes};
pub use noise::Noise;
pub(crate) use noise::{is_cache, is_noise};
pub use patch::{Patch, PatchOptions};
pub use processes::{ProcessChange, ProcessEvent};
use serde::Serialize;
pub use sqlite::{RowChange, SchemaChange, TableDiff};
pub use text::{LinePair, Side, TextDiff};

use crate::error::Result;
use crate::folder::{self, FolderView, Tracked};
use crate::machine::MachineTree;
use crate::machine::ext4::{Ext4, Touched};
use crate::packages::{self, PackageChange};
use crate::path::TreePath;
use crate::sandbox::Sandbox;
use crate::store::{Blocks, Store};
use crate::timeline::{Moment, State};
use crate::tree::{Files, LeftOut};

#[derive(Clone, Serialize)]
pub struct Diff {
    /// A checkpoint's id, or `now`.
    pub from: String,
    pub to: String,
    /// In the order of a walk: each directory before what it holds, and names in byte order.
    pub files: Vec<FileChange>,
    pub packages: Vec<PackageChange>,
    pub processes: Vec<ProcessChange>,
    /// What could not be compared.
    pub unread: Vec<Unread>,
    /// Paths that are saved on one side at most, so that nothing can be said of them.
    pub left_out: Vec<LeftOut>,
    /// For a step's changes: the saved paths outside the folder that it changed.
    pub outside: Vec<String>,
    /// The directory that its paths start from.
    #[serde(skip)]
    base: TreePath,
    /// The paths that were asked for by name, each with the kind of noise that it is itself.
    #[serde(skip)]
    unfolded: Vec<(TreePath, Noise)>,
    #[serde(skip)]
    old: Files,
    #[serde(skip)]
    new: Files,
    #[serde(skip)]
    store: Arc<Store>,
}

/// A package database or a process list that could not be read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Unread {
    /// The database. `None` for the processes.
    pub path: Option<String>,
    pub reason: String,
}

pub(crate) struct View {
    name: String,
    backing: Backing,
}

enum Backing {
    Folder(Arc<FolderView>),
    /// The processes are unknown if the guest did not answer.
    Machine(Arc<MachineTree>, Option<Vec<Process>>),
}

impl View {
    /// Empty if they are unknown.
    pub(crate) fn into_processes(self) -> Vec<Process> {
        if let Backing::Machine(_, Some(processes)) = self.backing { processes } else { Vec::new() }
    }

    pub(crate) fn folder(&self, slot: usize) -> &Arc<FolderView> {
        match &self.backing {
            Backing::Folder(folder) => folder,
            Backing::Machine(machine, _) => &machine.mounts[slot].1,
        }
    }

    pub(crate) fn files(&self) -> Files {
        match &self.backing {
            Backing::Folder(folder) => {
                Files { tree: Arc::<FolderView>::clone(folder), root: TreePath::default() }
            }
            Backing::Machine(machine, _) => {
                Files { tree: Arc::<MachineTree>::clone(machine), root: TreePath::machine_root() }
            }
        }
    }
}

impl Sandbox {
    pub fn files(&self, at: Moment) -> Result<Files> {
        Ok(self.view(at)?.files())
    }

    pub fn diff(&self, from: Moment, to: Moment) -> Result<Diff> {
        self.compare(&self.view(from)?, &self.view(to)?)
    }

    pub(crate) fn view(&self, at: Moment) -> Result<View> {
        self.engine.store.open_packs()?;
        if let Moment::Checkpoint(number) = at {
            return self.view_of(number, &self.state(number)?);
        }
        let machine = self.folder().is_none().then(|| crate::machine::look(self)).transpose()?;
        let look = |folder: Tracked| Ok((folder.place.clone(), Arc::new(folder.look(self)?)));
        let folders = self.current()?.spec.folders().into_iter().map(look).collect::<Result<_>>()?;
        self.assemble("now".to_owned(), machine, folders)
    }

    pub(crate) fn view_of(&self, number: u64, state: &State) -> Result<View> {
        let store = &self.engine.store;
        // Where a directory is on the host may have changed, and where the sandbox has it may not.
        let view = |folder: Tracked| Ok((folder.place.clone(), Arc::new(folder.view(store, state)?)));
        let folders = self.spec.folders().into_iter().map(view).collect::<Result<_>>()?;
        self.assemble(self.name.checkpoint(number).to_string(), self.machine_of(state)?, folders)
    }

    /// Checkpoint `number` with other versions of the host directories, which are given by slot.
    pub(crate) fn view_with(&self, number: u64, name: String, folders: Vec<Arc<FolderView>>) -> Result<View> {
        let places = self.spec.folders().into_iter().map(|folder| folder.place);
        self.assemble(name, self.machine_of(&self.state(number)?)?, places.zip(folders).collect())
    }

    fn machine_of(&self, state: &State) -> Result<Option<(Blocks, Option<Vec<Process>>)>> {
        let State::Machine(state) = state else { return Ok(None) };
        Ok(Some((state.disk, state.processes(&self.engine.store)?)))
    }

    fn assemble(
        &self,
        name: String,
        machine: Option<(Blocks, Option<Vec<Process>>)>,
        mut folders: Vec<(TreePath, Arc<FolderView>)>,
    ) -> Result<View> {
        let backing = match machine {
            Some((disk, processes)) => Backing::Machine(
                Arc::new(MachineTree { disk: Ext4::open(&self.engine.store, disk)?, mounts: folders }),
                processes,
            ),
            None => Backing::Folder(folders.swap_remove(0).1),
        };
        Ok(View { name, backing })
    }

    pub(crate) fn compare(&self, from: &View, to: &View) -> Result<Diff> {
        let (old, new) = (from.files(), to.files());
        let files::Changes { mut files, left_out } = self.walk(from, to)?;
        let packages::Report { changes: packages, mut unread, owned } =
            packages::compare(&self.engine, [&old, &new], &files)?;
        for file in files.iter_mut().filter(|file| file.noise.is_none() && owned.covers(&file.path)) {
            file.noise = Some(Noise::Package);
        }
        noise::fold_directories(&mut files);
        renames::detect(&mut files, &old, &new)?;
        let processes = match (&from.backing, &to.backing) {
            (Backing::Machine(_, Some(old)), Backing::Machine(_, Some(new))) => processes::compare(old, new),
            (Backing::Machine(..), _) => {
                unread
                    .push(Unread { path: None, reason: "the machine did not list its processes".to_owned() });
                Vec::new()
            }
            _ => Vec::new(),
        };
        let store = Arc::clone(&self.engine.store);
        Ok(Diff {
            from: from.name.clone(),
            to: to.name.clone(),
            files,
            packages,
            processes,
            unread,
            left_out,
            outside: Vec::new(),
            base: TreePath::default(),
            unfolded: Vec::new(),
            old,
            new,
            store,
        })
    }

    /// Cheaper than a whole [`Diff`]: no packages and no renames.
    pub(crate) fn changed_files(&self, from: &View, to: &View) -> Result<Vec<FileChange>> {
        Ok(self.walk(from, to)?.files)
    }

    /// Like [`changed_files`](Self::changed_files), with renames.
    pub(crate) fn changed_and_renamed(&self, from: &View, to: &View) -> Result<Vec<FileChange>> {
        let mut files = self.changed_files(from, to)?;
        renames::detect(&mut files, &from.files(), &to.files()).map(|()| files)
    }

    pub(crate) fn walk(&self, from: &View, to: &View) -> Result<files::Changes> {
        let (old, new, reporter) = (from.files(), to.files(), &*self.engine.reporter);
        match (&from.backing, &to.backing) {
            (Backing::Machine(a, _), Backing::Machine(b, _)) => {
                let touched = Touched::between(&a.disk, &b.disk, &self.directory().join("disk-index.db"));
                walk_changes(
                    &old,
                    &new,
                    &|a, b| touched.is_same(a, b) || folder::same_subtree(a, b),
                    reporter,
                )
            }
            _ => walk_changes(&old, &new, &folder::same_subtree, reporter),
        }
    }
}
