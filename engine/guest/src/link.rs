//! Sends messages to the host, and holds them back while the machine is frozen.

use std::fs::File;
use std::io::Write;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use belay_wire::{ToHost, frame};

use crate::{lock, report};

/// How long a message that nothing waits for may wait for company. Each write to the port costs an interrupt.
const LINGER: Duration = Duration::from_millis(10);

/// The sending side of the channel. The streams' windows limit how much is queued.
#[derive(Clone)]
pub(crate) struct Link(Arc<Shared>);

struct Shared {
    port: File,
    state: Mutex<State>,
    has_work: Condvar,
}

#[derive(Default)]
struct State {
    /// The frames that wait for the port.
    queued: Vec<u8>,
    /// Whether one of them must not wait for [`LINGER`], and whether the writing thread is waiting for that long.
    is_urgent: bool,
    is_lingering: bool,
    /// The frames that follow a `Frozen`. They wait for the release, so that no transfer is under way during a pause.
    held: Option<Vec<u8>>,
    is_writing: bool,
}

impl Link {
    pub(crate) fn new(port: File) -> Self {
        let shared = Arc::new(Shared { port, state: Mutex::default(), has_work: Condvar::new() });
        let own = Arc::clone(&shared);
        std::thread::spawn(move || {
            loop {
                let has_nothing = |state: &mut State| state.queued.is_empty() || state.is_writing;
                let mut state = own
                    .has_work
                    .wait_while(lock(&own.state), has_nothing)
                    .unwrap_or_else(PoisonError::into_inner);
                if !state.is_urgent {
                    state.is_lingering = true;
                    let waited = own.has_work.wait_timeout_while(state, LINGER, |state| !state.is_urgent);
                    state = waited.unwrap_or_else(PoisonError::into_inner).0;
                    state.is_lingering = false;
                }
                own.write_queued(state);
            }
        });
        Self(shared)
    }

    /// Never blocks.
    pub(crate) fn send(&self, message: &ToHost) {
        self.queue(message).is_urgent = true;
        self.0.has_work.notify_one();
    }

    /// Sends `message` before the next one, or soon. Never blocks.
    pub(crate) fn send_soon(&self, message: &ToHost) {
        if !self.queue(message).is_lingering {
            self.0.has_work.notify_one();
        }
    }

    /// Writes on this thread if the port is free, which spares a switch of threads. It may block until the host reads.
    pub(crate) fn send_now(&self, message: &ToHost) {
        self.0.write_queued(self.queue(message));
    }

    pub(crate) fn release(&self) {
        let mut state = lock(&self.0.state);
        let held = state.held.take();
        state.queued.extend(held.unwrap_or_default());
        state.is_urgent = true;
        self.0.has_work.notify_one();
    }

    fn queue(&self, message: &ToHost) -> MutexGuard<'_, State> {
        let frame = frame::encode(message);
        let mut state = lock(&self.0.state);
        let State { queued, held, .. } = &mut *state;
        report("send a message", frame.map(|frame| held.as_mut().unwrap_or(queued).extend(frame)));
        if matches!(message, ToHost::Frozen { .. }) {
            held.get_or_insert_default();
        }
        state
    }
}

impl Shared {
    /// Writes until nothing is queued, including what other threads add meanwhile. Returns at once if another thread is
    /// doing that.
    fn write_queued<'a>(&'a self, mut state: MutexGuard<'a, State>) {
        if std::mem::replace(&mut state.is_writing, true) {
            return;
        }
        while !state.queued.is_empty() {
            let frames = std::mem::take(&mut state.queued);
            drop(state);
            report("write to the channel", (&self.port).write_all(&frames));
            state = lock(&self.state);
        }
        (state.is_writing, state.is_urgent) = (false, false);
    }
}
