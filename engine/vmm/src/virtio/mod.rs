//! Virtio devices at fixed addresses. Processor threads access a device's registers, and each device has a thread that
//! serves its queues.

mod block;
mod console;
mod registers;

use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread::JoinHandle;

pub(crate) use block::Block;
pub use block::{BLOCK, Disk};
pub(crate) use console::Console;
use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use serde::{Deserialize, Serialize};
use virtio_queue::{DescriptorChain, Queue, QueueState, QueueT};
use vmm_sys_util::eventfd::EventFd;

use self::registers::Registers;
use crate::gate::Gate;
use crate::interrupt::Line;
use crate::layout::Slot;
use crate::memory::{Memory, Regions};
use crate::{Context, Result, seccomp};

const QUEUE_SIZE: u16 = 256;
/// This register and the next two are the ones that a running guest uses. Accessing them never waits for the device,
/// which may be reading from the store.
const NOTIFY: u32 = 0x50;
const INTERRUPT_STATUS: u32 = 0x60;
const INTERRUPT_ACKNOWLEDGE: u32 = 0x64;
const USED_BUFFER: u32 = 1;

pub(crate) trait Device: Send + 'static {
    const KIND: u32;
    const QUEUES: usize;
    /// The device's feature bits, without those of the transport.
    const FEATURES: u64;

    fn configuration(&self) -> Vec<u8>;
    /// Serves every request that needs no waiting for the host. Returns a socket if the device should be served again
    /// when that socket has input.
    fn serve(&mut self, queues: &mut Queues) -> Option<Arc<UnixStream>>;
    /// The messages that the device holds outside its queues, which are saved with it. A reset clears them.
    fn pending(&mut self) -> Option<&mut Vec<Vec<u8>>> {
        None
    }
}

/// Access to a device's queues while the device is being served.
pub(crate) struct Queues<'a> {
    all: &'a mut [Queue],
    memory: &'a Regions,
    gate: &'a Gate,
    has_finished_any: bool,
}

impl<'a> Queues<'a> {
    /// Passes each waiting request to `handle`, which returns how many bytes it wrote. If `handle` returns `None`, that
    /// request and the later ones stay in the queue, and `drain` returns true.
    fn drain(
        &mut self,
        index: usize,
        mut handle: impl FnMut(DescriptorChain<&'a Regions>, &'a Regions) -> Option<usize>,
    ) -> bool {
        let queue = &mut self.all[index];
        // Check the gate each time, so that a guest that keeps sending requests cannot delay a pause.
        while queue.ready()
            && self.gate.is_open()
            && let Some(request) = queue.pop_descriptor_chain(self.memory)
        {
            let head = request.head_index();
            let Some(written) = handle(request, self.memory) else {
                queue.set_next_avail(queue.next_avail().wrapping_sub(1));
                return true;
            };
            // If the guest gave an invalid address for its used ring, it gets no answer.
            self.has_finished_any |= queue.add_used(self.memory, head, written as u32).is_ok();
        }
        false
    }
}

pub(crate) struct Mmio<D> {
    state: Mutex<(Registers, Vec<Queue>, D)>,
    /// The current interrupt status. The copy in `Registers` is used only for saving and restoring.
    interrupts: AtomicU32,
    wake: Arc<OwnedFd>,
    memory: Memory,
    line: Line,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SavedDevice {
    registers: Registers,
    queues: Vec<SavedQueue>,
    pending: Vec<Vec<u8>>,
}

#[derive(Serialize, Deserialize)]
struct SavedQueue(#[serde(with = "QueueFields")] QueueState);

#[derive(Serialize, Deserialize)]
#[serde(remote = "QueueState")]
struct QueueFields {
    max_size: u16,
    next_avail: u16,
    next_used: u16,
    event_idx_enabled: bool,
    size: u16,
    ready: bool,
    desc_table: u64,
    avail_ring: u64,
    used_ring: u64,
}

/// The thread that serves a device. Dropping the worker ends the machine.
pub(crate) struct Worker {
    wake: Arc<OwnedFd>,
    gate: Arc<Gate>,
    thread: Option<JoinHandle<()>>,
}

impl<D: Device> Mmio<D> {
    pub(crate) fn new(device: D, memory: &Memory, line: Line) -> Result<Arc<Self>> {
        let queues = (0..D::QUEUES)
            .map(|_| Queue::new(QUEUE_SIZE))
            .collect::<Result<_, _>>()
            .doing("create a queue")?;
        let wake =
            Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).doing("create an event")?);
        Ok(Arc::new(Self {
            state: Mutex::new((Registers::default(), queues, device)),
            interrupts: AtomicU32::new(0),
            wake,
            memory: memory.clone(),
            line,
        }))
    }

    /// Makes KVM wake the device's thread directly when the guest has a request, so that the processor need not stop.
    pub(crate) fn wake_from_kernel(&self, machine: &VmFd, slot: Slot) -> Result<()> {
        let copy = self.wake.try_clone().doing("share an event")?;
        // SAFETY: the descriptor is an eventfd, and nothing else owns it.
        let event = unsafe { EventFd::from_raw_fd(copy.into_raw_fd()) };
        let address = IoEventAddress::Mmio((slot.base + NOTIFY).into());
        machine.register_ioevent(&event, &address, NoDatamatch).doing("connect a device to KVM")
    }

    pub(crate) fn start(self: &Arc<Self>, name: &str, gate: &Arc<Gate>) -> Result<Worker> {
        let (own, own_gate) = (Arc::clone(self), Arc::clone(gate));
        let thread = seccomp::spawn(name.to_owned(), move || {
            while own_gate.pass() {
                let input = own.serve(&own_gate);
                let mut awaited = vec![PollFd::new(&own.wake, PollFlags::IN)];
                awaited.extend(input.as_ref().map(|socket| PollFd::new(socket, PollFlags::IN)));
                // Ignore errors: the queues are checked again however the wait ends.
                let _ = poll(&mut awaited, None).and_then(|_| rustix::io::read(&own.wake, &mut [0; 8]));
            }
        })?;
        Ok(Worker { wake: Arc::clone(&self.wake), gate: Arc::clone(gate), thread: Some(thread) })
    }

    fn serve(&self, gate: &Gate) -> Option<Arc<UnixStream>> {
        let (_, all, device) = &mut *self.state.lock();
        let mut queues = Queues { all, memory: &self.memory.0, gate, has_finished_any: false };
        let input = device.serve(&mut queues);
        if queues.has_finished_any {
            self.interrupts.fetch_or(USED_BUFFER, Ordering::SeqCst);
            self.line.pulse();
        }
        input
    }

    /// Calls `change` on the device, after waiting for the work that the device has in progress.
    pub(crate) fn with_device(&self, change: impl FnOnce(&mut D)) {
        change(&mut self.state.lock().2);
    }

    pub(crate) fn read(&self, offset: u32, data: &mut [u8]) {
        if let (INTERRUPT_STATUS, Ok(word)) = (offset, <&mut [u8; 4]>::try_from(&mut *data)) {
            *word = self.interrupts.load(Ordering::SeqCst).to_le_bytes();
            return;
        }
        let (registers, queues, device) = &*self.state.lock();
        registers.read(device, queues, offset, data);
    }

    pub(crate) fn write(&self, offset: u32, value: u32) {
        match (offset, value) {
            (NOTIFY, _) => wake(&self.wake),
            (INTERRUPT_ACKNOWLEDGE, _) => _ = self.interrupts.fetch_and(!value, Ordering::SeqCst),
            _ => {
                let (registers, queues, device) = &mut *self.state.lock();
                registers.write(device, queues, offset, value);
                if (offset, value) == (registers::STATUS, 0) {
                    self.interrupts.store(0, Ordering::SeqCst);
                }
            }
        }
    }

    pub(crate) fn save(&self) -> SavedDevice {
        let (registers, queues, device) = &mut *self.state.lock();
        registers.interrupts = self.interrupts.load(Ordering::SeqCst);
        SavedDevice {
            registers: registers.clone(),
            queues: queues.iter().map(|queue| SavedQueue(queue.state())).collect(),
            pending: device.pending().cloned().unwrap_or_default(),
        }
    }

    pub(crate) fn restore(&self, saved: &SavedDevice) -> Result<()> {
        let (registers, queues, device) = &mut *self.state.lock();
        for (queue, SavedQueue(saved)) in queues.iter_mut().zip(&saved.queues) {
            *queue = Queue::try_from(*saved).doing("restore a queue")?;
        }
        registers.clone_from(&saved.registers);
        self.interrupts.store(registers.interrupts, Ordering::SeqCst);
        device.pending().into_iter().for_each(|pending| pending.clone_from(&saved.pending));
        Ok(())
    }
}

impl Worker {
    pub(crate) fn wake(&self) {
        wake(&self.wake);
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.gate.end();
        self.wake();
        self.thread.take().map(JoinHandle::join);
    }
}

fn wake(event: &OwnedFd) {
    // The write fails only if the event is already set.
    let _ = rustix::io::write(event, &1_u64.to_ne_bytes());
}
