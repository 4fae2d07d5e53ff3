//! `sandbox_exec`: a command with no input, a time limit, and the end of its output.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use belay_engine::{Context, Exec, Result, Sandbox, Streams};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::tools::Arguments;

const TIMEOUT_SECONDS: u64 = 600;
const KEPT_BYTES: usize = 24 << 10;
/// A child in the background may keep the output open for ever.
const DRAIN: Duration = Duration::from_millis(200);
const POLL: Duration = Duration::from_millis(100);

/// `directory` is where it runs unless it is told otherwise.
pub(super) fn run(sandbox: &Sandbox, given: &Arguments, directory: &Path) -> Result<Value> {
    let line = given.text("command").unwrap_or_default();
    let mut exec = Exec::new(["sh", "-c", line]);
    (exec.title, exec.own_group) = (Some(line.to_owned()), true);
    exec.workdir =
        Some(directory.join(given.text("workdir").unwrap_or_default())).filter(|path| path != Path::new(""));
    let open = || io::Result::Ok((File::open("/dev/null")?, Tail::start()?, Tail::start()?));
    let (input, (stdout, output), (stderr, errors)) = open().doing("capture the output")?;
    let running = sandbox.exec(&exec, Streams { input: input.into(), output, errors })?;

    let limit = Duration::from_secs(given.number("timeout_seconds").unwrap_or(TIMEOUT_SECONDS));
    let (remote, started, (alive, ended)) = (running.remote(), Instant::now(), channel::<()>());
    let (finished, was_killed) = std::thread::scope(|scope| {
        let guard = scope.spawn(move || {
            while ended.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                if started.elapsed() > limit || sandbox.engine().is_cancelled() {
                    remote.signal(libc::SIGKILL);
                    return true;
                }
            }
            false
        });
        (running.wait(|| drop(alive)), guard.join().unwrap_or(false))
    });
    let mut result = json!(finished?);
    (result["stdout"], result["stderr"], result["timed_out"]) =
        (stdout.finish().into(), stderr.finish().into(), was_killed.into());
    Ok(result)
}

/// The last bytes of a stream, and how many came before them.
struct Tail {
    kept: Arc<Mutex<(VecDeque<u8>, usize)>>,
    closed: Receiver<()>,
}

impl Tail {
    /// With the end to write to.
    fn start() -> io::Result<(Self, OwnedFd)> {
        let ((mut reader, writer), (open, closed)) = (io::pipe()?, channel());
        let tail = Self { kept: Arc::default(), closed };
        let kept = Arc::clone(&tail.kept);
        std::thread::spawn(move || {
            let (_open, mut buffer) = (open, [0; 8192]);
            while let Ok(length @ 1..) = reader.read(&mut buffer) {
                let (bytes, dropped) = &mut *kept.lock();
                bytes.extend(&buffer[..length]);
                *dropped += bytes.drain(..bytes.len().saturating_sub(KEPT_BYTES)).len();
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
