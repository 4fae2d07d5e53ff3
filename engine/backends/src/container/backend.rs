//! A container as a [`Backend`].

use std::path::Path;
use std::sync::Arc;

use belay_base::error::{Error, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::path::{TreePath, host_path, path_bytes};
use belay_base::sys::processes::Process;
use belay_catalog::moves::{HeadMove, Outcome};
use belay_history::access::Access;
use belay_history::capture::save_directories;
use belay_history::draft::Draft;
use belay_history::sandbox::{
    Backend, Capabilities, Container, Contents, Locked, LockedBackend, ReadFolders, Sandbox, SandboxKind,
    SandboxState, Supervisor, SystemPaths,
};
use belay_history::state::State;
use belay_history::tracked::{Enclosure, FolderSpec, Purpose, Tracked};
use belay_store::{Live, Sink, Store, Writer, encode};
use belay_tree::changes::{Changes, walk_changes};
use belay_tree::files::Files;
use belay_tree::mounted::MountedTree;
use belay_tree::view::{FolderView, same_subtree};
use belay_wire::container::{Chore, Resident};
use serde_json::json;

use super::spec::ContainerSpec;
use super::state::ContainerState;
use super::{chores, init, stale};
use crate::folder::{repository_of, rewind_directories};
use crate::supervised::control::{self, Control};

impl Backend for ContainerSpec {
    fn kind(&self) -> SandboxKind {
        SandboxKind::Container
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            isolates_programs: true,
            lists_processes: true,
            has_supervisor: true,
            ..Capabilities::default()
        }
    }

    fn to_json(&self) -> String {
        json!({"container": self}).to_string()
    }

    fn directories(&self) -> Vec<Tracked> {
        let layer = (self.layer.clone(), TreePath::machine_root(), Purpose::Layer);
        let folders = self.folders.iter().map(|own| (own.folder.clone(), own.place.clone(), Purpose::Root));
        let repository =
            repository_of(self.project()).map(|(spec, place)| (spec, place, Purpose::Repository));
        let enclosure: Arc<dyn Enclosure> = Arc::new(self.clone());
        let track = |(index, (spec, place, purpose))| Tracked {
            index,
            spec,
            place,
            is_read_only: false,
            purpose,
            enclosure: Some(Arc::clone(&enclosure)),
        };
        [layer].into_iter().chain(folders).chain(repository).enumerate().map(track).collect()
    }

    fn root(&self) -> Option<&FolderSpec> {
        None
    }

    fn with_directory(&self, index: usize, directory: FolderSpec) -> Result<Arc<dyn Backend>> {
        let mut spec = self.clone();
        spec.set_directory(index, directory);
        Ok(Arc::new(spec))
    }

    fn private_copies(&self) -> Option<&str> {
        self.copies.as_deref()
    }

    fn access(&self) -> Option<&Access> {
        Some(&self.access)
    }

    fn with_access(&self, access: Access) -> Arc<dyn Backend> {
        Arc::new(Self { access, ..self.clone() })
    }

    fn read_state(&self, json: &str) -> Result<State> {
        ContainerState::parse(json)
    }

    /// A container's settings refer to no stored data.
    fn mark(&self, _: &Store, _: &mut Live) -> Result<()> {
        Ok(())
    }

    fn status(&self, sandbox: &Sandbox) -> Result<SandboxState> {
        control::state(sandbox)
    }

    fn contents(&self, sandbox: &Sandbox, state: Option<&State>, folders: ReadFolders) -> Result<Contents> {
        let mut mounts = folders()?;
        let tree = MountedTree { base: mounts.remove(0).1, mounts };
        // The files can be read even if the list of processes is lost to damage.
        let processes =
            self.residents(sandbox, state).ok().map(|all| all.into_iter().map(|own| own.process).collect());
        Ok(Contents { files: Files { tree: Arc::new(tree), root: TreePath::machine_root() }, processes })
    }

    fn changes(&self, sandbox: &Sandbox, old: &Files, new: &Files) -> Result<Changes> {
        walk_changes(old, new, &same_subtree, &*sandbox.engine.reporter)
    }

    /// A container writes to its project as any program on the host does, so no edit is known to be only the host's.
    fn unsaved_host_edits(&self, _: &Sandbox, _: &[Arc<FolderView>]) -> Result<Vec<TreePath>> {
        Ok(Vec::new())
    }

    fn container(&self) -> Option<&dyn Container> {
        Some(self)
    }

    fn locked<'a>(&self, sandbox: &'a Locked) -> Box<dyn LockedBackend + 'a> {
        Box::new(LockedContainer(Control(sandbox)))
    }
}

impl ContainerSpec {
    pub(crate) fn set_directory(&mut self, index: usize, directory: FolderSpec) {
        match index.checked_sub(1) {
            None => self.layer = directory,
            Some(index) if index < self.folders.len() => self.folders[index].folder = directory,
            Some(_) => {
                self.folders[0].folder.repository.iter_mut().for_each(|own| own.root = directory.root.clone())
            }
        }
    }
}

impl Enclosure for ContainerSpec {
    fn init(&self) -> Option<Process> {
        init::find(self)
    }

    fn home(&self) -> &TreePath {
        &self.home
    }

    fn real_home(&self) -> &Path {
        host_path(&self.host.real_home)
    }

    fn hidden_in_home(&self) -> Vec<TreePath> {
        let all = self
            .hidden_paths()
            .into_iter()
            .chain(self.linked_settings())
            .chain(self.filtered_files().into_iter().map(|(path, _)| path));
        // What is mounted in the home is saved by itself, or is not the container's to change.
        let mounted =
            self.directories().into_iter().skip(1).map(|own| host_path(own.place.as_bytes()).to_owned());
        let mounted = mounted.chain(self.host.read_only.iter().map(|path| host_path(path).to_owned()));
        all.chain(mounted)
            .filter_map(|path| {
                TreePath::default().resolve(path_bytes(path.strip_prefix(self.real_home()).ok()?))
            })
            .collect()
    }

    fn agent_state(&self) -> Vec<String> {
        self.host.agents.iter().flat_map(|files| files.state.clone()).collect()
    }
}

impl Container for ContainerSpec {
    fn project(&self) -> &FolderSpec {
        &self.folders[0].folder
    }

    fn residents(&self, sandbox: &Sandbox, state: Option<&State>) -> Result<Vec<Resident>> {
        let Some(state) = state else { return chores::residents(sandbox, self) };
        ContainerState::of(state)?
            .residents
            .map_or(Ok(Vec::new()), |list| sandbox.engine.store.get_value(list))
    }

    fn with_residents(
        &self,
        sandbox: &Sandbox,
        state: &State,
        except: &[u32],
        writer: &Writer,
    ) -> Result<State> {
        let (mut all, mut state) = (chores::residents(sandbox, self)?, ContainerState::of(state)?.clone());
        all.retain(|own| !except.contains(&own.process.pid));
        state.residents = (!all.is_empty()).then(|| writer.put(&encode(&all))).transpose()?;
        Ok(Arc::new(state))
    }

    fn show_layer(&self, sandbox: &Sandbox, paths: &[TreePath]) -> Result<()> {
        chores::ask(sandbox, self, Chore::Refresh)?;
        if stale::is_any_stale(self, paths) {
            chores::ask(sandbox, self, Chore::MountHomeAgain)?;
        }
        Ok(())
    }
}

/// A container's files are on the host, so it is saved and rewound without being started.
struct LockedContainer<'a>(Control<'a>);

impl LockedBackend for LockedContainer<'_> {
    fn capture(&self, draft: &Draft) -> Result<CheckpointNumber> {
        self.capture_as_it_is(draft, &[])
    }

    fn capture_as_it_is(&self, draft: &Draft, discard: &[TreePath]) -> Result<CheckpointNumber> {
        save_directories(self.0.0, draft, discard)
    }

    fn rewind(&self, wanted: &HeadMove) -> Result<Outcome> {
        rewind_directories(self.0.0, wanted)
    }

    fn restore_system_files(&self, _: &State, _: CheckpointNumber, _: SystemPaths) -> Result<()> {
        Err(Error::usage(format!("{} cannot change the system's files", self.0.0.name)))
    }

    fn supervisor(&self) -> Option<&dyn Supervisor> {
        Some(&self.0)
    }
}
