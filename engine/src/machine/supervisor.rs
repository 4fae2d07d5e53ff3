//! The process that keeps one machine running, and serves requests for it one at a time.

use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use belay_tracing::{Recorder, TraceContext};
use belay_wire::frame;
use signal_hook::consts::{SIGINT, SIGTERM};

use super::driver::Accelerator;
use super::protocol::{ALIVE_LOCK, Answer, Envelope, Launch, Reply, Request, with_address};
use super::vm::Vm;
use super::{MachineSpec, MachineState, stream};
use crate::engine::{Engine, traced};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::lock::{Access, Lock};
use crate::report::Silent;
use crate::sandbox::{Sandbox, Spec};
use crate::store::{Json, Writer};
use crate::timeline::{Capture, Cause, Draft, Move, State, insert_checkpoint, record_move};

/// How soon a supervisor notices that its store was deleted.
const IDLE_CHECK: Duration = Duration::from_secs(5);
const UNRESPONSIVE: &str = "the machine does not answer; rewind to an earlier checkpoint";
const FORCED: &str =
    "the machine did not flush its disk in time and was saved as it was, so its files may be behind";

enum Event {
    Request(Box<Envelope>, frame::Reader<UnixStream>, UnixStream),
    MachineEnded,
    Terminate,
}

/// What becomes of the machine once its changes are copied.
#[derive(Clone, Copy, PartialEq)]
enum Then {
    Resume,
    StayPaused,
}

struct Supervisor {
    sandbox: Sandbox,
    spec: MachineSpec,
    vm: Vm,
    /// The span of the request being served.
    caller: Option<TraceContext>,
    relays: Vec<JoinHandle<()>>,
}

/// Runs on the main thread, because the kernel kills QEMU when the thread that started it ends.
pub(crate) fn supervise(engine: &Engine, launch: Launch, recorder: &Recorder) -> Result<()> {
    let sandbox = engine.sandbox_by_id(launch.sandbox)?;
    let _alive = Lock::take(&sandbox.directory().join(ALIVE_LOCK), Access::Exclusive, &Silent)?;
    let (sender, events) = channel();
    let answer = |client: &mut dyn std::io::Write, answer: &Answer| {
        if let Err(problem) = recorder.flush() {
            eprintln!("{problem}");
        }
        // A client that has gone away finds the result in the catalog.
        let _ = frame::write(&mut *client, answer).and_then(|()| client.flush());
    };
    let (mut supervisor, reply) = Supervisor::start(sandbox, launch, sender)
        .inspect_err(|error| answer(&mut std::io::stdout(), &Err(error.clone())))?;
    answer(&mut std::io::stdout(), &Ok(reply));

    while supervisor.vm.channel.is_connected() && supervisor.sandbox.directory().exists() {
        match events.recv_timeout(IDLE_CHECK) {
            Ok(Event::Request(envelope, inputs, mut client)) => {
                engine.store.set_limits(envelope.limits);
                supervisor.caller = envelope.trace;
                match envelope.request {
                    Request::Checkpoint(draft) => {
                        answer(&mut client, &supervisor.checkpoint(&draft, Then::Resume).map(saved))
                    }
                    Request::Rewind(wanted) => answer(&mut client, &supervisor.rewind(&wanted)),
                    Request::Look => answer(&mut client, &supervisor.look()),
                    Request::Ping => {
                        let _ = frame::write(&client, &Answer::Ok(Reply::Pong));
                        continue;
                    }
                    Request::Stop(draft) => answer(&mut client, &supervisor.stop(&draft)),
                    Request::Kill => supervisor.vm.halt("the machine was removed", false),
                    Request::Open { task, follows_rewinds } => {
                        let channel = &supervisor.vm.channel;
                        supervisor.relays.retain(|relay| !relay.is_finished());
                        supervisor.relays.push(stream::relay(
                            channel,
                            channel.open(task, follows_rewinds),
                            inputs,
                            client,
                        ));
                        continue;
                    }
                }
                engine.merge_packs_when_due();
            }
            Ok(Event::Terminate) => {
                supervisor.caller = None;
                answer(&mut std::io::sink(), &Ok(supervisor.stop(&Draft::new(Cause::Stop, "belay"))?));
            }
            Ok(Event::MachineEnded) => eprintln!("{}", supervisor.vm.failure("the machine ended")),
            Err(RecvTimeoutError::Timeout | RecvTimeoutError::Disconnected) => {}
        }
    }
    // Lets clients hear why their streams ended, unless they do not read.
    let deadline = Instant::now() + Duration::from_millis(200);
    while supervisor.relays.iter().any(|relay| !relay.is_finished()) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}

fn offer_discard(error: Error) -> Error {
    let hint = format!(
        "rewind with `--discard /` to lose all since head unsaved, or {}",
        error.hint().unwrap_or_default()
    );
    if error.kind() == ErrorKind::StoreFull { error.with_hint(hint) } else { error }
}

fn saved(number: u64) -> Reply {
    Reply::Saved(number, Vec::new())
}

impl Supervisor {
    fn start(sandbox: Sandbox, launch: Launch, events: Sender<Event>) -> Result<(Self, Reply)> {
        let Spec::Machine(spec) = Spec::clone(&sandbox.spec) else {
            return Err(Error::usage("only machines have a supervisor"));
        };
        listen(&sandbox, events.clone()).doing("listen on the machine's socket")?;
        let vm = Vm::new(&sandbox.engine, spec.hardware, sandbox.name.as_str(), move || {
            drop(events.send(Event::MachineEnded))
        })?;
        let mut supervisor =
            Self { sandbox: sandbox.clone(), spec, vm, caller: launch.trace, relays: Vec::new() };
        let head = sandbox.head_number()?;
        let target = launch.rewind.as_ref().map_or(head, |wanted| wanted.target);
        let span = supervisor.under_caller(tracing::info_span!("restore"));
        let warnings = traced(span, || supervisor.enter(target, launch.boot))?;
        if let Some(wanted) = &launch.rewind {
            sandbox.engine.store.write(|db| record_move(db, sandbox.id, wanted, head))?;
        }
        sandbox.set_running(true)?;
        Ok((supervisor, Reply::Saved(head, warnings)))
    }

    fn under_caller(&self, span: tracing::Span) -> tracing::Span {
        if let Some(caller) = &self.caller {
            caller.adopt(&span);
        }
        span
    }

    fn checkpoint(&mut self, draft: &Draft, then: Then) -> Result<u64> {
        let started = Instant::now();
        let span = self.under_caller(draft.span(&self.sandbox.name));
        let (store, id) = (&*self.sandbox.engine.store, self.sandbox.id);
        let vm = &mut self.vm;
        traced(span.clone(), || {
            let writer = if then == Then::Resume {
                Writer::new(store, &Silent)
            } else {
                Writer::for_guard(store, &Silent)
            }?;
            let frozen = Instant::now();
            let still = vm.still()?;
            if then == Then::Resume {
                vm.resume()?;
            }
            let (pause, is_forced) = (frozen.elapsed(), still.is_forced);
            let warnings = is_forced.then(|| FORCED.to_owned()).into_iter().collect();
            let number = vm.save(still, writer, |db, state, bytes| {
                let capture = Capture {
                    state: State::Machine(state.clone()),
                    started,
                    pause,
                    warnings,
                    is_forced,
                    span,
                };
                insert_checkpoint(db, id, draft, &capture, bytes)
            });
            if number.is_err() && then == Then::StayPaused {
                vm.resume()?;
            }
            number
        })
    }

    fn rewind(&mut self, wanted: &Move) -> Answer {
        let target = self.sandbox.machine_state(wanted.target)?;
        let is_discarded = !wanted.options.discard.is_empty();
        let guard = match is_discarded {
            true => self.sandbox.head_number()?,
            false => self
                .checkpoint(&Draft::new(Cause::Rewind, &wanted.actor), Then::StayPaused)
                .map_err(offer_discard)?,
        };
        let checked = traced(self.under_caller(tracing::info_span!("check")), || {
            self.verify(&self.sandbox.machine_state(guard)?, &target, wanted.options.boot)
        });
        checked.or_else(|error| self.vm.resume().and(Err(error.within("nothing was changed"))))?;

        let (name, store, id) =
            (self.sandbox.name.clone(), self.sandbox.engine.store.clone(), self.sandbox.id);
        let moved = traced(self.under_caller(tracing::info_span!("restore")), || {
            self.vm.halt("the machine was rewound while this ran", true);
            if is_discarded {
                self.vm.forget_memory()?;
            }
            let warnings = self.enter(wanted.target, wanted.options.boot)?;
            store.write(|db| record_move(db, id, wanted, guard)).map(|()| warnings)
        });
        let reached = if moved.is_ok() { wanted.target } else { guard };
        if moved.is_err() {
            self.vm.halt("a rewind failed", true);
            self.vm.forget_memory()?;
            self.enter(guard, false)?;
        }
        self.vm.channel.rejoin_terminals(&format!("belay: {name} is at {}", name.checkpoint(reached)));
        Ok(Reply::Saved(guard, moved.map_err(|error| error.within("the machine runs on as it was"))?))
    }

    /// Reads all that the move from `live` to `target` needs.
    fn verify(&self, live: &MachineState, target: &MachineState, boot: bool) -> Result<()> {
        let store = &*self.sandbox.engine.store;
        store.verify_blocks(&live.disk.changes_to(store, target.disk)?)?;
        if !boot {
            store.verify_blocks(&live.memory.changes_to(store, target.memory)?)?;
            store.get(target.devices)?;
        }
        Ok(())
    }

    /// Starts the halted machine from a checkpoint. Returns warnings.
    fn enter(&mut self, number: u64, boot: bool) -> Result<Vec<String>> {
        let (name, state) = (&self.sandbox.name, self.sandbox.machine_state(number)?);
        if boot {
            let files = self.spec.kernel.boot_files(&self.sandbox.engine.store, false)?;
            self.vm.boot(&files, state.disk, Accelerator::best())?;
            return Ok(vec![format!(
                "{name} was booted from its disk, so none of its processes are running"
            )]);
        }
        match self.vm.load(&state) {
            Ok(true) => Ok(Vec::new()),
            Ok(false) => Ok(vec![UNRESPONSIVE.to_owned()]),
            Err(error) if error.kind() == ErrorKind::Incompatible => {
                let id = name.checkpoint(number);
                Err(error.within(format_args!("the memory of {id}, saved by {}, does not load here", state.monitor)).with_hint(format!(
                    "`belay rewind {name} --to {number} --boot` boots from its disk: files are kept, processes are not"
                )))
            }
            Err(error) => Err(error),
        }
    }

    fn look(&mut self) -> Answer {
        let record = |db: &rusqlite::Connection, disk| {
            Ok(db
                .execute("UPDATE sandboxes SET live_disk = ? WHERE id = ?", (Json(disk), self.sandbox.id))
                .map(drop)?)
        };
        // A look comes before each rewind, so it gets the same room. It is no part of any trace.
        let writer = Writer::for_guard(&self.sandbox.engine.store, &Silent)?;
        let untraced = tracing::subscriber::NoSubscriber::new();
        let (disk, processes) =
            tracing::subscriber::with_default(untraced, || self.vm.save_disk(writer, record))?;
        Ok(Reply::Live(disk, processes))
    }

    fn stop(&mut self, draft: &Draft) -> Answer {
        let number = self.checkpoint(draft, Then::StayPaused)?;
        self.vm.halt("the machine was stopped", false);
        self.sandbox.set_running(false)?;
        Ok(saved(number))
    }
}

fn listen(sandbox: &Sandbox, events: Sender<Event>) -> std::io::Result<()> {
    let listener = with_address(sandbox, |address| {
        // One that is there was left by a supervisor that is gone.
        let _ = std::fs::remove_file(&address);
        UnixListener::bind(address)
    })?;
    let mut signals = signal_hook::iterator::Signals::new([SIGTERM, SIGINT])?;
    let on_signal = events.clone();
    std::thread::spawn(move || signals.forever().try_for_each(|_| on_signal.send(Event::Terminate).ok()));
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let events = events.clone();
            std::thread::spawn(move || {
                let mut inputs = frame::Reader::new(client.try_clone().ok()?);
                events.send(Event::Request(inputs.read().ok()??, inputs, client)).ok()
            });
        }
    });
    Ok(())
}
