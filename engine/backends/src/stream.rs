//! A client's end of a stream to a program. The other end is in a machine's supervisor, or in the keeper of a folder's
//! terminals.

use std::fs::File;
use std::io;
use std::io::{PipeReader, PipeWriter, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use belay_base::error::{Context, Error, Result};
use belay_wire::{CHUNK, Input, Output, Window, frame, weight};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};

/// The client's end of a stream.
pub struct Stream {
    outputs: frame::Reader<UnixStream>,
    input: StreamInput,
    window: Arc<Window>,
    /// Closing the pipe's writer wakes the thread that waits for input, so that it reads no input meant for others.
    finished: (PipeReader, PipeWriter),
}

#[derive(Clone)]
pub struct StreamInput(Arc<Mutex<UnixStream>>);

impl StreamInput {
    /// Sends `input` and ignores errors. [`Stream::finish`] notices a broken connection.
    pub fn send(&self, input: &Input) {
        let _ = frame::write(&*self.0.lock(), input);
    }

    pub fn close(&self) {
        let _ = self.0.lock().shutdown(std::net::Shutdown::Both);
    }
}

impl Stream {
    pub fn new(socket: UnixStream) -> Result<Self> {
        Ok(Self {
            outputs: frame::Reader::new(socket.try_clone().doing("share a socket")?),
            input: StreamInput(Arc::new(Mutex::new(socket))),
            window: Arc::default(),
            finished: io::pipe().doing("create a pipe")?,
        })
    }

    pub fn input(&self) -> StreamInput {
        self.input.clone()
    }

    /// Sends `source` as the stream's input, from another thread.
    pub fn feed(&self, mut source: File) -> Result<()> {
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
    pub fn next_output(&mut self) -> Option<Output> {
        self.outputs.read().ok().flatten()
    }

    /// Copies output until the task ends. Returns the pid, if the task started a program, and the exit code.
    pub fn finish(
        self,
        output: &mut dyn Write,
        errors: &mut dyn Write,
        notice: &dyn Fn(&str),
    ) -> Result<(Option<u32>, i32)> {
        self.follow([output, errors], notice, &|_| ())
    }

    /// Like [`finish`](Self::finish), and also calls `on_start` with the pid as soon as the program has started.
    pub(crate) fn follow(
        mut self,
        [output, errors]: [&mut dyn Write; 2],
        notice: &dyn Fn(&str),
        on_start: &dyn Fn(u32),
    ) -> Result<(Option<u32>, i32)> {
        let mut pid = None;
        loop {
            let written = match self.next_output() {
                Some(Output::Stdout(data)) => output.write_all(&data),
                Some(Output::Stderr(data)) => errors.write_all(&data),
                Some(Output::Started { pid: started }) => {
                    pid = Some(started);
                    on_start(started);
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
                None => return Err(lost_contact()),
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

pub(crate) fn lost_contact() -> Error {
    Error::machine("the sandbox's supervisor ended").with_hint("the next command starts it again")
}
