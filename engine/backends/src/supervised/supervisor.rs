//! The process that keeps one sandbox running, and serves requests for it one at a time.

use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use belay_base::error::{Context, Result};
use belay_base::progress::Silent;
use belay_base::sys;
use belay_catalog::moves::Outcome;
use belay_history::helper::{Job, Launch};
use belay_history::sandbox::Sandbox;
use belay_history::socket::Socket;
use belay_history::thinning::prune::tidy_when_due;
use belay_history::watch;
use belay_store::lock::{Access, Lock};
use belay_tracing::{Recorder, TraceContext};
use belay_wire::{Task, frame};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::abandoned::is_abandoned;
use super::channel::Channel;
use super::network::gateway::Gateway;
use super::protocol::{ALIVE_LOCK, Answer, Envelope, PROTOCOL, Reply, Request};
use super::streams;

/// How soon a supervisor notices that its store was deleted.
const IDLE_CHECK: Duration = Duration::from_secs(5);

/// A running sandbox, as its supervisor sees it.
pub(crate) trait Supervised: Sized {
    /// Starts the sandbox. `on_end` is called if it ever ends by itself.
    fn launch(
        sandbox: &Sandbox,
        launch: Launch,
        on_end: impl Fn() + Send + Sync + 'static,
    ) -> Result<(Self, Outcome)>;

    fn channel(&self) -> &Arc<Channel>;

    fn gateway(&self) -> &Arc<Gateway>;

    /// Returns a function that counts the writes which no checkpoint has, and which no watcher of directories sees.
    fn unwatched_writes(&self) -> impl Fn() -> u64 + Send + 'static;

    /// Makes the guest see the host's latest edits.
    fn refresh(&mut self);

    /// Serves a request that saves, rewinds, stops or inspects the sandbox. `caller` is the request's span.
    fn serve(&mut self, request: Request, caller: Option<TraceContext>) -> Answer;

    /// Ends the sandbox without saving it.
    fn kill(&mut self);

    /// Says why the sandbox has ended by itself.
    fn cause_of_end(&self) -> String;
}

enum Event {
    Request(Box<Envelope>, frame::Reader<UnixStream>, UnixStream),
    Ended,
    Terminate,
}

/// Runs the supervisor. Call this on the main thread: the kernel kills QEMU when the thread that started it ends.
pub(crate) fn supervise<S: Supervised>(sandbox: Sandbox, launch: Launch, recorder: &Recorder) -> Result<()> {
    let engine = &sandbox.engine;
    let alive = Lock::take(&sandbox.directory().join(ALIVE_LOCK), Access::Exclusive, &Silent)?;
    let (sender, events) = channel();
    let answer = |client: &mut dyn std::io::Write, answer: Answer| {
        if let Err(problem) = recorder.flush() {
            eprintln!("{problem}");
        }
        // Ignore errors: if the client has disconnected, the result is still in the catalog.
        let _ = frame::write(&mut *client, &Reply::keeping_remedy(answer)).and_then(|()| client.flush());
    };
    let (mut live, reply) = start::<S>(&sandbox, launch, sender)
        .inspect_err(|error| answer(&mut std::io::stdout(), Err(error.clone())))?;
    if sandbox.access()?.throwaway.is_none() {
        watch::watch_in_supervisor(&sandbox, live.unwatched_writes());
    }
    answer(&mut std::io::stdout(), Ok(reply));

    let mut relays: Vec<JoinHandle<()>> = Vec::new();
    while live.channel().is_connected() && sandbox.directory().exists() {
        match events.recv_timeout(IDLE_CHECK) {
            Ok(Event::Request(envelope, inputs, mut client)) => {
                match envelope.request {
                    Request::Kill => live.kill(),
                    request @ (Request::Ping | Request::Enforce) => {
                        if matches!(request, Request::Enforce) {
                            live.gateway().enforce();
                            live.gateway().follow_published();
                        }
                        let _ = frame::write(&client, &Answer::Ok(Reply::Pong(PROTOCOL)));
                        continue;
                    }
                    Request::Supply(supply) => {
                        let lacking =
                            live.gateway().keyring.take(&sandbox, supply, live.channel().generation());
                        let _ = frame::write(&client, &lacking.map(Reply::Lacking));
                        continue;
                    }
                    Request::Lend(placeholder) => {
                        let _ = frame::write(
                            &client,
                            &Answer::Ok(Reply::Lent(live.gateway().keyring.value_of(&placeholder))),
                        );
                        continue;
                    }
                    Request::Open { mut task, follows_rewinds } => {
                        live.gateway().keyring.equip(&mut task);
                        if !matches!(task, Task::Chore(_)) {
                            live.refresh();
                        }
                        let outputs = live.channel().open(task, follows_rewinds, envelope.trace);
                        relays.retain(|relay| !relay.is_finished());
                        relays.push(streams::relay(live.channel(), outputs, inputs, client));
                        continue;
                    }
                    request => answer(&mut client, live.serve(request, envelope.trace)),
                }
                tidy_when_due(engine);
                sys::heap::return_freed_memory();
            }
            Ok(Event::Terminate) => {
                // If the sandbox cannot be saved, it keeps running.
                let stopped = live
                    .serve(Request::Stop("belay".to_owned()), None)
                    .inspect_err(|error| eprintln!("{error}"));
                answer(&mut std::io::sink(), stopped);
            }
            Ok(Event::Ended) => eprintln!("{}", live.cause_of_end()),
            Err(RecvTimeoutError::Timeout)
                if is_abandoned(&sandbox) && sandbox.current().is_ok_and(|now| is_abandoned(&now)) =>
            {
                engine.spawn_helper(&Job::RemoveAbandoned, Stdio::null())?;
            }
            Err(RecvTimeoutError::Timeout | RecvTimeoutError::Disconnected) => {}
        }
    }
    live.gateway().reset();
    belay_net::secrets::login::finish_renewals();
    // Wait briefly so that clients learn why their streams ended. Give up on a client that does not read.
    let deadline = Instant::now() + Duration::from_millis(200);
    while relays.iter().any(|relay| !relay.is_finished()) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(2));
    }
    // Hold the lock until the process exits. A released lock tells others that the published ports are free.
    std::mem::forget(alive);
    Ok(())
}

fn start<S: Supervised>(sandbox: &Sandbox, launch: Launch, events: Sender<Event>) -> Result<(S, Reply)> {
    listen(sandbox, events.clone()).doing("listen on the supervisor's socket")?;
    let (live, outcome) = S::launch(sandbox, launch, move || drop(events.send(Event::Ended)))?;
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
