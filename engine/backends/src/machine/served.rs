//! A running machine as its supervisor serves it.

use std::sync::Arc;

use belay_base::error::Result;
use belay_catalog::moves::Outcome;
use belay_history::helper::Launch;
use belay_history::sandbox::Sandbox;
use belay_tracing::TraceContext;

use super::live::Live;
use crate::supervised::channel::Channel;
use crate::supervised::network::gateway::Gateway;
use crate::supervised::protocol::{Answer, Reply, Request, unserved};
use crate::supervised::supervisor::Supervised;

impl Supervised for Live {
    fn launch(
        sandbox: &Sandbox,
        launch: Launch,
        on_end: impl Fn() + Send + Sync + 'static,
    ) -> Result<(Self, Outcome)> {
        let mut live = Self::new(sandbox, on_end)?;
        live.caller = launch.trace;
        let outcome = live.start(launch.rewind.as_ref(), launch.boot)?;
        Ok((live, outcome))
    }

    fn channel(&self) -> &Arc<Channel> {
        &self.vm.channel
    }

    fn gateway(&self) -> &Arc<Gateway> {
        &self.gateway
    }

    fn unwatched_writes(&self) -> impl Fn() -> u64 + Send + 'static {
        let disk = Arc::clone(&self.vm.disk);
        move || disk.unsaved_writes()
    }

    fn refresh(&mut self) {
        self.mounts.refresh();
    }

    fn serve(&mut self, request: Request, caller: Option<TraceContext>) -> Answer {
        self.caller = caller;
        match request {
            Request::Checkpoint(draft) => self.checkpoint(&draft).map(Reply::Saved),
            Request::SaveAnew => self.save_anew().map(Reply::Saved),
            Request::Rewind(wanted) => self.rewind(&wanted).map(Reply::from),
            Request::Look => self.look().map(|(disk, processes)| Reply::Live(disk, processes)),
            Request::Written => Ok(Reply::Written(self.mounts.written())),
            Request::Stop(actor) => self.stop(&actor).map(Reply::Saved),
            _ => Err(unserved()),
        }
    }

    fn kill(&mut self) {
        self.halt("the machine was removed", false);
    }

    fn cause_of_end(&self) -> String {
        self.vm.failure("the machine ended").to_string()
    }
}
