//! A virtio console with one port, which carries the channel. The host's end of the port is a socket.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};

use super::{Device, Queues};

const TO_GUEST: usize = 0;
const FROM_GUEST: usize = 1;
const CONTROL_TO_GUEST: usize = 2;
const CONTROL_FROM_GUEST: usize = 3;

const DEVICE_READY: u8 = 0;
const ADD_PORT: u8 = 1;
const PORT_READY: u8 = 3;
const PORT_OPEN: u8 = 6;
const PORT_NAME: u8 = 7;
const MAX_PENDING: usize = 8;
const PIECE: usize = 32 << 10;

#[derive(Default)]
pub(crate) struct Console {
    socket: Option<Arc<UnixStream>>,
    /// Control messages that the guest has no room for yet.
    pending: Vec<Vec<u8>>,
}

impl Console {
    pub(crate) fn connect(&mut self, socket: UnixStream) {
        self.hang_up();
        self.socket = Some(Arc::new(socket));
    }

    pub(crate) fn hang_up(&mut self) {
        // The host may have closed its end already.
        let _ = self.socket.take().map(|socket| socket.shutdown(std::net::Shutdown::Both));
    }

    fn control(&mut self, queues: &mut Queues) {
        // A control message holds the port's number, the event, and the value 1.
        let message = |event: u8, text: &str| [&[0, 0, 0, 0, event, 0, 1, 0], text.as_bytes()].concat();
        queues.drain(CONTROL_FROM_GUEST, |chain, memory| {
            match chain.reader(memory).ok().and_then(|mut request| request.read_obj::<[u8; 8]>().ok()) {
                Some([.., DEVICE_READY, 0, 1, 0]) => self.pending.push(message(ADD_PORT, "")),
                Some([.., PORT_READY, 0, 1, 0]) => {
                    self.pending.extend([message(PORT_NAME, "belay"), message(PORT_OPEN, "")])
                }
                _ => {}
            }
            self.pending.truncate(MAX_PENDING);
            Some(0)
        });
        queues.drain(CONTROL_TO_GUEST, |chain, memory| {
            let message = (!self.pending.is_empty()).then(|| self.pending.remove(0))?;
            Some(chain.writer(memory).ok().and_then(|mut room| room.write(&message).ok()).unwrap_or(0))
        });
    }
}

impl Device for Console {
    const KIND: u32 = 3;
    const QUEUES: usize = 4;
    /// The multiport feature. Without it, the guest would treat the device as a terminal.
    const FEATURES: u64 = 1 << 1;

    /// Reports zero columns, zero rows and one port.
    fn configuration(&self) -> Vec<u8> {
        vec![0, 0, 0, 0, 1, 0, 0, 0]
    }

    fn serve(&mut self, queues: &mut Queues) -> Option<Arc<UnixStream>> {
        self.control(queues);
        let (socket, mut buffer, mut is_closed) = (self.socket.clone()?, [0; PIECE], false);
        queues.drain(FROM_GUEST, |chain, memory| {
            let mut send = || {
                let mut data = chain.clone().reader(memory).map_err(io::Error::other)?;
                while let length @ 1.. = data.read(&mut buffer)? {
                    (&*socket).write_all(&buffer[..length])?;
                }
                io::Result::Ok(())
            };
            // Drop the data if the host has closed its end. The guest would spin until the data is consumed.
            let _ = send();
            Some(0)
        });
        let has_room = queues.drain(TO_GUEST, |chain, memory| {
            let Some(mut room) = chain.writer(memory).ok().filter(|room| room.available_bytes() > 0) else {
                return Some(0);
            };
            match recv(&socket, &mut buffer[..room.available_bytes().min(PIECE)], RecvFlags::DONTWAIT) {
                Ok((length @ 1.., _)) => return Some(room.write(&buffer[..length]).unwrap_or(0)),
                Err(Errno::AGAIN | Errno::INTR) => {}
                _ => is_closed = true,
            }
            None
        });
        (has_room && !is_closed).then_some(socket)
    }

    fn pending(&mut self) -> Option<&mut Vec<Vec<u8>>> {
        Some(&mut self.pending)
    }
}
