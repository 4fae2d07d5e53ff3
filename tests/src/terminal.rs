//! Runs a program on a real pty, so that a test can press keys and read the screen.
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use crate::{World, eventually};

/// A program on a real pty.
pub struct Terminal {
    /// `None` once the terminal has been closed.
    master: Option<Arc<File>>,
    reader: Option<JoinHandle<()>>,
    child: Child,
    seen: Arc<Mutex<Seen>>,
}

struct Seen {
    parser: vt100::Parser,
    bytes: Vec<u8>,
    last: Instant,
}

impl Terminal {
    /// Runs belay with `arguments` on a true-colour terminal.
    pub fn open(world: &World, arguments: &[&str], size: (u16, u16)) -> Self {
        Self::run(world.belay(arguments).env("COLORTERM", "truecolor"), size, true)
    }

    /// Runs `command` on a new pty. If `is_controlling` is false, the program gets no signal when the terminal closes.
    pub fn run(command: &mut Command, (columns, rows): (u16, u16), is_controlling: bool) -> Self {
        let (master, slave) = belay_wire::terminal::open(belay_wire::TerminalSize { rows, columns }).unwrap();
        let slave = || slave.try_clone().unwrap();
        if command.get_envs().all(|(name, _)| name != "TERM") {
            command.env("TERM", "xterm-256color");
        }
        let take_terminal = move || {
            rustix::process::setsid()?;
            Ok(if is_controlling {
                rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())
            } else {
                Ok(())
            }?)
        };
        // SAFETY: only raw system calls are made between fork and exec.
        unsafe { command.pre_exec(take_terminal) };
        let child = command.stdin(slave()).stdout(slave()).stderr(slave()).spawn().unwrap();
        // `command` keeps its descriptors of the pty open until they are replaced.
        command
            .stdin(std::process::Stdio::null())
            .stdout(std::process::Stdio::null())
            .stderr(std::process::Stdio::null());

        let seen = Arc::new(Mutex::new(Seen {
            parser: vt100::Parser::new(rows.try_into().unwrap(), columns.try_into().unwrap(), 0),
            bytes: Vec::new(),
            last: Instant::now(),
        }));
        let master = Arc::new(master);
        let (source, sink) = (Arc::downgrade(&master), Arc::clone(&seen));
        let reader = std::thread::spawn(move || {
            let mut buffer = vec![0; 64 << 10];
            while let Some(master) = source.upgrade() {
                if poll(
                    &mut [PollFd::new(&master, PollFlags::IN)],
                    Some(&Timespec { tv_sec: 0, tv_nsec: 20_000_000 }),
                ) == Ok(1)
                {
                    let Ok(length @ 1..) = (&*master).read(&mut buffer) else { return };
                    let mut seen = sink.lock().unwrap();
                    seen.last = Instant::now();
                    seen.parser.process(&buffer[..length]);
                    seen.bytes.extend(&buffer[..length]);
                }
            }
        });
        Self { master: Some(master), reader: Some(reader), child, seen }
    }

    fn master(&self) -> &File {
        self.master.as_ref().expect("the terminal is open")
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn press(&self, keys: &str) -> &Self {
        self.master().write_all(keys.as_bytes()).unwrap();
        self
    }

    /// Clicks at a column and row, counted from 0.
    pub fn click(&self, (column, row): (usize, usize)) -> &Self {
        self.press(&format!("\x1b[<0;{0};{1}M\x1b[<0;{0};{1}m", column + 1, row + 1))
    }

    /// Clicks a tab of the dashboard's detail pane.
    pub fn show_tab(&self, name: &str) -> &Self {
        self.click(self.locate(&[name, "Packages", "Trace"]))
    }

    pub fn resize(&self, (columns, rows): (u16, u16)) {
        self.seen
            .lock()
            .unwrap()
            .parser
            .screen_mut()
            .set_size(rows.try_into().unwrap(), columns.try_into().unwrap());
        set_size(self.master(), columns, rows);
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn screen(&self) -> vt100::Screen {
        self.seen.lock().unwrap().parser.screen().clone()
    }

    pub fn text(&self) -> String {
        let seen = self.seen.lock().unwrap();
        let screen = seen.parser.screen();
        screen.rows(0, screen.size().1.get()).collect::<Vec<_>>().join("\n")
    }

    /// Every byte that the program has written.
    pub fn output(&self) -> Vec<u8> {
        self.seen.lock().unwrap().bytes.clone()
    }

    /// When the program last wrote something.
    pub fn last_output(&self) -> Instant {
        self.seen.lock().unwrap().last
    }

    /// Waits until some row has all of `parts`.
    pub fn see(&self, parts: &[&str]) -> &Self {
        self.locate(parts);
        self
    }

    /// Like [`see`](Self::see). Returns the column and row of the first part.
    pub fn locate(&self, parts: &[&str]) -> (usize, usize) {
        let find = || {
            let text = self.text();
            let (row, line) =
                text.lines().enumerate().find(|(_, line)| parts.iter().all(|part| line.contains(part)))?;
            Some((line[..line.find(parts[0])?].chars().count(), row))
        };
        eventually(|| format!("{parts:?} on\n{}", self.text()), find)
    }

    pub fn see_no(&self, part: &str) -> &Self {
        eventually(
            || format!("{part:?} to leave\n{}", self.text()),
            || (!self.text().contains(part)).then_some(self),
        )
    }

    /// Waits until nothing has been drawn for `quiet`.
    pub fn settle(&self, quiet: Duration) -> &Self {
        let asked = Instant::now();
        eventually(
            || "the screen to hold still".to_owned(),
            || (self.last_output().max(asked).elapsed() > quiet).then_some(self),
        )
    }

    /// Whether the terminal's modes are back to those that a shell expects.
    pub fn is_restored(&self) -> bool {
        let screen = self.screen();
        tcgetattr(self.master()).unwrap().local_modes.contains(LocalModes::ICANON | LocalModes::ECHO)
            && !(screen.alternate_screen() || screen.hide_cursor() || screen.bracketed_paste())
            && screen.mouse_protocol_mode() == vt100::MouseProtocolMode::None
    }

    /// Closes the terminal, as when a user closes its window.
    pub fn close(&mut self) {
        self.master = None;
        self.reader.take().map(JoinHandle::join);
    }

    /// Waits until the program has ended and all its output is on the screen. Returns the exit code.
    pub fn finish(&mut self) -> Option<i32> {
        let seen = Arc::clone(&self.seen);
        let describe = || format!("the program to end:\n{}", seen.lock().unwrap().parser.screen().contents());
        let status = eventually(describe, || self.child.try_wait().unwrap());
        self.reader.take().map(JoinHandle::join);
        status.code()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        // Killing fails if the program has already ended, which is the usual case.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn set_size(master: &File, columns: u16, rows: u16) {
    tcsetwinsize(master, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
}
