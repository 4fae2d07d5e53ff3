//! The host's end of the channel to the guest agent. A rewind replaces the connection, and keeps the channel.
//!
//! The guest is untrusted, so this module limits what the guest can send, and every wait for it has a deadline.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use belay_base::error::{Context, Result};
use belay_base::names::random;
use belay_tracing::TraceContext;
use belay_wire::tcp::Segment;
use belay_wire::{
    Attachment, Input, Marker, Output, Program, StreamId, Task, ToGuest, ToHost, WINDOW, frame,
};
use parking_lot::Mutex;
use rustix::net::SendFlags;

/// The most unread output that one stream may queue. A guest that obeys flow control stays well below this, even just
/// after a terminal is reconnected.
const MAX_QUEUED: usize = 4 * WINDOW;
const MESSAGE_COST: usize = 64;

/// While more than this many bytes wait to be sent, the host stops reading from the guest. This limits a guest that
/// sends requests and does not read the answers.
const MAX_BACKLOG: usize = 64 << 20;
const MAX_NOTICES: usize = 20;
/// How long a connection to a published port waits for a rewind to end.
const REWIND_PATIENCE: Duration = Duration::from_secs(30);

pub use belay_wire::Generation;

type Handler = Box<dyn Fn(Generation, ToHost) + Send + Sync>;

#[derive(Default)]
pub struct Channel {
    state: Mutex<State>,
    /// Handles the requests that the guest sends. Without a handler, the guest has no mounts and no network.
    handler: OnceLock<Handler>,
}

#[derive(Default)]
struct State {
    link: Option<Link>,
    generation: Generation,
    /// Whether the guest has answered the first marker on this connection.
    is_in_step: bool,
    routes: HashMap<StreamId, Route>,
    awaited: Option<(Option<Marker>, SyncSender<ToHost>)>,
}

struct Link {
    socket: UnixStream,
    frames: Sender<Vec<u8>>,
    /// The number of bytes waiting in `frames`.
    backlog: Arc<AtomicUsize>,
    /// The frames held back between a freeze and its thaw. QEMU moves channel data into guest memory even while it is
    /// paused, which would make that memory inconsistent with the saved device state.
    held: Option<Vec<Vec<u8>>>,
}

struct Route {
    queue: Sender<Output>,
    queued: Arc<AtomicUsize>,
    /// The task to open again after a rewind. It is set only for a terminal that stays open across rewinds.
    task: Option<Task>,
    trace: Option<(Instant, TraceContext)>,
    noticed: HashSet<String>,
}

/// The guest's output on one stream.
pub struct Outputs {
    pub id: StreamId,
    queue: Receiver<Output>,
    queued: Arc<AtomicUsize>,
}

impl Iterator for Outputs {
    type Item = Output;

    fn next(&mut self) -> Option<Output> {
        let output = self.queue.recv().ok()?;
        self.queued.fetch_sub(cost(&output), Ordering::Relaxed);
        Some(output)
    }
}

impl Link {
    /// Never blocks. What the socket does not take at once is left to the writing thread.
    fn write(&mut self, mut frame: Vec<u8>) {
        if self.backlog.load(Ordering::Acquire) == 0 {
            let sent = rustix::net::send(&self.socket, &frame, SendFlags::DONTWAIT);
            frame.drain(..sent.unwrap_or(0));
        }
        if !frame.is_empty() {
            self.backlog.fetch_add(frame.len(), Ordering::Relaxed);
            let _ = self.frames.send(frame);
        }
    }
}

impl Route {
    /// Queues `output` for the stream's reader. Returns false if the stream has ended.
    fn deliver(&self, mut output: Output) -> bool {
        if self.queued.load(Ordering::Relaxed) > MAX_QUEUED {
            output = Output::Failed("the sandbox sent more than was asked for".to_owned());
        }
        let is_last = output.is_last();
        self.queued.fetch_add(cost(&output), Ordering::Relaxed);
        self.queue.send(output).is_ok() && !is_last
    }
}

fn cost(output: &Output) -> usize {
    output.weight().max(MESSAGE_COST)
}

impl Channel {
    /// Connects through `socket`. Calls `lost` if the other end closes, which means that the machine has ended.
    pub fn connect(self: &Arc<Self>, socket: UnixStream, lost: impl FnOnce() + Send + 'static) -> Result<()> {
        let (reading, mut writing) =
            (socket.try_clone().doing("share the channel")?, socket.try_clone().doing("share the channel")?);
        let (frames, outgoing) = channel::<Vec<u8>>();
        let backlog = Arc::new(AtomicUsize::new(0));
        let (written, unwritten) = (Arc::clone(&backlog), Arc::clone(&backlog));
        std::thread::spawn(move || {
            for frame in outgoing {
                // Ignore errors: the reading thread notices a failed connection.
                let _ = writing.write_all(&frame);
                written.fetch_sub(frame.len(), Ordering::Release);
            }
        });
        let mut state = self.state.lock();
        state.generation.0 += 1;
        state.is_in_step = false;
        state.link = Some(Link { socket, frames, backlog, held: None });
        let (channel, generation) = (Arc::clone(self), state.generation);
        std::thread::spawn(move || {
            let mut messages = frame::Reader::new(reading);
            while let Ok(Some(message)) = messages.read() {
                let mut state = channel.state.lock();
                let request = (state.generation == generation).then(|| state.receive(message)).flatten();
                drop(state);
                request.into_iter().for_each(|request| channel.serve(generation, request));
                while unwritten.load(Ordering::Relaxed) > MAX_BACKLOG {
                    std::thread::sleep(Duration::from_millis(1));
                }
            }
            let mut state = channel.state.lock();
            if state.generation == generation {
                state.link = None;
                state.awaited = None;
                state.end_streams("the sandbox ended", false);
                drop(state);
                lost();
            }
        });
        Ok(())
    }

    pub(crate) fn on_request(&self, handler: impl Fn(Generation, ToHost) + Send + Sync + 'static) {
        self.handler.get_or_init(|| Box::new(handler));
    }

    fn serve(&self, generation: Generation, request: ToHost) {
        match (self.handler.get(), request) {
            (Some(handler), request) => handler(generation, request),
            (None, ToHost::Connect { connection, .. }) => {
                self.send(&ToGuest::Tcp { connection, segment: Segment::Reset })
            }
            (None, _) => {}
        }
    }

    /// Closes the connection and fails every stream with `reason`. With `keep_terminals`, the terminals that stay open
    /// across rewinds are kept.
    pub(crate) fn disconnect(&self, reason: &str, keep_terminals: bool) {
        let mut state = self.state.lock();
        state.generation.0 += 1;
        if let Some(link) = state.link.take() {
            // The socket is already closed if the machine ended first.
            let _ = link.socket.shutdown(Shutdown::Both);
        }
        state.end_streams(reason, keep_terminals);
    }

    pub fn is_connected(&self) -> bool {
        self.state.lock().link.is_some()
    }

    pub fn send(&self, message: &ToGuest) {
        self.state.lock().send(message);
    }

    pub(crate) fn generation(&self) -> Generation {
        self.state.lock().generation
    }

    /// Sends `message` only if `generation` is still the current connection, so never after a restore.
    pub(crate) fn send_in(&self, generation: Generation, message: &ToGuest) {
        let mut state = self.state.lock();
        if state.generation == generation {
            state.send(message);
        }
    }

    /// Like [`send_in`](Self::send_in), for the FUSE replies that the guest needs to finish freezing. It sends no more
    /// requests once it is frozen.
    pub(crate) fn send_bytes_in(&self, generation: Generation, bytes: Vec<u8>) {
        let mut state = self.state.lock();
        if state.generation == generation
            && let Some(link) = &mut state.link
        {
            link.write(bytes);
        }
    }

    /// Waits for a rewind to end. Returns false if the guest is still not connected after the timeout.
    pub(crate) fn await_guest(&self) -> bool {
        let (started, is_there) = (Instant::now(), |state: &State| state.link.is_some() && state.is_in_step);
        while !is_there(&self.state.lock()) && started.elapsed() < REWIND_PATIENCE {
            std::thread::sleep(Duration::from_millis(5));
        }
        is_there(&self.state.lock())
    }

    /// Sends a notice to every open stream. No stream gets the same text twice.
    pub fn announce(&self, text: &str) {
        for route in self.state.lock().routes.values_mut() {
            if route.noticed.len() < MAX_NOTICES && route.noticed.insert(text.to_owned()) {
                route.deliver(Output::Notice(text.to_owned()));
            }
        }
    }

    /// The trace context of the open stream that was started last.
    pub(crate) fn newest_trace(&self) -> Option<TraceContext> {
        let state = self.state.lock();
        state
            .routes
            .values()
            .flat_map(|route| &route.trace)
            .max_by_key(|(began, _)| *began)
            .map(|(_, trace)| trace.clone())
    }

    /// Returns a receiver for the guest's answer to `marker`, or with `None` for its first message after a boot.
    pub fn expect(&self, marker: Option<Marker>) -> Receiver<ToHost> {
        let (sender, answer) = sync_channel(1);
        self.state.lock().awaited = Some((marker, sender));
        answer
    }

    pub fn open(&self, task: Task, follows_rewinds: bool, trace: Option<TraceContext>) -> Outputs {
        let id = StreamId(u64::from_le_bytes(random()));
        let (sender, queue) = channel();
        let route = Route {
            queue: sender,
            queued: Arc::default(),
            task: follows_rewinds.then(|| match &task {
                Task::Run(Program { attachment: Attachment::Terminal(_), .. }) => task.clone(),
                _ => Task::Rejoin,
            }),
            trace: trace.map(|trace| (Instant::now(), trace)),
            noticed: HashSet::new(),
        };
        let outputs = Outputs { id, queue, queued: Arc::clone(&route.queued) };
        let mut state = self.state.lock();
        state.routes.insert(id, route);
        if state.link.is_none() {
            state.end_streams("the sandbox ended", false);
        }
        state.send(&ToGuest::Open { stream: id, task });
        outputs
    }

    pub fn input(&self, stream: StreamId, input: Input) {
        let mut state = self.state.lock();
        match (&input, state.routes.get_mut(&stream)) {
            (Input::HangUp, _) => drop(state.routes.remove(&stream)),
            (Input::Resize(size), Some(Route { task: Some(Task::Run(program)), .. })) => {
                program.attachment = Attachment::Terminal(*size);
            }
            _ => {}
        }
        state.send(&ToGuest::Input { stream, input });
    }

    /// Reconnects the terminals that were kept through a rewind, and shows `banner` on them.
    pub(crate) fn rejoin_terminals(&self, banner: &str) {
        let mut state = self.state.lock();
        let rejoin = |(&stream, route): (&StreamId, &Route)| {
            let task = route.task.clone()?;
            route.deliver(Output::Stderr(format!("\r\n[{banner}]\r\n").into_bytes().into()));
            Some(ToGuest::Open { stream, task })
        };
        let requests: Vec<ToGuest> = state.routes.iter().filter_map(rejoin).collect();
        requests.iter().for_each(|request| state.send(request));
    }
}

#[cfg(machines)]
impl belay_mount::Guest for Channel {
    fn generation(&self) -> Generation {
        self.generation()
    }

    fn send(&self, message: &ToGuest) {
        self.send(message);
    }

    fn send_bytes_in(&self, generation: Generation, bytes: Vec<u8>) {
        self.send_bytes_in(generation, bytes);
    }

    fn announce(&self, text: &str) {
        self.announce(text);
    }
}

impl State {
    /// Ignores errors, because the reading thread notices a failed connection. A client's message always fits in a
    /// frame, because it arrived in one.
    fn send(&mut self, message: &ToGuest) {
        let (Some(link), Ok(frame)) = (&mut self.link, frame::encode(message)) else { return };
        let released = match (message, &mut link.held) {
            (ToGuest::Freeze { .. }, held) => held.replace(Vec::new()),
            (ToGuest::Thaw { .. }, held) => held.take(),

            (_, Some(held)) => return held.push(frame),
            (_, None) => None,
        };
        std::iter::once(frame).chain(released.into_iter().flatten()).for_each(|frame| link.write(frame));
    }

    /// Handles a message from the guest. Returns the message if it is a request that the caller must serve.
    fn receive(&mut self, message: ToHost) -> Option<ToHost> {
        let marker = match message {
            ToHost::Booted => None,
            ToHost::Resumed { marker, .. } | ToHost::Frozen { marker, .. } => Some(marker),
            // This message was in flight when the checkpoint was taken, and was already delivered at that time.
            _ if !self.is_in_step => return None,
            ToHost::Output { output: Output::Notice(_), .. } => return None,
            ToHost::Output { stream, output } => {
                if self.routes.get(&stream).is_some_and(|route| !route.deliver(output)) {
                    self.routes.remove(&stream);
                }
                return None;
            }
            ToHost::Fuse { .. } | ToHost::Connect { .. } | ToHost::Tcp { .. } | ToHost::Request { .. } => {
                return Some(message);
            }
        };
        if let Some((_, answer)) = self.awaited.take_if(|(awaited, _)| *awaited == marker) {
            self.is_in_step |= marker.is_some();
            // The thread that waited for this answer may have timed out.
            let _ = answer.try_send(message);
        }
        None
    }

    fn end_streams(&mut self, reason: &str, keep_terminals: bool) {
        self.routes.retain(|_, route| {
            (keep_terminals && route.task.is_some()) || route.deliver(Output::Failed(reason.to_owned()))
        });
    }
}
