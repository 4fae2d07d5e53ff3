//! The connection to a sandbox's terminal. Threads read and write it, so a paused machine never blocks the dashboard.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use belay_backends::program::Exec;
use belay_base::error::Result;
use belay_engine::terminal::{Shown, TerminalInput, start_terminal, view_terminal};
use belay_environment::shell;
use belay_history::sandbox::Sandbox;
use belay_themes::Rgb;
use belay_undo::recovery::lock_settled;
use belay_wire::TerminalSize;
use parking_lot::{Condvar, Mutex};
use tokio::sync::mpsc::UnboundedSender;

use super::state::Event;

const RETRY: Duration = Duration::from_millis(100);

pub(super) enum Order {
    Attach(Box<Wanted>),
    Write(Vec<u8>),
    Resize(TerminalSize),
    Scroll(i32),
    Detach,
}

pub(super) struct Wanted {
    pub(super) sandbox: Sandbox,
    /// The agent to run. Its title names its terminal. With `None`, the last terminal is shown, or else a new shell.
    pub(super) agent: Option<Exec>,
    pub(super) size: TerminalSize,
    pub(super) background: Option<Rgb>,
    pub(super) picture: Arc<Picture>,
}

/// The screen that the reader thread updates and the dashboard draws. It is shared, so heavy output never queues up.
#[derive(Default)]
pub(super) struct Picture {
    pub(super) seen: Mutex<Seen>,
    /// Set while a `TerminalChanged` event is waiting to be handled, so that no second one is sent.
    pub(super) is_announced: AtomicBool,
}

#[derive(Default)]
pub(super) struct Seen {
    pub(super) parser: vt100::Parser,
    /// How many rows the view is scrolled back.
    pub(super) scrolled: u32,
    pub(super) status: Status,
}

#[derive(Default, PartialEq)]
pub(super) enum Status {
    #[default]
    Connecting,
    Live,
    /// The connection has ended, for the given reason.
    Over(String),
}

pub(super) struct Link {
    orders: Sender<Order>,
    line: Arc<Line>,
}

/// The state that the reader and writer threads share.
struct Line {
    state: Mutex<LineState>,
    changed: Condvar,
}

struct LineState {
    input: Option<TerminalInput>,
    size: TerminalSize,
    is_closed: bool,
}

impl Link {
    pub(super) fn open(wanted: Wanted, events: UnboundedSender<Event>) -> Self {
        let (orders, pending) = channel();
        let line = Arc::new(Line {
            state: Mutex::new(LineState { input: None, size: wanted.size, is_closed: false }),
            changed: Condvar::new(),
        });
        let (written, reader) = (Arc::clone(&line), Reader { wanted, line: Arc::clone(&line), events });
        std::thread::spawn(move || {
            for order in pending {
                let Some(input) = written.input() else { break };
                match order {
                    Order::Write(bytes) => input.write(&bytes),
                    Order::Resize(size) => input.resize(size),
                    Order::Scroll(rows) => input.scroll(rows),
                    Order::Attach(_) | Order::Detach => {}
                }
            }
            written.close();
        });
        std::thread::spawn(move || {
            let why = reader.follow().unwrap_or_else(|error| error.to_string());
            reader.line.close();
            reader.change(|seen| seen.status = Status::Over(why));
        });
        Self { orders, line }
    }

    /// Queues an order for the writer thread. Queued orders are still delivered after the link is dropped.
    pub(super) fn send(&self, order: Order) {
        if let Order::Resize(size) = order {
            self.line.state.lock().size = size;
        }
        let _ = self.orders.send(order);
    }
}

impl Line {
    /// Waits until the terminal is connected, and returns its input. `None` if the connection has been closed.
    fn input(&self) -> Option<TerminalInput> {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| state.input.is_none() && !state.is_closed);
        state.input.clone()
    }

    /// Sets or clears the terminal's input. Returns false if the connection has been closed.
    fn connect(&self, input: Option<TerminalInput>) -> bool {
        let mut state = self.state.lock();
        state.input = input;
        self.changed.notify_all();
        !state.is_closed
    }

    fn close(&self) {
        let mut state = self.state.lock();
        let input = state.input.take();
        state.is_closed = true;
        self.changed.notify_all();
        drop(state);
        input.iter().for_each(TerminalInput::close);
    }
}

struct Reader {
    wanted: Wanted,
    line: Arc<Line>,
    events: UnboundedSender<Event>,
}

impl Reader {
    /// Reads the terminal's output, and reconnects after each rewind. Returns the reason why the connection ended.
    fn follow(&self) -> Result<String> {
        let Wanted { sandbox, agent, .. } = &self.wanted;
        let (mut may_start, name) =
            (agent.is_none(), agent.as_ref().and_then(|agent| agent.title.as_deref()));
        match agent {
            Some(agent) => self.start(agent.clone())?,
            None if sandbox.capabilities().has_supervisor => {
                lock_settled(sandbox)?.with_supervisor(|supervisor| supervisor.start())?
            }
            None => {}
        }
        let start_shell = || self.start(shell::command(sandbox, &sandbox.engine().host().store)?);
        loop {
            let size = self.line.state.lock().size;
            let Some(mut view) = view_terminal(sandbox, name, size)? else {
                if std::mem::take(&mut may_start) {
                    start_shell()?;
                    continue;
                }
                return Ok(format!("{} has stopped", sandbox.name()));
            };
            let mut is_first = true;
            loop {
                match view.receive() {
                    Shown::Screen { size, scrolled } => {
                        if is_first && !self.line.connect(Some(view.input())) {
                            return Ok(String::new());
                        }
                        self.change(|seen| {
                            let (rows, columns) = size.bounded();
                            if is_first || seen.parser.screen().size() != (rows, columns) {
                                seen.parser = vt100::Parser::new(rows, columns, 0);
                            }
                            (seen.scrolled, seen.status) = (scrolled, Status::Live);
                        });
                        (is_first, may_start) = (false, false);
                    }
                    Shown::Drawing(bytes) => self.change(|seen| seen.parser.process(&bytes)),
                    Shown::Notice(text) => drop(self.events.send(Event::Notice(text))),
                    Shown::Ended(code) => return Ok(format!("it has ended with code {code}")),
                    Shown::Absent if std::mem::take(&mut may_start) => break start_shell()?,
                    Shown::Absent => return Ok("this checkpoint is from before it started".to_owned()),
                    _ => {
                        if !self.line.connect(None) {
                            return Ok(String::new());
                        }
                        self.change(|seen| seen.status = Status::Connecting);
                        break std::thread::sleep(RETRY);
                    }
                }
            }
        }
    }

    fn start(&self, exec: Exec) -> Result<()> {
        let (Wanted { sandbox, size, background, .. }, name) =
            (&self.wanted, exec.title.clone().unwrap_or_default());
        start_terminal(sandbox, &name, &shell::on_kept_terminal(sandbox, exec), *size, *background)
    }

    fn change(&self, change: impl FnOnce(&mut Seen)) {
        change(&mut self.wanted.picture.seen.lock());
        if !self.wanted.picture.is_announced.swap(true, Ordering::SeqCst) {
            let _ = self.events.send(Event::TerminalChanged);
        }
    }
}
