//! Carries one stream between the channel and a socket.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use belay_base::error::{Context, Result};
use belay_wire::{Input, Task, frame};

use super::channel::{Channel, Outputs};
use crate::stream::Stream;

/// Passes messages between a client's socket and the channel until either end is done.
pub fn relay(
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

/// Opens a stream to a machine that this process runs. The stream fails if the guest is silent beyond `patience`.
pub fn local(channel: &Arc<Channel>, task: Task, patience: Option<Duration>) -> Result<Stream> {
    let connect = || {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(patience)?;
        relay(channel, channel.open(task, false, None), frame::Reader::new(theirs.try_clone()?), theirs);
        io::Result::Ok(ours)
    };
    Stream::new(connect().doing("open a stream")?)
}
