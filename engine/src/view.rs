//! A [`View`] is a sandbox at one moment: its files, and for a machine its processes. Two views give a [`Diff`].

use std::sync::Arc;

use belay_base::error::Result;
use belay_base::path::TreePath;
use belay_store::Blocks;
use belay_tree::changes::{Changes, FileChange, detect_renames, walk_changes};
use belay_tree::diff::Diff;
use belay_tree::files::Files;
use belay_tree::view::{FolderView, same_subtree};
use belay_wire::Process;

use crate::folder::Tracked;
use crate::machine::MachineTree;
use crate::machine::ext4::{Ext4, Touched};
use crate::sandbox::Sandbox;
use crate::timeline::{Moment, State};

pub(crate) struct View {
    name: String,
    backing: Backing,
}

enum Backing {
    Folder(Arc<FolderView>),
    /// A machine's files and processes. The processes are `None` if the guest did not answer.
    Machine(Arc<MachineTree>, Option<Vec<Process>>),
}

impl View {
    /// The machine's processes. Empty if they are unknown.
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
        // A directory's host path may have changed since this handle was made, but its path in the sandbox cannot.
        let view = |folder: Tracked| Ok((folder.place.clone(), Arc::new(folder.view(store, state)?)));
        let folders = self.spec.folders().into_iter().map(view).collect::<Result<_>>()?;
        self.assemble(self.name.checkpoint(number).to_string(), self.machine_of(state)?, folders)
    }

    /// A view of checkpoint `number` whose host directories are replaced by `folders`, given in slot order.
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
        let (names, trees) = ([from, to].map(|view| view.name.clone()), [from.files(), to.files()]);
        let mut diff =
            Diff::new(names, trees, self.walk(from, to)?, &self.engine.store, &*self.engine.reporter)?;
        if let (Backing::Machine(_, old), Backing::Machine(_, new)) = (&from.backing, &to.backing) {
            diff.compare_processes(old.as_deref().zip(new.as_deref()));
        }
        Ok(diff)
    }

    /// The changed files alone. This is cheaper than a whole [`Diff`], since it skips packages and renames.
    pub(crate) fn changed_files(&self, from: &View, to: &View) -> Result<Vec<FileChange>> {
        Ok(self.walk(from, to)?.files)
    }

    /// Like [`changed_files`](Self::changed_files), but also detects renames.
    pub(crate) fn changed_and_renamed(&self, from: &View, to: &View) -> Result<Vec<FileChange>> {
        let mut files = self.changed_files(from, to)?;
        detect_renames(&mut files, &from.files(), &to.files()).map(|()| files)
    }

    pub(crate) fn walk(&self, from: &View, to: &View) -> Result<Changes> {
        let (old, new, reporter) = (from.files(), to.files(), &*self.engine.reporter);
        match (&from.backing, &to.backing) {
            (Backing::Machine(a, _), Backing::Machine(b, _)) => {
                let touched = Touched::between(&a.disk, &b.disk, &self.directory().join("disk-index.db"));
                walk_changes(&old, &new, &|a, b| touched.is_same(a, b) || same_subtree(a, b), reporter)
            }
            _ => walk_changes(&old, &new, &same_subtree, reporter),
        }
    }
}
