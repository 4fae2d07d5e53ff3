//! Runs a command unattended, with a given input and a time limit, and keeps the end of its output.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::io::{Read, Seek, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use belay_backends::program::{Exec, Streams};
use belay_base::error::{Context, Result};
use belay_base::sys::processes::exit_code;
use belay_base::words::shortened;
use belay_history::sandbox::{Engine, Sandbox};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
use serde::Serialize;

use crate::exec;
use crate::steps::open::Finished;

pub const KEPT_BYTES: usize = 24 << 10;
/// How long to wait for the last output. A background child of the command may keep the pipe open for ever.
const DRAIN: Duration = Duration::from_millis(200);
const POLL: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, Default, Serialize)]
pub struct Printed {
    pub stdout: String,
    pub stderr: String,
    /// Whether the command was killed, because it took too long or because the work was cancelled.
    pub timed_out: bool,
}

impl Printed {
    /// The last few lines of the output, with credentials masked.
    pub fn ending(&self) -> String {
        let masked = belay_base::masking::mask(&format!("{}\n{}", self.stdout, self.stderr));
        let lines: Vec<&str> = masked.lines().filter(|line| !line.trim().is_empty()).collect();
        lines[lines.len().saturating_sub(10)..]
            .iter()
            .map(|line| shortened(line, 300))
            .collect::<Vec<_>>()
            .join("\n")
    }
}

/// Like [`exec`], but waits for the command and returns the end of its output.
pub fn exec_unattended(
    sandbox: &Sandbox,
    exec: &Exec,
    input: &[u8],
    limit: Duration,
) -> Result<(Finished, Printed)> {
    exec_keeping(sandbox, exec, input, limit, KEPT_BYTES)
}

/// Like [`exec_unattended`], and keeps the last `kept` bytes of each stream.
pub(crate) fn exec_keeping(
    sandbox: &Sandbox,
    exec: &Exec,
    input: &[u8],
    limit: Duration,
    kept: usize,
) -> Result<(Finished, Printed)> {
    let (streams, tails) = Tails::start(&sandbox.engine, input, kept).doing("capture the output")?;
    let running = exec::exec(sandbox, &Exec { own_group: true, ..exec.clone() }, streams)?;
    let remote = running.remote();
    let kill = || remote.signal(Signal::KILL.as_raw());
    let sentry = remote.host_process().and_then(Sentry::over);
    let (finished, timed_out) =
        within(&sandbox.engine, limit, kill, |alive| running.wait(|| drop((alive, sentry))));
    Ok((finished?, tails.finish(timed_out)))
}

/// Runs a host program outside any sandbox, then kills its background processes. Returns its exit code and output.
pub fn on_host(
    engine: &Engine,
    mut command: Command,
    input: &[u8],
    limit: Duration,
    kept: usize,
) -> io::Result<(i32, Printed)> {
    let (streams, tails) = Tails::start(engine, input, kept)?;
    let mut child = command
        .stdin(streams.input)
        .stdout(streams.output)
        .stderr(streams.errors)
        .process_group(0)
        .spawn()?;
    drop(command);
    let pid = Pid::from_child(&child);
    let sentry = Sentry::over(pid);
    // An error is ignored, since the process group may be empty.
    let kill = || _ = kill_process_group(pid, Signal::KILL);
    // Wait without reaping the child, so that its process group id cannot be reused before the kill below.
    let wait = |_alive| {
        let ask = || waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
        // macOS answers for a child that has only stopped, too.
        while rustix::io::retry_on_intr(ask).is_ok_and(|status| status.is_some_and(|own| own.stopped())) {
            std::thread::sleep(Duration::from_millis(50));
        }
    };
    let (_, timed_out) = within(engine, limit, kill, wait);
    kill();
    drop(sentry);
    Ok((exit_code(child.wait()?), tails.finish(timed_out)))
}

/// A small shell that kills a process group if belay dies first, since nothing would then enforce the time limit.
struct Sentry(Child);

impl Sentry {
    /// Starts guarding `group`. Returns `None` if the host has no shell.
    fn over(group: Pid) -> Option<Self> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &format!("read -r _; kill -s KILL -- -{}", group.as_raw_nonzero())]);
        shell.env_clear().current_dir("/").process_group(0);
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().ok().map(Self)
    }
}

impl Drop for Sentry {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Runs `wait`, and calls `kill` if `limit` passes or the work is cancelled. Also returns whether `kill` was called.
///
/// `wait` must drop its argument once the command has ended.
fn within<T>(
    engine: &Engine,
    limit: Duration,
    kill: impl FnOnce() + Send,
    wait: impl FnOnce(Sender<()>) -> T,
) -> (T, bool) {
    let (started, (alive, ended)) = (Instant::now(), channel());
    std::thread::scope(|scope| {
        let guard = scope.spawn(move || {
            while ended.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                if started.elapsed() > limit || engine.is_cancelled() {
                    kill();
                    return true;
                }
            }
            false
        });
        (wait(alive), guard.join().unwrap_or(false))
    })
}

struct Tails([Tail; 2]);

impl Tails {
    fn start(engine: &Engine, input: &[u8], kept: usize) -> io::Result<(Streams, Self)> {
        let mut file =
            if input.is_empty() { File::open("/dev/null")? } else { engine.store.scratch_file()? };
        file.write_all(input).and_then(|()| file.rewind())?;
        let ((stdout, output), (stderr, errors)) = (Tail::start(kept)?, Tail::start(kept)?);
        Ok((Streams { input: file.into(), output, errors }, Self([stdout, stderr])))
    }

    fn finish(self, timed_out: bool) -> Printed {
        let [stdout, stderr] = self.0.map(Tail::finish);
        Printed { stdout, stderr, timed_out }
    }
}

/// The last bytes of a stream, and how many came before them.
struct Tail {
    kept: Arc<Mutex<(VecDeque<u8>, usize)>>,
    closed: Receiver<()>,
}

impl Tail {
    /// Starts reading a new pipe, and also returns the pipe's write end.
    fn start(limit: usize) -> io::Result<(Self, OwnedFd)> {
        let ((mut reader, writer), (open, closed)) = (io::pipe()?, channel());
        let tail = Self { kept: Arc::default(), closed };
        let kept = Arc::clone(&tail.kept);
        std::thread::spawn(move || {
            let (_open, mut buffer) = (open, [0; 8192]);
            while let Ok(length @ 1..) = reader.read(&mut buffer) {
                let (bytes, dropped) = &mut *kept.lock();
                bytes.extend(&buffer[..length]);
                *dropped += bytes.drain(..bytes.len().saturating_sub(limit)).len();
            }
        });
        Ok((tail, writer.into()))
    }

    fn finish(self) -> String {
        let _ = self.closed.recv_timeout(DRAIN);
        let (bytes, dropped) = &mut *self.kept.lock();
        let lead =
            if *dropped > 0 { format!("[{dropped} earlier bytes are left out]\n") } else { String::new() };
        lead + &String::from_utf8_lossy(bytes.make_contiguous())
    }
}
