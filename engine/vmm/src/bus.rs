//! Routes a processor's port I/O and memory-mapped I/O to the devices.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::layout::{CHANNEL, DISK, SERIAL};
use crate::serial::Port;
use crate::virtio::{Block, Console, Mmio};

pub(crate) struct Bus {
    pub(crate) serial: Mutex<Port>,
    pub(crate) disk: Arc<Mmio<Block>>,
    pub(crate) channel: Arc<Mmio<Console>>,
}

impl Bus {
    pub(crate) fn read_port(&self, port: u16, data: &mut [u8]) {
        data.fill(
            SERIAL.offset(port.into()).map_or(0xff, |register| self.serial.lock().read(register as u8)),
        );
    }

    pub(crate) fn write_port(&self, port: u16, data: &[u8]) {
        if let (Some(register), [value]) = (SERIAL.offset(port.into()), data) {
            self.serial.lock().write(register as u8, *value);
        }
    }

    pub(crate) fn read(&self, address: u64, data: &mut [u8]) {
        match (DISK.offset(address), CHANNEL.offset(address)) {
            (Some(offset), _) => self.disk.read(offset, data),
            (_, Some(offset)) => self.channel.read(offset, data),
            _ => data.fill(0xff),
        }
    }

    pub(crate) fn write(&self, address: u64, data: &[u8]) {
        match (DISK.offset(address), CHANNEL.offset(address), data.try_into().map(u32::from_le_bytes)) {
            (Some(offset), _, Ok(value)) => self.disk.write(offset, value),
            (_, Some(offset), Ok(value)) => self.channel.write(offset, value),
            _ => {}
        }
    }
}
