//! Terminals that keep running when their viewer disconnects, as in tmux.
//!
//! A terminal's screen is stored where its program runs. In a machine the guest agent stores it, so the screen is part
//! of every checkpoint. A [`View`] sends only what has changed on the screen since it last sent anything, so a slow or
//! absent viewer never blocks the program.

use std::fs::File;
use std::io::{self, Read, Write};
use std::num::NonZeroU16;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{SyncSender, channel, sync_channel};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix::pty::{grantpt, ptsname, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use crate::{CHUNK, Input, Output, TerminalSize};

const SCROLLBACK: usize = 2000;
const MAX_SIZE: TerminalSize = TerminalSize { rows: 300, columns: 1000 };
const FRAME_INTERVAL: Duration = Duration::from_millis(12);
/// How long to wait for a program's last output after it exits, if its children keep the terminal open.
const DRAIN: Duration = Duration::from_millis(200);
/// The most input messages to queue. More are dropped, as a real terminal drops input that its program does not read.
const MAX_UNREAD: usize = 4096;

impl TerminalSize {
    /// Returns the rows and columns, clamped to the range that a screen supports.
    pub fn bounded(self) -> (NonZeroU16, NonZeroU16) {
        let within = |length: u16, most| NonZeroU16::MIN.saturating_add(length.clamp(2, most) - 1);
        (within(self.rows, MAX_SIZE.rows), within(self.columns, MAX_SIZE.columns))
    }

    /// Sets the size of `terminal`. Errors are ignored: a terminal whose programs have all exited has no size to set.
    pub fn apply(self, terminal: impl AsFd) {
        let _ = tcsetwinsize(
            terminal,
            Winsize { ws_row: self.rows, ws_col: self.columns, ws_xpixel: 0, ws_ypixel: 0 },
        );
    }
}

/// Opens a pseudo-terminal. Returns the master end, and the slave end for the program.
pub fn open(size: TerminalSize) -> io::Result<(File, OwnedFd)> {
    // Through `open` and not `posix_openpt`, since only that sets CLOEXEC at once on every system.
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let master = rustix::fs::open("/dev/ptmx", flags, Mode::empty())?;
    grantpt(&master).and_then(|()| unlockpt(&master))?;
    let slave = rustix::fs::open(ptsname(&master, Vec::new())?, flags, Mode::empty())?;
    size.apply(&master);
    Ok((master.into(), slave))
}

/// All terminals, with the most recently started or shown one last. A terminal whose program has exited stays in the
/// list until a view has shown the exit.
#[derive(Default)]
pub struct Terminals(Mutex<Vec<Arc<Terminal>>>);

struct Terminal {
    name: String,
    master: Arc<File>,
    /// Input for the program. A separate thread writes it, since a program that does not read would block the writer.
    input: SyncSender<Vec<u8>>,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    parser: vt100::Parser<Questions>,
    /// Increases with each change, so that a view can tell when to send an update.
    version: u64,
    exit_code: Option<i32>,
}

/// Answers the queries that programs send to their terminal, such as for the cursor position.
struct Questions {
    answers: SyncSender<Vec<u8>>,
    background: Option<[u8; 3]>,
}

impl vt100::Callbacks for Questions {
    fn unhandled_csi(
        &mut self,
        screen: &mut vt100::Screen,
        lead: Option<u8>,
        _: Option<u8>,
        parameters: &[&[u16]],
        last: char,
    ) {
        let (row, column) = screen.cursor_position();
        let answer = match (lead, parameters, last) {
            (None, [[6]], 'n') => format!("\x1b[{};{}R", row + 1, (column + 1).min(screen.size().1.get())),
            (None, [[5]], 'n') => "\x1b[0n".to_owned(),
            (None, [] | [[0]], 'c') => "\x1b[?62;22c".to_owned(),
            (Some(b'>'), [] | [[0]], 'c') => "\x1b[>1;10;0c".to_owned(),
            _ => return,
        };
        let _ = self.answers.try_send(answer.into_bytes());
    }

    /// Answers queries for the foreground and background colours, which programs use to choose a light or dark theme.
    fn unhandled_osc(&mut self, _: &mut vt100::Screen, parameters: &[&[u8]]) {
        let (number, [red, green, blue]) = match (parameters, self.background) {
            ([b"10", b"?"], Some([_, green, _])) => (10, [if green < 128 { 0xe0 } else { 0x20 }; 3]),
            ([b"11", b"?"], Some(background)) => (11, background),
            _ => return,
        };
        let answer =
            format!("\x1b]{number};rgb:{red:02x}{red:02x}/{green:02x}{green:02x}/{blue:02x}{blue:02x}\x1b\\");
        let _ = self.answers.try_send(answer.into_bytes());
    }
}

impl Terminals {
    /// Starts a program on a new terminal, unless a terminal of this name is running. `start` is given the slave end,
    /// starts the program, and returns a function that waits for the exit code.
    pub fn keep<W: FnOnce() -> i32 + Send + 'static>(
        &self,
        name: &str,
        size: TerminalSize,
        background: Option<[u8; 3]>,
        start: impl FnOnce(OwnedFd) -> io::Result<W>,
    ) -> io::Result<()> {
        if lock(&self.0).iter().any(|kept| kept.name == name && kept.is_running()) {
            return Ok(());
        }
        let (master, slave) = open(size)?;
        let wait = start(slave)?;
        let ((input, unread), (rows, columns)) = (sync_channel::<Vec<u8>>(MAX_UNREAD), size.bounded());
        let parser = vt100::Parser::new_with_callbacks(
            rows,
            columns,
            SCROLLBACK,
            Questions { answers: input.clone(), background },
        );
        let terminal = Arc::new(Terminal {
            name: name.to_owned(),
            master: Arc::new(master),
            input,
            state: Mutex::new(State { parser, version: 0, exit_code: None }),
            changed: Condvar::new(),
        });
        let (master, reader, waiter) =
            (Arc::clone(&terminal.master), Arc::clone(&terminal), Arc::clone(&terminal));
        let (reading, drained) = channel::<()>();
        let thread = std::thread::Builder::new;
        thread().spawn(move || unread.into_iter().try_for_each(|bytes| (&*master).write_all(&bytes)))?;
        thread().spawn(move || {
            let (_reading, mut buffer) = (reading, vec![0; CHUNK]);
            loop {
                match (&*reader.master).read(&mut buffer) {
                    Ok(length @ 1..) => reader.change(|state| state.parser.process(&buffer[..length])),
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    _ => return,
                }
            }
        })?;
        thread().spawn(move || {
            let code = wait();
            let _ = drained.recv_timeout(DRAIN);
            waiter.change(|state| state.exit_code = Some(code));
        })?;
        let mut all = lock(&self.0);
        all.retain(|kept| kept.name != name || kept.is_running());
        all.push(terminal);
        Ok(())
    }

    pub fn view(self: &Arc<Self>, name: Option<&str>, size: TerminalSize) -> Option<View> {
        let mut all = lock(&self.0);
        let place = all.iter().rposition(|kept| name.is_none_or(|name| kept.name == name))?;
        let terminal = all.remove(place);
        all.push(Arc::clone(&terminal));
        drop(all);
        terminal.resize(size);
        terminal.scroll(i32::MIN);
        Some(View { terminals: Arc::clone(self), terminal, is_closed: AtomicBool::new(false) })
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.0).is_empty()
    }

    pub fn any_running(&self) -> bool {
        lock(&self.0).iter().any(|kept| kept.is_running())
    }
}

impl Terminal {
    fn is_running(&self) -> bool {
        lock(&self.state).exit_code.is_none()
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.state);
        change(&mut state);
        state.version += 1;
        self.changed.notify_all();
    }

    /// Scrolls by `rows`. A full-screen program has no scrollback, so it is sent arrow keys instead.
    fn scroll_or_press(&self, rows: i32) {
        let state = lock(&self.state);
        let (is_full_screen, lead) = (
            state.parser.screen().alternate_screen(),
            if state.parser.screen().application_cursor() { 'O' } else { '[' },
        );
        drop(state);
        if !is_full_screen {
            return self.scroll(rows);
        }
        let key = format!("\x1b{lead}{}", if rows > 0 { 'A' } else { 'B' });
        let _ = self
            .input
            .try_send(key.repeat(rows.unsigned_abs().min(MAX_SIZE.rows.into()) as usize).into_bytes());
    }

    /// Moves `rows` back into the scrollback. The parser then keeps the same rows in view while more output arrives.
    fn scroll(&self, rows: i32) {
        let mut state = lock(&self.state);
        let screen = state.parser.screen_mut();
        let before = screen.scrollback();
        screen.set_scrollback(before.saturating_add_signed(rows as isize));
        if screen.scrollback() != before {
            drop(state);
            self.change(|_| ());
        }
    }

    fn resize(&self, size: TerminalSize) {
        let (rows, columns) = size.bounded();
        self.change(|state| {
            state.parser.set_size(rows, columns);
            TerminalSize { rows: rows.get(), columns: columns.get() }.apply(&self.master);
        });
    }
}

/// One viewer's connection to a terminal.
pub struct View {
    terminals: Arc<Terminals>,
    terminal: Arc<Terminal>,
    is_closed: AtomicBool,
}

impl View {
    /// Handles input from the viewer. Never waits for the program.
    pub fn receive(&self, input: Input) {
        let terminal = &self.terminal;
        match input {
            Input::Data(data) => {
                let _ = terminal.input.try_send(data.into_vec());
                terminal.scroll(i32::MIN);
            }
            Input::Scroll(rows) => terminal.scroll_or_press(rows),
            Input::Resize(size) => terminal.resize(size),
            Input::HangUp => terminal.change(|_| self.is_closed.store(true, Ordering::Relaxed)),
            _ => {}
        }
    }

    /// Sends the screen as it changes. Returns the program's exit code, or `None` if the viewer left first.
    pub fn show(&self, mut send: impl FnMut(Output)) -> Option<i32> {
        let (mut seen, mut shape) = (None, None);
        // A copy of the screen that the viewer has, to compute the differences from.
        let mut copy = vt100::Parser::default();
        loop {
            let is_known = |state: &mut State| seen == Some(state.version);
            let waited = self.terminal.changed.wait_while(lock(&self.terminal.state), is_known);
            let state = waited.unwrap_or_else(PoisonError::into_inner);
            if self.is_closed.load(Ordering::Relaxed) {
                return None;
            }
            let (exit_code, screen) = (state.exit_code, state.parser.screen());
            seen = Some(state.version);
            let (rows, columns) = screen.size();
            if copy.screen().size() != (rows, columns) {
                copy = vt100::Parser::new(rows, columns, 0);
            }
            let changes = screen.state_diff(copy.screen());
            let size = TerminalSize { rows: rows.get(), columns: columns.get() };
            let now = Output::Screen { size, scrolled: screen.scrollback() as u32 };
            drop(state);

            if shape.replace(now.clone()).as_ref() != Some(&now) {
                send(now);
            }
            changes.as_bytes().chunks(CHUNK).for_each(|piece| send(Output::Stdout(piece.to_vec().into())));
            if exit_code.is_some() {
                lock(&self.terminals.0).retain(|kept| !Arc::ptr_eq(kept, &self.terminal));
                return exit_code;
            }
            copy.process(changes.as_bytes());
            std::thread::sleep(FRAME_INTERVAL);
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
