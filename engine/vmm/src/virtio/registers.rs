//! The registers of virtio over memory-mapped I/O, version 2.

use serde::{Deserialize, Serialize};
use virtio_queue::{Queue, QueueT};

use super::Device;

pub(super) const STATUS: u32 = 0x70;
const CONFIGURATION: u32 = 0x100;
/// The feature bits for version 1 of the virtio standard and for indirect descriptors.
const TRANSPORT_FEATURES: u64 = 1 << 32 | 1 << 28;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Registers {
    status: u32,
    feature_word: u32,
    queue: u32,
    pub(super) interrupts: u32,
}

impl Registers {
    pub(super) fn read<D: Device>(&self, device: &D, queues: &[Queue], offset: u32, data: &mut [u8]) {
        let (queue, features) = (queues.get(self.queue as usize), D::FEATURES | TRANSPORT_FEATURES);
        let value = match offset {
            0x00 => u32::from_le_bytes(*b"virt"),
            0x04 => 2,
            0x08 => D::KIND,
            0x10 => features.unbounded_shr(self.feature_word.saturating_mul(32)) as u32,
            0x34 => queue.map_or(0, |queue| queue.max_size().into()),
            0x44 => queue.is_some_and(|queue| queue.ready()).into(),
            STATUS => self.status,
            _ => 0,
        };
        let (source, start) = match offset.checked_sub(CONFIGURATION) {
            Some(start) => (device.configuration(), start as usize),
            None => (value.to_le_bytes().into(), 0),
        };
        (start..).zip(data).for_each(|(index, byte)| *byte = source.get(index).copied().unwrap_or(0));
    }

    /// Writes a register. The features that the guest accepts are not stored, since nothing depends on them.
    pub(super) fn write<D: Device>(&mut self, device: &mut D, queues: &mut [Queue], offset: u32, value: u32) {
        match (offset, queues.get_mut(self.queue as usize)) {
            (0x14, _) => self.feature_word = value,
            (0x30, _) => self.queue = value,
            (0x38, Some(queue)) => queue.set_size(value as u16),
            (0x44, Some(queue)) => queue.set_ready(value == 1),
            (STATUS, _) if value == 0 => {
                *self = Self::default();
                queues.iter_mut().for_each(QueueT::reset);
                device.pending().into_iter().for_each(Vec::clear);
            }
            (STATUS, _) => self.status = value,
            (0x80, Some(queue)) => queue.set_desc_table_address(Some(value), None),
            (0x84, Some(queue)) => queue.set_desc_table_address(None, Some(value)),
            (0x90, Some(queue)) => queue.set_avail_ring_address(Some(value), None),
            (0x94, Some(queue)) => queue.set_avail_ring_address(None, Some(value)),
            (0xa0, Some(queue)) => queue.set_used_ring_address(Some(value), None),
            (0xa4, Some(queue)) => queue.set_used_ring_address(None, Some(value)),
            _ => {}
        }
    }
}
