//! Forwards a command's output to its destination, and keeps an excerpt.

use std::fs::File;
use std::io;
use std::io::{IsTerminal, PipeReader, PipeWriter, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::thread::JoinHandle;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Excerpt;

#[derive(Default)]
pub struct Relay {
    excerpt: Arc<Mutex<Excerpt>>,
    /// The forwarding threads, each with a pipe that is closed to tell the thread that the command has ended.
    threads: Vec<(PipeWriter, JoinHandle<io::Result<()>>)>,
    has_terminal: bool,
}

/// Writes to a stream and to the excerpt.
pub struct Tee(File, Arc<Mutex<Excerpt>>);

impl Write for Tee {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let length = self.0.write(bytes)?;
        self.1.lock().write(&bytes[..length])
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

impl Relay {
    /// The excerpt, which grows while the command runs.
    pub fn excerpt(&self) -> Arc<Mutex<Excerpt>> {
        Arc::clone(&self.excerpt)
    }

    pub fn tee(&self, destination: OwnedFd) -> Tee {
        Tee(destination.into(), Arc::clone(&self.excerpt))
    }

    /// Returns the descriptors that a program on the host should get as its standard output and standard error.
    ///
    /// A terminal is passed through unchanged, since the program may set modes or read keys through it.
    pub(crate) fn stand_between(&mut self, output: OwnedFd, errors: OwnedFd) -> io::Result<[OwnedFd; 2]> {
        let identity = |stream: &OwnedFd| rustix::fs::fstat(stream).map(|stat| (stat.st_dev, stat.st_ino));
        // If both streams have the same destination, one shared pipe keeps their lines in order.
        let is_same = identity(&output)? == identity(&errors)? && !output.is_terminal();
        let output = self.pipe_to(output)?;
        let errors = if is_same { output.try_clone()? } else { self.pipe_to(errors)? };
        Ok([output, errors])
    }

    fn pipe_to(&mut self, destination: OwnedFd) -> io::Result<OwnedFd> {
        if destination.is_terminal() {
            self.has_terminal = true;
            return Ok(destination);
        }
        let ((source, writer), (ended, end), tee) = (io::pipe()?, io::pipe()?, self.tee(destination));
        // If a write to the destination fails, the pipe closes, so the program's own writes fail too.
        self.threads.push((end, std::thread::spawn(move || pass_on(source, tee, &ended))));
        Ok(writer.into())
    }

    /// Waits until all output of the ended command is forwarded. Returns the excerpt, and any error from forwarding.
    ///
    /// A reader that has closed its pipe is not an error, since the command got its SIGPIPE as usual.
    pub fn finish(self) -> (Excerpt, Option<io::Error>) {
        let mut failure = None;
        for (end, thread) in self.threads {
            drop(end);
            let error = thread.join().ok().and_then(Result::err);
            failure = failure.or(error.filter(|error| error.kind() != io::ErrorKind::BrokenPipe));
        }
        let mut excerpt = std::mem::take(&mut *self.excerpt.lock());
        if self.has_terminal {
            excerpt.add(b"[what went to the terminal is not kept]\n");
        }
        (excerpt, failure)
    }
}

fn pass_on(mut source: PipeReader, mut tee: Tee, ended: &PipeReader) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    loop {
        let mut ready = [PollFd::new(&source, PollFlags::IN), PollFd::new(ended, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut ready, None))?;
        if !ready[1].revents().is_empty() {
            break;
        }
        match source.read(&mut buffer)? {
            0 => return Ok(()),
            length => tee.write_all(&buffer[..length])?,
        }
    }
    let waiting = rustix::io::ioctl_fionread(&source)?;
    io::copy(&mut source.by_ref().take(waiting), &mut tee)?;
    let mut state = [PollFd::new(&source, PollFlags::IN)];
    poll(&mut state, Some(&Timespec::default()))?;
    if !state[0].revents().contains(PollFlags::HUP) || rustix::io::ioctl_fionread(&source)? > 0 {
        // A background job of the command still has the pipe open. `cat` forwards its output after belay has exited.
        let mut cat = Command::new("cat");
        cat.stdin(source).stdout(tee.0).stderr(Stdio::null()).current_dir("/").process_group(0);
        let mut child = cat.spawn()?;
        std::thread::spawn(move || child.wait());
    }
    Ok(())
}
