//! A kind of sandbox whose live files are a map in memory. Like a machine, it goes back as a whole.
//!
//! It is also the smallest example of a [`Backend`].

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use belay_base::error::{Error, Result};
use belay_base::ids::{CheckpointNumber, StepNumber};
use belay_base::path::TreePath;
use belay_base::risk::{Place, Risk};
use belay_catalog::checkpoints::Cause;
use belay_catalog::moves::{HeadMove, Outcome};
use belay_history::access::Access;
use belay_history::capture::{NewCheckpoint, insert_checkpoint, register};
use belay_history::draft::Draft;
use belay_history::host::Host;
use belay_history::sandbox::{
    AgentRules, Backend, Capabilities, Contents, Engine, Locked, LockedBackend, ReadFolders, Sandbox,
    SandboxKind, SandboxState, Supervisor, SystemPaths, Wiring,
};
use belay_history::state::{SavedMemory, SavedState, State};
use belay_history::tracked::{FolderSpec, Tracked};
use belay_store::testing::{limit_of, save};
use belay_store::{Hash, Live, Store, Writer};
use belay_tree::changes::{Changes, walk_changes};
use belay_tree::files::Files;
use belay_tree::snapshot::{Body, Entry, Meta, Snapshot};
use belay_tree::view::unsaved::Unsaved;
use belay_tree::view::{FolderView, same_subtree};
use belay_undo::apply::{Applied, apply};
use belay_undo::request::{Goal, Request};

use crate::steps::beginning::Beginning;
use crate::steps::open::in_step;

thread_local! {
    /// The text of each live file, by name. Every test has a thread of its own.
    static LIVE: RefCell<BTreeMap<String, String>> = RefCell::default();
}

/// A store with one sandbox, which starts with no files.
pub(super) struct Scene {
    pub(super) sandbox: Sandbox,
    _store: tempfile::TempDir,
}

impl Scene {
    pub(super) fn new() -> Self {
        LIVE.take();
        let directory = tempfile::tempdir().unwrap();
        // There is no such program, so no helper starts.
        let host = Host {
            limits: limit_of(1 << 30),
            ..Host::new(directory.path().join("store"), directory.path().join("belay"))
        };
        let wiring = Wiring {
            load_backend: |_| Ok(Arc::new(InMemory)),
            mark_images: |_, _| Ok(()),
            agents: AgentRules::NONE,
        };
        let engine = Engine::open(host, wiring).unwrap();
        let empty: State = Arc::new(Saved(save(&engine.store, |writer| {
            live_view(&engine.store).unwrap().save(writer).unwrap()
        })));
        Self {
            sandbox: register(&engine, &"memo".parse().unwrap(), &InMemory, &empty, None).unwrap(),
            _store: directory,
        }
    }

    /// Opens the store again, as the next command would. Nothing that the scene has cached or mapped is shared.
    pub(super) fn next_command(&self) -> Engine {
        Engine::open(self.sandbox.engine.host().clone(), self.sandbox.engine.wiring).unwrap()
    }

    /// Writes a file outside any step.
    pub(super) fn write(&self, name: &str, text: &str) {
        LIVE.with_borrow_mut(|files| files.insert(name.to_owned(), text.to_owned()));
    }

    /// Records a step whose command is `line`, and which does what `work` does.
    pub(super) fn run(&self, line: &str, work: impl FnOnce()) {
        let risk = Risk::of(line, Place::anywhere());
        let beginning = Beginning::new(&self.sandbox, line, line, &risk);
        in_step(&self.sandbox, &beginning, "run", || {
            work();
            Ok(())
        })
        .unwrap();
    }

    /// Records one step for each name, which writes a file of that name.
    pub(super) fn steps(&self, names: &[&str]) {
        names.iter().for_each(|name| self.run(&format!("touch {name}"), || self.write(name, name)));
    }

    pub(super) fn apply(&self, goal: Goal) -> Result<Applied> {
        apply(&self.sandbox, &Request::new(goal), None)
    }

    pub(super) fn rewind(&self, number: u64) {
        self.apply(Goal::Rewind(CheckpointNumber(number))).unwrap();
    }

    pub(super) fn files(&self) -> Vec<String> {
        LIVE.with_borrow(|files| files.keys().cloned().collect())
    }

    /// The number of each checkpoint, with its parent's.
    pub(super) fn parents(&self) -> Vec<(u64, Option<u64>)> {
        let checkpoints = self.sandbox.checkpoints().unwrap().into_iter();
        checkpoints.map(|one| (one.id.number().0, one.parent.map(|parent| parent.number().0))).collect()
    }

    pub(super) fn numbers(&self) -> Vec<u64> {
        self.parents().into_iter().map(|(number, _)| number).collect()
    }
}

pub(super) fn undo(step: u64) -> Goal {
    Goal::Undo(vec![StepNumber(step)])
}

fn live_view(store: &Arc<Store>) -> Result<FolderView> {
    let entry =
        |name: &str, body| Entry { name: name.into(), meta: Meta { mode: 0o755, ..Meta::default() }, body };
    let unsaved = Arc::new(Unsaved::default());
    let root = entry("", Body::directory(&[], &*unsaved)?);
    let empty = FolderView::new(
        store,
        0,
        Snapshot { root, exists: true, has_rights: true, left_out: Vec::new() },
        unsaved,
    );
    let file =
        |(name, text): (&String, &String)| Ok(entry(name, empty.make_file(text.clone().into_bytes())?));
    let files = LIVE.with_borrow(|files| files.iter().map(file).collect::<Result<Vec<_>>>())?;
    Ok(empty.with_root(entry("", empty.make_directory(&files)?)))
}

/// The hash of a snapshot of the files.
#[derive(Clone, Copy)]
struct Saved(Hash);

impl Saved {
    fn view(state: &State, store: &Arc<Store>) -> Result<FolderView> {
        let hash = serde_json::from_str(&state.to_json()).map_err(Error::damaged)?;
        Ok(FolderView::new(store, 0, store.get_value(hash)?, Arc::default()))
    }
}

impl SavedState for Saved {
    fn to_json(&self) -> String {
        serde_json::json!(self.0).to_string()
    }

    fn snapshots(&self) -> Vec<Hash> {
        Vec::new()
    }

    fn with_snapshots(&self, _: &[Hash]) -> State {
        Arc::new(*self)
    }

    fn mark(&self, store: &Store, live: &mut Live) -> Result<()> {
        Snapshot::mark(self.0, store, live)
    }

    fn memory(&self) -> Option<&dyn SavedMemory> {
        None
    }

    fn for_archive(&self, _: bool) -> State {
        Arc::new(*self)
    }
}

struct InMemory;

impl Backend for InMemory {
    fn kind(&self) -> SandboxKind {
        SandboxKind::Machine
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            isolates_programs: true,
            saves_system_files: true,
            saves_processes: true,
            ..Capabilities::default()
        }
    }

    fn to_json(&self) -> String {
        "{}".to_owned()
    }

    fn directories(&self) -> Vec<Tracked> {
        Vec::new()
    }

    fn root(&self) -> Option<&FolderSpec> {
        None
    }

    fn with_directory(&self, _: usize, _: FolderSpec) -> Result<Arc<dyn Backend>> {
        Err(Error::usage("it has no directories"))
    }

    fn private_copies(&self) -> Option<&str> {
        None
    }

    fn access(&self) -> Option<&Access> {
        None
    }

    fn with_access(&self, _: Access) -> Arc<dyn Backend> {
        unreachable!("it has no network")
    }

    fn read_state(&self, json: &str) -> Result<State> {
        Ok(Arc::new(Saved(serde_json::from_str(json).map_err(Error::damaged)?)))
    }

    fn mark(&self, _: &Store, _: &mut Live) -> Result<()> {
        Ok(())
    }

    fn status(&self, _: &Sandbox) -> Result<SandboxState> {
        Ok(SandboxState::Running)
    }

    fn contents(&self, sandbox: &Sandbox, state: Option<&State>, _: ReadFolders) -> Result<Contents> {
        let store = &sandbox.engine.store;
        let view = state.map_or_else(|| live_view(store), |state| Saved::view(state, store))?;
        Ok(Contents { files: view.into_files(&TreePath::machine_root()), processes: None })
    }

    fn changes(&self, sandbox: &Sandbox, old: &Files, new: &Files) -> Result<Changes> {
        walk_changes(old, new, &same_subtree, &*sandbox.engine.reporter)
    }

    fn unsaved_host_edits(&self, _: &Sandbox, _: &[Arc<FolderView>]) -> Result<Vec<TreePath>> {
        Ok(Vec::new())
    }

    fn locked<'a>(&self, sandbox: &'a Locked) -> Box<dyn LockedBackend + 'a> {
        Box::new(LockedInMemory(sandbox))
    }
}

struct LockedInMemory<'a>(&'a Sandbox);

impl LockedBackend for LockedInMemory<'_> {
    fn capture(&self, draft: &Draft) -> Result<CheckpointNumber> {
        let (sandbox, store) = (self.0, &self.0.engine.store);
        let (head, live) = (sandbox.head_number()?, live_view(store)?);
        if draft.cause != Cause::Manual
            && Saved::view(&sandbox.state(head)?, store)?.snapshot == live.snapshot
        {
            return Ok(head);
        }
        let writer = Writer::new(store, &*sandbox.engine.reporter)?;
        let new = NewCheckpoint::new(Arc::new(Saved(live.save(&writer)?)), Instant::now(), Vec::new());
        writer.commit(|db, bytes| insert_checkpoint(sandbox.rows(db), draft, &new, bytes))
    }

    fn capture_as_it_is(&self, draft: &Draft, _: &[TreePath]) -> Result<CheckpointNumber> {
        self.capture(draft)
    }

    fn rewind(&self, wanted: &HeadMove) -> Result<Outcome> {
        let saved = self.capture(&Draft::new(Cause::Rewind, &wanted.actor))?;
        let view = Saved::view(&self.0.state(wanted.target)?, &self.0.engine.store)?;
        let read = |file: &Entry| Ok((file.name.to_string(), String::from_utf8(view.read(file)?).unwrap()));
        LIVE.set(view.entries(&view.snapshot.root.body)?.iter().map(read).collect::<Result<_>>()?);
        self.0.write(|rows| rows.record_move(wanted, saved))?;
        Ok(Outcome { saved, left_alone: Vec::new(), warnings: Vec::new() })
    }

    fn restore_system_files(&self, _: &State, _: CheckpointNumber, _: SystemPaths) -> Result<()> {
        Err(Error::usage("it goes back only as a whole"))
    }

    fn supervisor(&self) -> Option<&dyn Supervisor> {
        None
    }
}
