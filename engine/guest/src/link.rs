//! Sends messages to the host, and holds them back while the machine is frozen.

use std::fs::File;
use std::io::{self, Write};
use std::sync::mpsc::{Sender, channel};

use belay_wire::{ToHost, frame};

use crate::report;

enum Item {
    Frame(Vec<u8>),
    /// A frame after which nothing is written until `Release`, so that no transfer is under way during a pause.
    LastFrame(Vec<u8>),
    Release,
}

/// The sending side of the channel. Sending never blocks, and the streams' windows limit how much is queued.
#[derive(Clone)]
pub(crate) struct Link(Sender<Item>);

impl Link {
    pub(crate) fn new(mut port: File) -> Self {
        let (sender, items) = channel();
        std::thread::spawn(move || {
            let mut held: Option<Vec<u8>> = None;
            for item in items {
                let bytes = match (item, &mut held) {
                    (Item::Frame(frame) | Item::LastFrame(frame), Some(held)) => {
                        held.extend(frame);
                        continue;
                    }
                    (Item::Frame(frame), None) => frame,
                    (Item::LastFrame(frame), None) => {
                        held = Some(Vec::new());
                        frame
                    }
                    (Item::Release, _) => held.take().unwrap_or_default(),
                };
                report("write to the channel", port.write_all(&bytes));
            }
        });
        Self(sender)
    }

    pub(crate) fn send(&self, message: &ToHost) {
        let item = if matches!(message, ToHost::Frozen { .. }) { Item::LastFrame } else { Item::Frame };
        report("send a message", frame::encode(message).and_then(|frame| self.push(item(frame))));
    }

    pub(crate) fn release(&self) {
        report("release the channel", self.push(Item::Release));
    }

    fn push(&self, item: Item) -> io::Result<()> {
        self.0.send(item).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}
