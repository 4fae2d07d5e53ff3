//! Creates, pauses, saves and restores one machine.

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use kvm_bindings::{
    KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, kvm_clock_data, kvm_irqchip,
};
use kvm_ioctls::{Kvm, VmFd};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::bus::Bus;
use crate::counter::Counter;
use crate::cpuid::Features;
use crate::gate::Gate;
use crate::interrupt::Line;
use crate::processor::{Processor, SavedProcessor};
use crate::serial::{Port, SavedPort};
use crate::virtio::{Block, Console, Disk, Mmio, SavedDevice, Worker};
use crate::{Boot, Context, Error, Memory, Result, layout};

/// The version of the encoding of [`Saved`].
const FORMAT: u8 = 1;

pub struct Monitor {
    processors: Vec<Processor>,
    workers: [Worker; 2],
    machine: Arc<VmFd>,
    memory: Memory,
    features: Features,
    registers: Vec<u32>,
    bus: Arc<Bus>,
    gate: Arc<Gate>,
}

/// The state of a paused machine, except for its memory and its disk.
#[derive(Serialize, Deserialize)]
pub struct Saved {
    features: Features,
    processors: Vec<SavedProcessor>,
    controllers: Vec<kvm_irqchip>,
    nanoseconds: u64,
    serial: SavedPort,
    disk: SavedDevice,
    channel: SavedDevice,
}

impl Saved {
    pub fn encode(&self) -> Result<Vec<u8>> {
        postcard::to_extend(self, vec![FORMAT]).doing("encode the machine's state")
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let saved = bytes.strip_prefix(&[FORMAT]).and_then(|rest| postcard::from_bytes(rest).ok());
        saved.ok_or_else(|| {
            Error::Incompatible("its devices are in a form that this belay does not know".to_owned())
        })
    }
}

impl Monitor {
    /// Creates a machine that is paused before the kernel's first instruction. `memory` must be empty.
    pub fn boot(memory: &Memory, processors: u8, disk: Arc<dyn Disk>, boot: Boot) -> Result<Self> {
        let monitor = Self::new(memory, processors, disk, None)?;
        boot.load(memory, processors, &monitor.processors[0].stopped())?;
        Ok(monitor)
    }

    /// Returns a paused machine in the `saved` state. `memory` must already hold that state's contents. `earlier` is
    /// reused if it is compatible, and must be paused and have the same memory and disk.
    pub fn load(earlier: Option<Self>, memory: &Memory, disk: Arc<dyn Disk>, saved: &Saved) -> Result<Self> {
        let fits = |own: &Self| {
            own.features == saved.features
                && own.processors.len() == saved.processors.len()
                && !own.gate.is_over()
        };
        let monitor = match earlier.filter(fits) {
            Some(monitor) if has_nested_paging() => monitor,
            // Without nested paging, KVM keeps shadow copies of the guest's page tables. It drops them only when the
            // memory is unmapped.
            Some(monitor) => [false, true]
                .iter()
                .try_for_each(|&is_present| memory.attach(&monitor.machine, is_present))
                .map(|()| monitor)?,
            None => Self::new(memory, saved.processors.len() as u8, disk, Some(&saved.features))?,
        };
        monitor.restore(saved).map(|()| monitor)
    }

    fn new(memory: &Memory, processors: u8, disk: Arc<dyn Disk>, needed: Option<&Features>) -> Result<Self> {
        let kvm = Kvm::new().doing("open /dev/kvm")?;
        let offered = Features::offered(&kvm)?;
        let features = match needed {
            Some(needed) => needed.check_within(&offered).map(|()| needed.clone())?,
            None => offered.without_amx(),
        };
        let machine = Arc::new(kvm.create_vm().doing("create a machine")?);
        machine
            .set_tss_address(layout::TASK_STATE)
            .and_then(|()| machine.create_irq_chip())
            .doing("create an interrupt controller")?;
        memory.attach(&machine, true)?;

        let line = |slot: layout::Slot| Line(Arc::clone(&machine), slot.line);
        let bus = Arc::new(Bus {
            serial: Mutex::new(Port::new(line(layout::SERIAL))),
            disk: Mmio::new(Block::new(disk)?, memory, line(layout::DISK))?,
            channel: Mmio::new(Console::default(), memory, line(layout::CHANNEL))?,
        });
        bus.disk.wake_from_kernel(&machine, layout::DISK)?;
        bus.channel.wake_from_kernel(&machine, layout::CHANNEL)?;
        let gate = Arc::<Gate>::default();
        let mut monitor = Self {
            processors: Vec::new(),
            workers: [bus.disk.start("disk", &gate)?, bus.channel.start("channel", &gate)?],
            registers: kvm.get_msr_index_list().doing("list the processor's registers")?.as_slice().to_vec(),
            memory: memory.clone(),
            machine,
            features,
            bus,
            gate,
        };
        for id in 0..processors {
            let handle = monitor.machine.create_vcpu(id.into()).doing("create a processor")?;
            handle.set_cpuid2(&monitor.features.of_processor(id)?).doing("give a processor its features")?;
            monitor.processors.push(Processor::start(
                id,
                handle,
                Arc::clone(&monitor.bus),
                Arc::clone(&monitor.gate),
            )?);
        }
        Ok(monitor)
    }

    /// Returns the host's end of a new channel. Data that was left in the previous channel is lost.
    pub fn connect(&self) -> Result<UnixStream> {
        let (hosts, ours) = UnixStream::pair().doing("create the channel")?;
        self.bus.channel.with_device(|console| console.connect(ours));
        Ok(hosts)
    }

    pub fn resume(&self) {
        if !self.gate.is_open() {
            // Tell the guest's watchdogs to ignore the pause. This fails until the guest has set up its clock.
            self.processors.iter().for_each(|processor| _ = processor.stopped().kvmclock_ctrl());
        }
        self.gate.set_open(true);
        // Requests may have arrived just before the pause.
        self.workers.iter().for_each(Worker::wake);
    }

    /// Pauses the machine. Returns once nothing can change the memory or the disk.
    pub fn pause(&self) {
        self.gate.set_open(false);
        self.processors.iter().for_each(Processor::kick);
        self.processors.iter().for_each(|processor| drop(processor.stopped()));
        self.bus.disk.with_device(|_| ());
        self.bus.channel.with_device(|_| ());
    }

    /// Pauses the machine and returns its state.
    pub fn save(&self) -> Result<Saved> {
        self.pause();
        if self.gate.is_over() {
            return Err("the guest has ended").doing("save the machine");
        }
        let controller = |chip_id| {
            let mut chip = kvm_irqchip { chip_id, ..Default::default() };
            self.machine.get_irqchip(&mut chip).map(|()| chip).doing("save an interrupt controller")
        };
        Ok(Saved {
            features: self.features.clone(),
            processors: self
                .processors
                .iter()
                .map(|processor| processor.save(&self.registers))
                .collect::<Result<_>>()?,
            controllers: [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_IRQCHIP_IOAPIC]
                .into_iter()
                .map(controller)
                .collect::<Result<_>>()?,
            nanoseconds: self.machine.get_clock().doing("save the clock")?.clock,
            serial: self.bus.serial.lock().save(),
            disk: self.bus.disk.save(),
            channel: self.bus.channel.save(),
        })
    }

    /// Calls `found` with the index of each page that was written since the last call, in order.
    pub fn take_written(&self, found: impl FnMut(u64)) -> Result<()> {
        self.memory.take_written(&self.machine, found)
    }

    /// Returns the guest's latest serial output. If the guest has ended, the text includes the reason.
    pub fn console(&self) -> String {
        self.bus.serial.lock().printed()
    }

    fn restore(&self, saved: &Saved) -> Result<()> {
        let mut counter =
            Counter::at_latest_of(saved.processors.iter().filter_map(SavedProcessor::time_stamp));
        self.processors
            .iter()
            .zip(&saved.processors)
            .try_for_each(|(processor, saved)| processor.restore(saved, &mut counter))?;
        saved
            .controllers
            .iter()
            .try_for_each(|chip| self.machine.set_irqchip(chip))
            .doing("restore an interrupt controller")?;
        self.machine
            .set_clock(&kvm_clock_data { clock: saved.nanoseconds, ..Default::default() })
            .doing("restore the clock")?;
        self.bus.serial.lock().restore(&saved.serial)?;
        self.bus.disk.restore(&saved.disk)?;
        self.bus.channel.restore(&saved.channel)
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.gate.end();
        self.bus.channel.with_device(Console::hang_up);
    }
}

fn has_nested_paging() -> bool {
    let is_on = |setting| {
        std::fs::read(format!("/sys/module/{setting}"))
            .is_ok_and(|value| matches!(value.first(), Some(b'Y' | b'1')))
    };
    is_on("kvm_intel/parameters/ept") || is_on("kvm_amd/parameters/npt")
}
