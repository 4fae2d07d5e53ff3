//! A running machine with its mounts and network, which are saved and rewound together.

use std::sync::Arc;
use std::time::Instant;

use belay_base::error::{Error, ErrorKind, Remedy, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::names::CheckpointId;
use belay_base::path::TreePath;
use belay_base::progress::Silent;
use belay_catalog::Transaction;
use belay_catalog::checkpoints::Cause;
use belay_catalog::moves::{HeadMove, Outcome};
use belay_history::capture::{NewCheckpoint, insert_checkpoint, save_directories};
use belay_history::draft::Draft;
use belay_history::host_edits::note_host_edits;
use belay_history::restore::put_back::put_back;
use belay_history::sandbox::Sandbox;
use belay_history::scan;
use belay_history::scan::Scans;
use belay_history::spans::traced;
use belay_history::thinning::prune::drop_unreached;
use belay_store::{Blocks, Writer};
use belay_tracing::TraceContext;
use belay_undo::transitions;
use belay_undo::whole_system::sparing_host_edits;
use belay_wire::inside::{RestoreCause, Restored};
use belay_wire::{Process, ToHost};

use super::logins::Logins;
use super::mount;
use super::mount::{Hold, HostEdits, Loaded, MountSpec, MountState};
use super::spec::MachineSpec;
use super::state::MachineState;
use super::vm::Vm;
use crate::supervised::channel::Channel;
use crate::supervised::inside::Requests;
use crate::supervised::network::gateway::Gateway;

const UNRESPONSIVE: &str = "the machine does not answer; rewind to an earlier checkpoint";
const FORCED: &str =
    "the machine did not flush its disk in time and was saved as it was, so its files may be behind";

/// What the machine does after a checkpoint has copied its changes.
#[derive(Clone, Copy, PartialEq)]
enum Then {
    Resume,
    StayPaused,
}

pub struct Live {
    pub sandbox: Sandbox,
    spec: MachineSpec,
    pub vm: Vm,
    pub mounts: Arc<mount::Server>,
    pub gateway: Arc<Gateway>,
    requests: Arc<Requests>,
    /// Blocks FUSE requests while the machine is paused for a rewind or a stop, since a reply would change its memory.
    hold: Option<Hold>,
    /// The span of the request being served.
    pub caller: Option<TraceContext>,
}

impl Live {
    /// Creates a halted machine. `on_end` is called if the machine ever ends by itself.
    pub fn new(sandbox: &Sandbox, on_end: impl Fn() + Send + Sync + 'static) -> Result<Self> {
        let spec = MachineSpec::of(sandbox)?.clone();
        let mut vm = Vm::new(
            &sandbox.engine,
            spec.hardware,
            spec.image.state.accelerator,
            sandbox.name.as_str(),
            on_end,
        )?;
        vm.logins = Logins::of(sandbox);
        let mounts = Arc::new(mount::Server::start(
            &spec.mounts,
            spec.owner(),
            &(Arc::clone(&vm.channel) as _),
            sandbox.directory().join("idle"),
        ));
        let gateway = Gateway::new(sandbox, &vm.channel);
        let requests = Requests::new(sandbox, &vm.channel);
        route_requests(&vm.channel, Arc::clone(&mounts), Arc::clone(&gateway), Arc::clone(&requests));
        Ok(Self { sandbox: sandbox.clone(), spec, vm, mounts, gateway, requests, hold: None, caller: None })
    }

    /// Starts the machine from head, or from the target of `rewind`. Without a rewind, no mount is written to.
    pub fn start(&mut self, rewind: Option<&HeadMove>, boot: bool) -> Result<Outcome> {
        let mut outcome = match rewind {
            Some(wanted) => self.save_mounts(wanted).and_then(|guard| self.move_to(wanted, guard))?,
            None => {
                let saved = self.sandbox.head_number()?;
                let cause = match self.sandbox.checkpoint_at(saved)?.cause {
                    _ if self
                        .spec
                        .access
                        .throwaway
                        .as_ref()
                        .is_some_and(|throwaway| throwaway.freezes_agents) =>
                    {
                        RestoreCause::Check
                    }
                    Cause::Stop => RestoreCause::Start,
                    Cause::Create => RestoreCause::Fork,
                    _ => RestoreCause::Recovery,
                };
                let restored = message_after(cause, &self.sandbox.name.checkpoint(saved));
                let warnings = traced(self.under_caller(tracing::info_span!("restore")), || {
                    self.enter(saved, boot, restored)
                })?;
                if self.sandbox.read(|rows| rows.is_running())? {
                    self.mounts.count_all_as_written();
                }
                Outcome { saved, left_alone: Vec::new(), warnings }
            }
        };
        outcome.warnings.extend(self.gateway.publish_all(&self.spec.access.published));
        self.sandbox.write(|rows| rows.set_running(true)).map(|()| outcome)
    }

    pub fn checkpoint(&mut self, draft: &Draft) -> Result<CheckpointNumber> {
        self.save(draft, &[], Then::Resume)
    }

    pub fn save_anew(&mut self) -> Result<CheckpointNumber> {
        self.vm.forget_baseline()?;
        self.mounts.forget_saved();
        self.checkpoint(&Draft::new(Cause::Watch, "belay"))
    }

    pub fn stop(&mut self, actor: &str) -> Result<CheckpointNumber> {
        let number = self.save(&Draft::new(Cause::Stop, actor), &[], Then::StayPaused)?;
        self.halt("the machine was stopped", false);
        self.sandbox.write(|rows| rows.set_running(false)).map(|()| number)
    }

    pub(crate) fn halt(&mut self, reason: &str, keep_terminals: bool) {
        self.mounts.follow(false);
        self.vm.halt(reason, keep_terminals);
        self.requests.cancel_all();
        self.gateway.reset();
        self.hold = None;
    }

    fn resume(&mut self) -> Result<()> {
        self.hold = None;
        self.vm.resume()
    }

    pub fn rewind(&mut self, wanted: &HeadMove) -> Result<Outcome> {
        let (target, options) = (MachineState::at(&self.sandbox, wanted.target)?, &wanted.options);
        let is_discarded = options.discard.iter().any(TreePath::is_root);
        if !is_discarded && !must_boot(&target, options.boot) {
            self.vm.expect_load(&target);
        }
        let guard = match is_discarded {
            true => {
                self.hold = Some(self.mounts.hold());
                self.vm.pause().and_then(|()| self.save_mounts(wanted))
            }
            false => {
                let draft = Draft::new(Cause::Rewind, &wanted.actor);
                Ok(self.save(&draft, &options.discard, Then::StayPaused).map_err(offer_discard)?)
            }
        };
        let moved = guard.and_then(|guard| {
            traced(self.under_caller(tracing::info_span!("check")), || {
                self.verify(&MachineState::at(&self.sandbox, guard)?, &target, options.boot)
            })
            .map_err(|error| error.within("nothing was changed"))?;
            self.move_to(wanted, guard)
        });
        let name = self.sandbox.name.clone();
        let reached = self.sandbox.head_number()?;
        match &moved {
            Ok(_) => {}
            Err(_) if self.vm.is_paused() => return self.resume().and(moved),
            // The mounts have changed since the guard was saved, so the guard's programs must not run on them.
            Err(error) if self.sandbox.journal()?.is_some() => {
                self.halt("a rewind failed", false);
                return Err(error.clone().with_hint("the next command on this sandbox completes the rewind"));
            }
            Err(_) => {
                self.halt("a rewind failed", true);
                self.vm.forget_memory()?;
                self.enter(reached, false, Restored::default())?;
            }
        }
        self.vm.channel.rejoin_terminals(&format!("belay: {name} is at {}", name.checkpoint(reached)));
        moved.map_err(|error| error.within("the machine runs on as it was"))
    }

    /// Saves and returns the current disk, with the list of processes.
    pub fn look(&mut self) -> Result<(Blocks, Option<Vec<Process>>)> {
        let record = |db: &Transaction, disk| self.sandbox.rows(db).set_live_disk(disk);
        // This runs before each rewind, so it gets the same extra store space as a guard. It is not traced.
        let writer = Writer::for_guard(&self.sandbox.engine.store, &Silent)?;
        tracing::subscriber::with_default(tracing::subscriber::NoSubscriber::new(), || {
            self.vm.save_disk(writer, record)
        })
    }

    fn under_caller(&self, span: tracing::Span) -> tracing::Span {
        self.caller.iter().for_each(|caller| caller.adopt(&span));
        span
    }

    /// Takes a checkpoint and returns its number. After a failure, the machine keeps running.
    fn save(&mut self, draft: &Draft, discard: &[TreePath], then: Then) -> Result<CheckpointNumber> {
        let started = Instant::now();
        let span = self.under_caller(draft.span(&self.sandbox.name));
        let Self { sandbox, vm, mounts, gateway, hold: paused, .. } = self;
        let store = &*sandbox.engine.store;
        let saved = traced(span.clone(), || {
            let writer = if then == Then::Resume {
                Writer::new(store, &Silent)
            } else {
                Writer::for_guard(store, &Silent)
            }?;
            gateway.saving(sandbox.read(|rows| rows.next_checkpoint())?);
            let frozen = Instant::now();
            let (still, hold) = vm.still(|| mounts.hold())?;
            if then == Then::Resume {
                vm.resume()?;
            }
            let (pause, is_forced) = (frozen.elapsed(), still.is_forced);
            let (captured, scans) =
                (mounts.capture(&writer)?, Scans::take(sandbox, draft, discard, &writer)?);
            *paused = (then == Then::StayPaused).then_some(hold);
            let state = |(snapshot, nodes)| MountState { snapshot, nodes: Some(nodes) };
            let states = scans.snapshots().into_iter().zip(captured.nodes()).map(state).collect();
            let warnings = is_forced.then(|| FORCED.to_owned()).into_iter().chain(scans.warnings()).collect();
            let number = vm.save(still, states, writer, |db, state, bytes| {
                let capture = NewCheckpoint {
                    state: Arc::new(state.clone()),
                    started,
                    pause,
                    warnings,
                    is_forced,
                    span,
                };
                scans.record_bases(sandbox.rows(db))?;
                insert_checkpoint(sandbox.rows(db), draft, &capture, bytes)
            })?;
            // If this fails, all changes in the mounts count as made by the guest.
            note_host_edits(sandbox, number, &captured.written).unwrap_or_else(|error| eprintln!("{error}"));
            mounts.accept(&captured);
            scans.remember(sandbox, number);
            Ok(number)
        });
        if saved.is_err() && self.vm.is_paused() {
            self.resume()?;
        }
        saved.map_err(|error| scan::name_largest(error, &self.sandbox, draft.cause == Cause::Rewind, discard))
    }

    /// Saves a guard of the mounts alone, for a rewind in which the machine itself has nothing to save.
    fn save_mounts(&self, wanted: &HeadMove) -> Result<CheckpointNumber> {
        let sandbox = Sandbox {
            engine: self.sandbox.engine.with_host(|host| host.trace_parent.clone_from(&self.caller)),
            ..self.sandbox.clone()
        };
        save_directories(&sandbox, &Draft::new(Cause::Rewind, &wanted.actor), &wanted.options.discard)
    }

    /// Reads back all the disk and memory data that the move from `live` to `target` needs.
    fn verify(&self, live: &MachineState, target: &MachineState, boot: bool) -> Result<()> {
        let store = &*self.sandbox.engine.store;
        store.verify_blocks(&live.disk.changes_to(store, target.disk)?)?;
        if !must_boot(target, boot) {
            store.verify_blocks(&live.memory.changes_to(store, target.memory)?)?;
            store.get(target.devices)?;
        }
        Ok(())
    }

    fn move_to(&mut self, wanted: &HeadMove, guard: CheckpointNumber) -> Result<Outcome> {
        let spared = sparing_host_edits(&self.sandbox, wanted)?;
        let edits = if wanted.options.keep_mounts || spared.target != wanted.target {
            HostEdits::Announce
        } else {
            HostEdits::Quiet
        };
        let moved = self.move_exactly_to(&spared, guard, edits);
        if moved.is_err() && spared.target != wanted.target {
            drop_unreached(&self.sandbox, spared.target)?;
        }
        moved
    }

    /// Restores the mounts and the machine. The mounts' old files are deleted only once the machine has loaded, and the
    /// machine runs only after that deletion.
    fn move_exactly_to(
        &mut self,
        wanted: &HeadMove,
        guard: CheckpointNumber,
        edits: HostEdits,
    ) -> Result<Outcome> {
        let (sandbox, options) = (self.sandbox.clone(), &wanted.options);
        traced(self.under_caller(tracing::info_span!("restore")), || {
            let boot = must_boot(&MachineState::at(&sandbox, wanted.target)?, options.boot);
            let loaded = self.read_mounts(wanted.target, boot)?;
            let transitions = transitions::from_guard(&sandbox, guard, wanted.target)?;
            let mut outcome = put_back(&sandbox, wanted, guard, transitions, || {
                self.halt("the machine was rewound while this ran", true);
                if options.discard.iter().any(TreePath::is_root) {
                    self.vm.forget_memory()?;
                }
                self.load(wanted.target, boot)
            })?;
            outcome.warnings.extend(self.run(loaded, boot, wanted.restored(), edits)?);
            sandbox.engine.store.write(|db| sandbox.rows(db).record_move(wanted, outcome.saved))?;
            Ok(outcome)
        })
    }

    /// Starts the halted machine from a checkpoint. Returns warnings.
    fn enter(&mut self, number: CheckpointNumber, boot: bool, restored: Restored) -> Result<Vec<String>> {
        let boot = must_boot(&MachineState::at(&self.sandbox, number)?, boot);
        let loaded = self.read_mounts(number, boot)?;
        self.load(number, boot)?;
        let is_same_folder = matches!(restored.cause, RestoreCause::Start | RestoreCause::Recovery);
        self.run(loaded, boot, restored, if is_same_folder { HostEdits::Announce } else { HostEdits::Quiet })
    }

    fn read_mounts(&self, number: CheckpointNumber, boot: bool) -> Result<Vec<Loaded>> {
        mount::Server::read(
            &self.sandbox.engine.store,
            &MachineState::at(&self.sandbox, number)?.mounts,
            boot,
        )
    }

    /// Loads or boots the machine from a checkpoint, without letting its programs run yet.
    fn load(&mut self, number: CheckpointNumber, boot: bool) -> Result<()> {
        let (name, state) = (&self.sandbox.name, MachineState::at(&self.sandbox, number)?);
        if boot {
            let files = self.spec.image.kernel.boot_files(&self.sandbox.engine.store, false)?;
            return self.vm.boot(&files, state.disk, self.spec.image.state.accelerator.successor());
        }
        self.vm.load(&state).map_err(|error| match error.kind() {
            ErrorKind::Incompatible => error
                .within(format_args!("the memory of {}, saved by {}, does not load here", name.checkpoint(number), state.monitor))
                .with_hint(format!("`belay rewind {name} --to {number} --boot` boots from its disk: files are kept, processes are not")),
            _ => error,
        })
    }

    fn run(
        &mut self,
        mounts: Vec<Loaded>,
        was_booted: bool,
        restored: Restored,
        edits: HostEdits,
    ) -> Result<Vec<String>> {
        self.mounts.load(mounts, edits);
        let answers = self.vm.run(self.spec.mounts.iter().map(MountSpec::point).collect(), restored)?;
        self.mounts.follow(self.vm.protocol >= belay_wire::FOLLOWS_CHANGES);
        self.vm.channel.send(&belay_wire::ToGuest::GitSettings(self.spec.git_settings.clone()));
        let booted =
            format!("{} was booted from its disk, so none of its processes are running", self.sandbox.name);
        Ok(was_booted
            .then_some(booted)
            .into_iter()
            .chain((!answers).then(|| UNRESPONSIVE.to_owned()))
            .collect())
    }
}

fn must_boot(target: &MachineState, is_asked: bool) -> bool {
    is_asked || !target.has_memory()
}

fn route_requests(
    channel: &Channel,
    mounts: Arc<mount::Server>,
    gateway: Arc<Gateway>,
    requests: Arc<Requests>,
) {
    channel.on_request(move |generation, request| match request {
        ToHost::Fuse { mount, request } => mounts.request(mount, generation, request.into_vec()),
        ToHost::Connect { connection, host, port } => gateway.connect(connection, &host, port),
        ToHost::Tcp { connection, segment } => gateway.receive(connection, segment),
        ToHost::Request { id, request } => {
            let mounts = Arc::clone(&mounts);
            requests.serve(generation, id, request, move || mounts.refresh());
        }
        _ => {}
    });
}

fn offer_discard(error: Error) -> Error {
    let remedy = Remedy::DiscardOr(TreePath::machine_root(), error.hint().unwrap_or_default());
    if error.kind() == ErrorKind::StoreFull { error.with_remedy(remedy) } else { error }
}

/// The message for an agent whose machine resumes from `from` after a fork, a crash or a stop.
fn message_after(cause: RestoreCause, from: &CheckpointId) -> Restored {
    let text = match cause {
        RestoreCause::Fork => {
            format!("This machine is {}, a new fork of the one that you were working in.", from.sandbox())
        }
        RestoreCause::Recovery => format!(
            "This machine crashed, and was resumed from {from}. Its mounted folders may already have this call's changes."
        ),
        _ => format!("This machine was stopped, and was resumed from {from}."),
    };
    Restored { cause, text }
}
