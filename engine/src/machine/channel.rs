//! The host's end of the link to the guest agent. It outlives the connections that rewinds replace.
//!
//! The guest is untrusted: what it sends is bounded here, and nothing waits for it without a deadline.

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

/// A guest that keeps to its window stays well below this, even just after a terminal is rejoined.
const MAX_QUEUED: usize = 4 * WINDOW;
const MESSAGE_COST: usize = 64;

/// A guest that asks and does not read the answers is not read either, until this much is left to send.
const MAX_BACKLOG: usize = 64 << 20;
const MAX_NOTICES: usize = 20;
/// How long a connection from outside waits for a rewind to end.
const REWIND_PATIENCE: Duration = Duration::from_secs(30);

/// Counts connections, so that what belongs to an old one can be told.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Generation(u64);

type Handler = Box<dyn Fn(Generation, ToHost) + Send + Sync>;

#[derive(Default)]
pub(super) struct Channel {
    state: Mutex<State>,
    /// For what the guest asks by itself. Without one it has no mounts and no network.
    handler: OnceLock<Handler>,
}

#[derive(Default)]
struct State {
    link: Option<Link>,
    generation: Generation,
    /// The guest has answered this connection's first marker.
    is_in_step: bool,
    routes: HashMap<StreamId, Route>,
    awaited: Option<(Option<Marker>, SyncSender<ToHost>)>,
}

struct Link {
    socket: UnixStream,
    frames: Sender<Vec<u8>>,
    /// The bytes in `frames`.
    backlog: Arc<AtomicUsize>,
    /// From a freeze until its thaw. QEMU moves channel data into guest memory even while it is paused,
    /// which would put that memory out of step with the device state saved beside it.
    held: Option<Vec<Vec<u8>>>,
}

struct Route {
    queue: Sender<Output>,
    queued: Arc<AtomicUsize>,
    /// Set for a terminal that is opened again after a rewind.
    task: Option<Task>,
    trace: Option<(Instant, TraceContext)>,
    noticed: HashSet<String>,
}

/// What the guest says on one stream.
pub(super) struct Outputs {
    pub(super) id: StreamId,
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

impl Route {
    /// False if the stream is over.
    fn deliver(&self, mut output: Output) -> bool {
        if self.queued.load(Ordering::Relaxed) > MAX_QUEUED {
            output = Output::Failed("the machine sent more than was asked for".to_owned());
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
    /// `lost` is called if the other end closes, which means that the machine has ended.
    pub(super) fn connect(
        self: &Arc<Self>,
        socket: UnixStream,
        lost: impl FnOnce() + Send + 'static,
    ) -> Result<()> {
        let (reading, mut writing) =
            (socket.try_clone().doing("share the channel")?, socket.try_clone().doing("share the channel")?);
        let (frames, outgoing) = channel::<Vec<u8>>();
        let backlog = Arc::new(AtomicUsize::new(0));
        let (written, unwritten) = (Arc::clone(&backlog), Arc::clone(&backlog));
        std::thread::spawn(move || {
            for frame in outgoing {
                // A link that has failed is noticed by its reader.
                let _ = writing.write_all(&frame);
                written.fetch_sub(frame.len(), Ordering::Relaxed);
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
                state.end_streams("the machine ended", false);
                drop(state);
                lost();
            }
        });
        Ok(())
    }

    pub(super) fn on_request(&self, handler: impl Fn(Generation, ToHost) + Send + Sync + 'static) {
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

    /// Ends the streams with `reason`, but for the terminals that follow rewinds if `keep_terminals` is set.
    pub(super) fn disconnect(&self, reason: &str, keep_terminals: bool) {
        let mut state = self.state.lock();
        state.generation.0 += 1;
        if let Some(link) = state.link.take() {
            // It is closed already if the machine ended first.
            let _ = link.socket.shutdown(Shutdown::Both);
        }
        state.end_streams(reason, keep_terminals);
    }

    pub(super) fn is_connected(&self) -> bool {
        self.state.lock().link.is_some()
    }

    pub(super) fn send(&self, message: &ToGuest) {
        self.state.lock().send(message);
    }

    pub(super) fn generation(&self) -> Generation {
        self.state.lock().generation
    }

    /// Sends nothing if the machine has been restored since.
    pub(super) fn send_in(&self, generation: Generation, message: &ToGuest) {
        let mut state = self.state.lock();
        if state.generation == generation {
            state.send(message);
        }
    }

    /// Waits out a rewind. False if the guest is still not there.
    pub(super) fn await_guest(&self) -> bool {
        let (started, is_there) = (Instant::now(), |state: &State| state.link.is_some() && state.is_in_step);
        while !is_there(&self.state.lock()) && started.elapsed() < REWIND_PATIENCE {
            std::thread::sleep(Duration::from_millis(5));
        }
        is_there(&self.state.lock())
    }

    /// Tells everyone who waits for a stream, each at most once.
    pub(super) fn announce(&self, text: &str) {
        for route in self.state.lock().routes.values_mut() {
            if route.noticed.len() < MAX_NOTICES && route.noticed.insert(text.to_owned()) {
                route.deliver(Output::Notice(text.to_owned()));
            }
        }
    }

    /// That of the open stream that began last.
    pub(super) fn newest_trace(&self) -> Option<TraceContext> {
        let state = self.state.lock();
        state
            .routes
            .values()
            .flat_map(|route| &route.trace)
            .max_by_key(|(began, _)| *began)
            .map(|(_, trace)| trace.clone())
    }

    /// Where the answer with `marker` will arrive. Without a marker, the guest's first word after a boot.
    pub(super) fn expect(&self, marker: Option<Marker>) -> Receiver<ToHost> {
        let (sender, answer) = sync_channel(1);
        self.state.lock().awaited = Some((marker, sender));
        answer
    }

    pub(super) fn open(&self, task: Task, follows_rewinds: bool, trace: Option<TraceContext>) -> Outputs {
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
            state.end_streams("the machine ended", false);
        }
        state.send(&ToGuest::Open { stream: id, task });
        outputs
    }

    pub(super) fn input(&self, stream: StreamId, input: Input) {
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

    /// Joins the terminals that were kept through a rewind, and shows `banner` on them.
    pub(super) fn rejoin_terminals(&self, banner: &str) {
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

impl State {
    /// A link that has failed is noticed by its reader. A client's messages were frames once, so they fit.
    fn send(&mut self, message: &ToGuest) {
        let (Some(link), Ok(frame)) = (&mut self.link, frame::encode(message)) else { return };
        let released = match (message, &mut link.held) {
            (ToGuest::Freeze { .. }, held) => held.replace(Vec::new()),
            (ToGuest::Thaw { .. }, held) => held.take(),
            // The guest cannot finish freezing without these, and asks for no more once it has.
            (ToGuest::Fuse { .. }, _) => None,
            (_, Some(held)) => return held.push(frame),
            (_, None) => None,
        };
        for frame in std::iter::once(frame).chain(released.into_iter().flatten()) {
            link.backlog.fetch_add(frame.len(), Ordering::Relaxed);
            let _ = link.frames.send(frame);
        }
    }

    /// Returns the message if it is a request of the guest's.
    fn receive(&mut self, message: ToHost) -> Option<ToHost> {
        let marker = match message {
            ToHost::Booted => None,
            ToHost::Resumed { marker, .. } | ToHost::Frozen { marker, .. } => Some(marker),
            // It was in flight when the checkpoint was taken, and was delivered then.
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
            // The asker may have given up.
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
