//! A running container, as its supervisor serves it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use belay_base::error::{Context, Error, Result};
use belay_base::ids::CheckpointNumber;
use belay_base::names::random;
use belay_base::sys::processes::Process;
use belay_catalog::checkpoints::Cause;
use belay_catalog::moves::Outcome;
use belay_history::capture::save_directories;
use belay_history::draft::Draft;
use belay_history::helper::Launch;
use belay_history::sandbox::Sandbox;
use belay_history::tracked::Enclosure;
use belay_tracing::TraceContext;
use belay_wire::container::Chore;
use belay_wire::{Marker, Output, Task, ToGuest, ToHost, WallClock};
use parking_lot::Mutex;
use rustix::process::Signal;

use super::init::{Init, no_network};
use super::spec::ContainerSpec;
use crate::supervised::channel::Channel;
use crate::supervised::inside::Requests;
use crate::supervised::network::gateway::Gateway;
use crate::supervised::protocol::{Answer, Reply, Request, unserved};
use crate::supervised::supervisor::Supervised;

/// How long programs get to end by themselves when the container is stopped.
const GRACE: Duration = Duration::from_secs(5);

/// The lowest limit that systems put on process ids.
const MAX_PID: u16 = 32_000;

#[derive(Clone)]
pub(crate) struct Live {
    sandbox: Sandbox,
    init: Arc<Mutex<Init>>,
    channel: Arc<Channel>,
    gateway: Arc<Gateway>,
    requests: Arc<Requests>,
}

impl Supervised for Live {
    fn launch(
        sandbox: &Sandbox,
        _: Launch,
        on_end: impl Fn() + Send + Sync + 'static,
    ) -> Result<(Self, Outcome)> {
        let (spec, saved) = (ContainerSpec::of(sandbox)?, sandbox.head_number()?);
        spec.folders.iter().try_for_each(|own| own.folder.require_root(&sandbox.name).map(drop))?;
        let last_pid =
            if saved == CheckpointNumber::FIRST { 0 } else { u16::from_le_bytes(random()) % MAX_PID };
        let init = Init::start(spec, sandbox.name.as_str(), last_pid.into())?;
        let wants_network = spec.access.policy_in_force().rules().iter().any(|rule| rule.allowed);
        let mut warnings = Vec::from_iter(init.offline.as_deref().filter(|_| wants_network).map(no_network));
        warnings.extend(init.skipped.iter().map(|why| format!("the container lacks {why}")));

        let channel = Arc::<Channel>::default();
        channel.connect(init.channel.try_clone().doing("share the channel")?, on_end)?;
        let (gateway, requests) = (Gateway::new(sandbox, &channel), Requests::new(sandbox, &channel));
        let live =
            Self { sandbox: sandbox.clone(), init: Arc::new(Mutex::new(init)), channel, gateway, requests };
        live.route_requests();
        live.greet()?;
        warnings.extend(live.gateway.publish_all(&spec.access.published));
        sandbox.write(|rows| rows.set_running(true))?;
        Ok((live, Outcome { saved, left_alone: Vec::new(), warnings }))
    }

    fn channel(&self) -> &Arc<Channel> {
        &self.channel
    }

    fn gateway(&self) -> &Arc<Gateway> {
        &self.gateway
    }

    fn unwatched_writes(&self) -> impl Fn() -> u64 + Send + 'static {
        || 0
    }

    /// The guest agent drops the overlays' stale names itself, so this only follows what has come and gone.
    fn refresh(&mut self) {
        if let Err(error) = self.follow_host() {
            self.channel.announce(&format!("the container may not see the host's latest changes: {error}"));
            eprintln!("{error}");
        }
    }

    fn serve(&mut self, request: Request, _: Option<TraceContext>) -> Answer {
        match request {
            Request::Stop(actor) => self.stop(&actor).map(Reply::Saved),
            // A container has no memory to save.
            Request::SaveAnew => self.sandbox.head_number().map(Reply::Saved),
            _ => Err(unserved()),
        }
    }

    fn kill(&mut self) {
        self.halt("the container was removed");
    }

    fn cause_of_end(&self) -> String {
        "the container's first process ended".to_owned()
    }
}

impl Live {
    fn route_requests(&self) {
        let live = self.clone();
        self.channel.on_request(move |generation, request| match request {
            ToHost::Connect { connection, host, port } => live.gateway.connect(connection, &host, port),
            ToHost::Tcp { connection, segment } => live.gateway.receive(connection, segment),
            ToHost::Request { id, request } => {
                let mut own = live.clone();
                live.requests.serve(generation, id, request, move || own.refresh());
            }
            _ => {}
        });
    }

    /// The channel passes no message on until the guest has answered a marker.
    fn greet(&self) -> Result<()> {
        let marker = Marker(random());
        let answer = self.channel.expect(Some(marker));
        let (hostname, mounts, restored, logins) = Default::default();
        self.channel.send(&ToGuest::Resume {
            marker,
            now: WallClock(0),
            seed: [0; 32],
            hostname,
            mounts,
            restored,
            logins,
        });
        answer.recv().map(drop).map_err(|_| Error::machine(self.cause_of_end()))
    }

    fn follow_host(&self) -> Result<()> {
        let (current, mut init) = (self.sandbox.current()?, self.init.lock());
        let (mounts, _) = init.update(ContainerSpec::of(&current)?)?;
        let outputs =
            (!mounts.is_empty()).then(|| self.channel.open(Task::Chore(Chore::Mount(mounts)), false, None));
        match outputs.into_iter().flatten().find(Output::is_last) {
            Some(Output::Failed(why)) => Err(Error::machine(why)),
            _ => Ok(()),
        }
    }

    /// Asks the programs to end, ends those that remain, and saves the files.
    fn stop(&self, actor: &str) -> Result<CheckpointNumber> {
        let enclosure: &dyn Enclosure = ContainerSpec::of(&self.sandbox)?;
        // An interactive shell ignores the first of these signals.
        for signal in [Signal::TERM, Signal::HUP] {
            enclosure.pids().into_iter().filter_map(Process::find).for_each(|process| process.signal(signal));
            let deadline = Instant::now() + if signal == Signal::TERM { GRACE / 10 } else { GRACE };
            while !enclosure.pids().is_empty() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(5));
            }
        }
        self.halt("the container was stopped");
        // The files stay where they are, so the container is stopped even if they cannot be saved.
        self.sandbox.write(|rows| rows.set_running(false))?;
        match self.sandbox.journal()? {
            Some(_) => self.sandbox.head_number(),
            None => save_directories(&self.sandbox, &Draft::new(Cause::Stop, actor), &[]),
        }
    }

    fn halt(&self, reason: &str) {
        self.channel.disconnect(reason, false);
        self.requests.cancel_all();
        self.init.lock().end();
    }
}
