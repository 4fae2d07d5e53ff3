//! Requests from programs in a machine or a container. A helper process serves each request. The helper is a client of the supervisor
//! like any command, and knows no other sandbox.

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::{ChildStdin, Stdio};
use std::sync::Arc;

use belay_base::error::{Context, Result};
use belay_base::ids::SandboxId;
use belay_base::progress::{Progress, Reporter};
use belay_history::helper::{IdleHelper, Job};
use belay_history::sandbox::{Engine, Sandbox};
use belay_tracing::{Recorder, TraceContext};
use belay_wire::inside::{Answer, MAX_REQUESTS, Request, RequestId, Restored};
use belay_wire::{ToGuest, frame};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::channel::{Channel, Generation};

/// A `belay` command that a program in a sandbox has run. Every field except `sandbox` comes from the guest.
pub struct Inside {
    /// The machine that asked. Operations on this handle are cancelled once the machine is rewound or stopped.
    pub sandbox: Sandbox,
    pub arguments: Vec<String>,
    pub directory: PathBuf,
    pub input: Vec<u8>,
    /// Set if a checkpoint saved the program while it waited, and was then restored. The request must not run again.
    pub restored: Option<Restored>,
}

/// The requests that the supervisor has given to helper processes.
pub struct Requests {
    sandbox: Sandbox,
    channel: Arc<Channel>,
    /// The standard input of each running helper. Closing that input cancels the helper.
    wanted: Mutex<HashMap<(Generation, RequestId), Option<ChildStdin>>>,
    /// The helper for the next request, which is started ahead so that a hook does not wait for that.
    next: Mutex<Option<IdleHelper>>,
}

impl Requests {
    pub fn new(sandbox: &Sandbox, channel: &Arc<Channel>) -> Arc<Self> {
        Arc::new(Self {
            sandbox: sandbox.clone(),
            channel: Arc::clone(channel),
            wanted: Mutex::default(),
            next: Mutex::default(),
        })
    }

    /// `meanwhile` runs while the helper works, and ends before the guest gets the answer.
    pub fn serve(
        self: &Arc<Self>,
        generation: Generation,
        id: RequestId,
        request: Request,
        meanwhile: impl FnOnce() + Send + 'static,
    ) {
        let (key, mut wanted) = ((generation, id), self.wanted.lock());
        // Ignore excess, duplicate and stale requests. A guest that follows the protocol sends none.
        if wanted.len() >= MAX_REQUESTS
            || wanted.contains_key(&key)
            || generation != self.channel.generation()
        {
            return;
        }
        wanted.insert(key, None);
        let own = Arc::clone(self);
        std::thread::spawn(move || {
            let job = Job::Answer(own.sandbox.id, request);
            let (engine, idle) =
                (&own.sandbox.engine, own.next.lock().take().filter(|idle| !idle.has_ended()));
            let helper = idle.map_or_else(|| engine.idle_helper(Stdio::inherit()), Ok);
            let answer = helper.and_then(|helper| helper.assign(engine, &job)).map(|(input, output)| {
                own.wanted.lock().entry(key).and_modify(|slot| *slot = Some(input));
                meanwhile();
                frame::Reader::new(output).read().ok().flatten()
            });
            own.wanted.lock().remove(&key);
            let answer = answer.transpose().map_or_else(
                || Answer::failure("the host did not answer"),
                |answer| answer.unwrap_or_else(Answer::failure),
            );
            own.channel.send_in(generation, &ToGuest::Answer { id, answer });
            *own.next.lock() = engine.idle_helper(Stdio::inherit()).ok();
        });
    }

    /// Cancels all requests. The programs that sent them are gone, so nothing more may be done or recorded for them.
    pub(crate) fn cancel_all(&self) {
        self.wanted.lock().clear();
    }
}

/// Runs in the helper process: serves one request, and writes the answer to standard output.
pub fn answer(
    engine: &Engine,
    sandbox: SandboxId,
    request: Request,
    recorder: &Recorder,
    serve: impl FnOnce(Inside) -> Answer,
) -> Result<()> {
    let [parent, state] = &request.trace;
    let parent = parent.as_ref().and_then(|parent| TraceContext::parse(parent, state.as_deref()));
    let engine = engine.with_host(|host| (host.trace_parent, host.is_inside) = (parent, true));
    let answer = serve(Inside {
        sandbox: engine.with_reporter(Arc::new(WhileWanted)).sandbox_by_id(sandbox)?,
        arguments: request.arguments,
        directory: belay_base::path::host_path(&request.directory).to_owned(),
        input: request.input.into_vec(),
        restored: request.restored,
    });
    let frame = frame::encode(&answer).or_else(|error| frame::encode(&Answer::failure(error)));
    let mut output = std::io::stdout().lock();
    let sent = frame.and_then(|frame| std::io::Write::write_all(&mut output, &frame));
    let sent = sent.and_then(|()| std::io::Write::flush(&mut output));
    if let Err(problem) = recorder.flush() {
        eprintln!("{problem}");
    }
    sent.doing("answer the sandbox")
}

struct WhileWanted;

impl Reporter for WhileWanted {
    fn notice(&self, _: &str) {}

    fn progress(&self, _: Progress<'_>) {}

    fn is_cancelled(&self) -> bool {
        poll(&mut [PollFd::new(&rustix::stdio::stdin(), PollFlags::empty())], Some(&Timespec::default()))
            == Ok(1)
    }
}
