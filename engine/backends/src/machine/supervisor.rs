//! The process that keeps one machine running, and serves requests for it one at a time.

use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use belay_base::error::{Context, Result};
use belay_base::progress::Silent;
use belay_base::sys;
use belay_history::helper::{Job, Launch};
use belay_history::sandbox::{Engine, Sandbox};
use belay_history::socket::Socket;
use belay_history::thinning::prune::tidy_when_due;
use belay_history::watch;
use belay_store::lock::{Access, Lock};
use belay_tracing::Recorder;
use belay_wire::frame;
use signal_hook::consts::{SIGINT, SIGTERM};

use super::abandoned::is_abandoned;
use super::live::Live;
use super::protocol::{ALIVE_LOCK, Answer, Envelope, PROTOCOL, Reply, Request};
use super::streams;
use crate::machine::spec::MachineSpec;

/// How soon a supervisor notices that its store was deleted.
const IDLE_CHECK: Duration = Duration::from_secs(5);

enum Event {
    Request(Box<Envelope>, frame::Reader<UnixStream>, UnixStream),
    MachineEnded,
    Terminate,
}

/// Runs the supervisor. Call this on the main thread: the kernel kills QEMU when the thread that started it ends.
pub fn supervise(engine: &Engine, launch: Launch, recorder: &Recorder) -> Result<()> {
    let sandbox = engine.sandbox_by_id(launch.sandbox)?;
    let alive = Lock::take(&sandbox.directory().join(ALIVE_LOCK), Access::Exclusive, &Silent)?;
    let (sender, events) = channel();
    let answer = |client: &mut dyn std::io::Write, answer: Answer| {
        if let Err(problem) = recorder.flush() {
            eprintln!("{problem}");
        }
        // Ignore errors: if the client has disconnected, the result is still in the catalog.
        let _ = frame::write(&mut *client, &Reply::keeping_remedy(answer)).and_then(|()| client.flush());
    };
    let (mut live, reply) = start(&sandbox, launch, sender)
        .inspect_err(|error| answer(&mut std::io::stdout(), Err(error.clone())))?;
    let disk = Arc::clone(&live.vm.disk);
    if MachineSpec::of(&sandbox)?.throwaway.is_none() {
        watch::watch_in_supervisor(&sandbox, move || disk.unsaved_writes());
    }
    answer(&mut std::io::stdout(), Ok(reply));

    let mut relays: Vec<JoinHandle<()>> = Vec::new();
    while live.vm.channel.is_connected() && sandbox.directory().exists() {
        match events.recv_timeout(IDLE_CHECK) {
            Ok(Event::Request(envelope, inputs, mut client)) => {
                live.caller = envelope.trace;
                match envelope.request {
                    Request::Checkpoint(draft) => {
                        answer(&mut client, live.checkpoint(&draft).map(Reply::Saved))
                    }
                    Request::SaveAnew => answer(&mut client, live.save_anew().map(Reply::Saved)),
                    Request::Rewind(wanted) => answer(&mut client, live.rewind(&wanted).map(Reply::from)),
                    Request::Look => {
                        answer(&mut client, live.look().map(|(disk, processes)| Reply::Live(disk, processes)))
                    }
                    Request::Written => answer(&mut client, Ok(Reply::Written(live.mounts.written()))),
                    Request::Stop(actor) => answer(&mut client, live.stop(&actor).map(Reply::Saved)),
                    Request::Kill => live.halt("the machine was removed", false),
                    request @ (Request::Ping | Request::Enforce) => {
                        if matches!(request, Request::Enforce) {
                            live.gateway.enforce();
                        }
                        let _ = frame::write(&client, &Answer::Ok(Reply::Pong(PROTOCOL)));
                        continue;
                    }
                    Request::Open { task, follows_rewinds } => {
                        live.mounts.refresh();
                        let outputs = live.vm.channel.open(task, follows_rewinds, live.caller.take());
                        relays.retain(|relay| !relay.is_finished());
                        relays.push(streams::relay(&live.vm.channel, outputs, inputs, client));
                        continue;
                    }
                }
                tidy_when_due(engine);
                sys::heap::return_freed_memory();
            }
            Ok(Event::Terminate) => {
                live.caller = None;
                // If the machine cannot be saved, it keeps running.
                let stopped = live.stop("belay").inspect_err(|error| eprintln!("{error}"));
                answer(&mut std::io::sink(), stopped.map(Reply::Saved));
            }
            Ok(Event::MachineEnded) => eprintln!("{}", live.vm.failure("the machine ended")),
            Err(RecvTimeoutError::Timeout) if is_abandoned(&sandbox) => {
                engine.spawn_helper(&Job::RemoveAbandoned, Stdio::null())?;
            }
            Err(RecvTimeoutError::Timeout | RecvTimeoutError::Disconnected) => {}
        }
    }
    live.gateway.reset();
    // Wait briefly so that clients learn why their streams ended. Give up on a client that does not read.
    let deadline = Instant::now() + Duration::from_millis(200);
    while relays.iter().any(|relay| !relay.is_finished()) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(2));
    }
    // Hold the lock until the process exits. A released lock tells others that the published ports are free.
    std::mem::forget(alive);
    Ok(())
}

fn start(sandbox: &Sandbox, launch: Launch, events: Sender<Event>) -> Result<(Live, Reply)> {
    listen(sandbox, events.clone()).doing("listen on the machine's socket")?;
    let mut live = Live::new(sandbox, move || drop(events.send(Event::MachineEnded)))?;
    live.caller = launch.trace;
    let outcome = live.start(launch.rewind.as_ref(), launch.boot)?;
    Ok((live, outcome.into()))
}

fn listen(sandbox: &Sandbox, events: Sender<Event>) -> std::io::Result<()> {
    let listener = Socket::Main.listen(sandbox)?;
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
