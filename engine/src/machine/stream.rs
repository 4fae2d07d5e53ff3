//! One stream between a client and the guest, carried over a socket to the process that owns the channel.

use std::fs::File;
use std::io::{
    PipeReader, PipeWriter, Read, Write, {self},
};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use belay_base::error::{Context, Error, Result};
use belay_wire::{CHUNK, Input, Output, Task, Window, frame, weight};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};

use super::channel::{Channel, Outputs};

/// Passes messages between a client's socket and the channel until either end is done.
pub(super) fn relay(
    channel: &Arc<Channel>,
    outputs: Outputs,
    mut inputs: frame::Reader<UnixStream>,
    client: UnixStream,
) -> std::thread::JoinHandle<()> {
    let (id, upstream, downstream) = (outputs.id, Arc::clone(channel), Arc::clone(channel));
    std::thread::spawn(move || {
        while let Ok(Some(input)) = inputs.read() {
            upstream.input(id, input);
        }
        upstream.input(id, Input::HangUp);
    });
    std::thread::spawn(move || {
        for output in outputs {
            if frame::write(&client, &output).is_err() {
                return;
            }
            if output.weight() > 0 {
                downstream.input(id, Input::Credit(output.weight() as u32));
            }
        }
    })
}

/// The client's end of a stream.
pub(crate) struct Stream {
    outputs: frame::Reader<UnixStream>,
    input: StreamInput,
    window: Arc<Window>,
    /// Closing the pipe's writer wakes the thread that waits for input, so that it reads no input meant for others.
    finished: (PipeReader, PipeWriter),
}

#[derive(Clone)]
pub(crate) struct StreamInput(Arc<Mutex<UnixStream>>);

impl StreamInput {
    /// Sends `input` and ignores errors. [`Stream::finish`] notices a broken connection.
    pub(crate) fn send(&self, input: &Input) {
        let _ = frame::write(&*self.0.lock(), input);
    }

    pub(crate) fn close(&self) {
        let _ = self.0.lock().shutdown(std::net::Shutdown::Both);
    }
}

impl Stream {
    pub(crate) fn new(socket: UnixStream) -> Result<Self> {
        Ok(Self {
            outputs: frame::Reader::new(socket.try_clone().doing("share a socket")?),
            input: StreamInput(Arc::new(Mutex::new(socket))),
            window: Arc::default(),
            finished: io::pipe().doing("create a pipe")?,
        })
    }

    /// Opens a stream to a machine that this process runs. The stream fails if the guest is silent beyond `patience`.
    pub(super) fn local(channel: &Arc<Channel>, task: Task, patience: Option<Duration>) -> Result<Self> {
        let connect = || {
            let (ours, theirs) = UnixStream::pair()?;
            ours.set_read_timeout(patience)?;
            relay(channel, channel.open(task, false, None), frame::Reader::new(theirs.try_clone()?), theirs);
            io::Result::Ok(ours)
        };
        Self::new(connect().doing("open a stream")?)
    }

    pub(crate) fn input(&self) -> StreamInput {
        self.input.clone()
    }

    /// Sends `source` as the stream's input, from another thread.
    pub(crate) fn feed(&self, mut source: File) -> Result<()> {
        let (input, window) = (self.input(), Arc::clone(&self.window));
        let finished = self.finished.0.try_clone().doing("share a pipe")?;
        std::thread::spawn(move || {
            let mut buffer = vec![0; CHUNK];
            loop {
                let mut watched =
                    [PollFd::new(&source, PollFlags::IN), PollFd::new(&finished, PollFlags::IN)];
                if rustix::io::retry_on_intr(|| poll(&mut watched, None)).is_err()
                    || !watched[1].revents().is_empty()
                {
                    return;
                }
                match source.read(&mut buffer) {
                    Ok(length @ 1..) if window.take(weight(&buffer[..length])) => {
                        input.send(&Input::Data(buffer[..length].to_vec().into()))
                    }
                    Err(error)
                        if matches!(error.kind(), io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock) => {
                    }
                    _ => return input.send(&Input::End),
                }
            }
        });
        Ok(())
    }

    /// Runs a task that only reads `source` and prints nothing, and waits for it to end.
    pub(crate) fn consume(self, source: File) -> io::Result<()> {
        self.feed(source)?;
        Ok(self.finish(&mut io::sink(), &mut io::sink(), &|_| ()).map(drop)?)
    }

    /// Returns the next output, or `None` once the other end has closed.
    pub(crate) fn next(&mut self) -> Option<Output> {
        self.outputs.read().ok().flatten()
    }

    /// Copies output until the task ends. Returns the pid, if the task started a program, and the exit code.
    pub(crate) fn finish(
        mut self,
        output: &mut dyn Write,
        errors: &mut dyn Write,
        notice: &dyn Fn(&str),
    ) -> Result<(Option<u32>, i32)> {
        let mut pid = None;
        loop {
            let written = match self.next() {
                Some(Output::Stdout(data)) => output.write_all(&data),
                Some(Output::Stderr(data)) => errors.write_all(&data),
                Some(Output::Started { pid: started }) => {
                    pid = Some(started);
                    continue;
                }
                Some(Output::Credit(bytes)) => {
                    self.window.grant(bytes);
                    continue;
                }
                Some(Output::Notice(text)) => {
                    notice(&text);
                    continue;
                }
                Some(Output::Screen { .. } | Output::NoTerminal) => continue,
                Some(Output::Exited(code)) => return Ok((pid, code)),
                Some(Output::Failed(reason)) => return Err(Error::machine(reason)),
                None => return Err(super::control::lost_contact()),
            };
            // Send SIGPIPE, as the kernel would if the program ran on the host.
            if written.is_err() {
                self.input.send(&Input::Signal(rustix::process::Signal::PIPE.as_raw()));
            }
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.window.close();
        self.input.close();
    }
}
