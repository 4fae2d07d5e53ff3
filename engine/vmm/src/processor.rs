//! A virtual processor: the thread that runs it, and its state.

use std::os::unix::thread::JoinHandleExt;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use kvm_bindings::{
    kvm_debugregs, kvm_lapic_state, kvm_mp_state, kvm_regs, kvm_sregs, kvm_vcpu_events, kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::{VcpuExit, VcpuFd};
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use crate::bus::Bus;
use crate::counter::Counter;
use crate::gate::Gate;
use crate::registers::{TIME_STAMP, read_msr, write_msr};
use crate::{Context, Error, Result, seccomp};

/// How often to repeat the signal that stops a processor. A signal just before guest entry is lost.
const KICK_INTERVAL: Duration = Duration::from_micros(500);
const DEADLINE: u32 = 0x6e0;
const MEMORY_TYPE: u32 = 0x2ff;
const ALL_WRITE_BACK: u64 = 1 << 11 | 6;
const MISCELLANEOUS: u32 = 0x1a0;
const HYPER_V: std::ops::Range<u32> = 0x4000_0000..0x4000_1000;
/// The offset of the byte that holds the timer's mode, in the local APIC's registers.
const TIMER_MODE: usize = 0x322;

pub(crate) struct Processor {
    /// The processor's thread holds this lock while the guest may run, and until any device access is complete.
    handle: Arc<Mutex<VcpuFd>>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SavedProcessor {
    activity: kvm_mp_state,
    general: kvm_regs,
    special: kvm_sregs,
    extended: kvm_xsave,
    extended_control: kvm_xcrs,
    debug: kvm_debugregs,
    interrupts: kvm_lapic_state,
    /// The model-specific registers (MSRs) and their values, in the order in which to restore them.
    specific: Vec<(u32, u64)>,
    events: kvm_vcpu_events,
    kilohertz: u32,
}

impl SavedProcessor {
    pub(crate) fn time_stamp(&self) -> Option<u64> {
        self.specific.iter().find(|(index, _)| *index == TIME_STAMP).map(|(_, value)| *value)
    }
}

impl Processor {
    /// Starts the processor's thread, which runs the guest whenever `gate` is open.
    pub(crate) fn start(id: u8, handle: VcpuFd, bus: Arc<Bus>, gate: Arc<Gate>) -> Result<Self> {
        static HANDLER: std::sync::OnceLock<std::io::Result<signal_hook::SigId>> = std::sync::OnceLock::new();
        // SAFETY: the handler does nothing. The signal only has to interrupt the guest.
        let handler =
            HANDLER.get_or_init(|| unsafe { signal_hook::low_level::register(libc::SIGRTMIN(), || ()) });
        handler.as_ref().doing("handle a signal")?;
        for (index, value) in set_by_firmware(|index| read_msr(&handle, index)) {
            write_msr(&handle, index, value)?;
        }
        let handle = Arc::new(Mutex::new(handle));
        let own = Arc::clone(&handle);
        let thread = seccomp::spawn(format!("processor {id}"), move || {
            while gate.pass() {
                if let Err(reason) = run(&mut own.lock(), &bus, &gate) {
                    gate.end();
                    bus.serial.lock().remark(&reason);
                    bus.channel.with_device(|console| console.hang_up());
                }
            }
        })?;
        Ok(Self { handle, thread: Some(thread) })
    }

    /// Waits for the processor to stop, and returns its handle. The gate must be closed.
    pub(crate) fn stopped(&self) -> MutexGuard<'_, VcpuFd> {
        loop {
            self.kick();
            if let Some(handle) = self.handle.try_lock_for(KICK_INTERVAL) {
                return handle;
            }
        }
    }

    pub(crate) fn kick(&self) {
        if let Some(thread) = self.thread.as_ref().filter(|_| self.handle.is_locked()) {
            // SAFETY: the thread has not been joined, so its id cannot have been reused.
            unsafe { libc::pthread_kill(thread.as_pthread_t(), libc::SIGRTMIN()) };
        }
    }

    /// Returns the processor's state. `registers` are the indexes of the model-specific registers that KVM lists.
    pub(crate) fn save(&self, registers: &[u32]) -> Result<SavedProcessor> {
        let handle = self.stopped();
        let read = || {
            Ok::<_, kvm_ioctls::Error>(SavedProcessor {
                // Read this first, because reading it makes KVM process pending start-up signals.
                activity: handle.get_mp_state()?,
                general: handle.get_regs()?,
                special: handle.get_sregs()?,
                extended: handle.get_xsave()?,
                extended_control: handle.get_xcrs()?,
                debug: handle.get_debug_regs()?,
                interrupts: handle.get_lapic()?,
                specific: registers
                    .iter()
                    .filter(|index| !HYPER_V.contains(index))
                    .filter_map(|&index| Some((index, read_msr(&handle, index)?)))
                    .collect(),
                events: handle.get_vcpu_events()?,
                kilohertz: handle.get_tsc_khz()?,
            })
        };
        let mut saved = read().doing("save a processor")?;
        keep_timer(&mut saved.specific, saved.interrupts.regs[TIMER_MODE] >> 1 & 3 == 2);
        Ok(saved)
    }

    pub(crate) fn restore(&self, saved: &SavedProcessor, counter: &mut Counter) -> Result<()> {
        let handle = self.stopped();
        if handle.get_tsc_khz().ok() != Some(saved.kilohertz) && handle.set_tsc_khz(saved.kilohertz).is_err()
        {
            return Err(Error::Incompatible(format!(
                "this processor cannot count time at {} kHz",
                saved.kilohertz
            )));
        }
        let write = || {
            handle.set_regs(&saved.general)?;
            // The guest's page tables have been overwritten, and KVM drops its cached view of them only when the root
            // (CR3) changes. So set a different root first.
            handle.set_sregs(&kvm_sregs { cr3: saved.special.cr3 ^ 0x1000, ..saved.special })?;
            handle.set_sregs(&saved.special)?;
            handle.set_mp_state(saved.activity)?;
            // SAFETY: no feature is offered that needs more than this structure's fixed size.
            unsafe { handle.set_xsave(&saved.extended) }?;
            handle.set_xcrs(&saved.extended_control)?;
            handle.set_debug_regs(&saved.debug)?;
            handle.set_lapic(&saved.interrupts)
        };
        write().doing("restore a processor")?;
        for &(index, value) in &saved.specific {
            if index != TIME_STAMP || !counter.set(&handle) {
                write_msr(&handle, index, value)?;
            }
        }
        handle.set_vcpu_events(&saved.events).doing("restore a processor")
    }
}

impl Drop for Processor {
    /// The gate must have been closed permanently, with [`Gate::end`].
    fn drop(&mut self) {
        drop(self.stopped());
        self.thread.take().map(JoinHandle::join);
    }
}

/// Returns the model-specific registers that firmware would set, with their values. Unless the lowest bit of
/// `MISCELLANEOUS` is set, Linux turns off fast string copies on Intel processors.
fn set_by_firmware(read: impl Fn(u32) -> Option<u64>) -> Vec<(u32, u64)> {
    let fast_strings = read(MISCELLANEOUS).map(|value| (MISCELLANEOUS, value | 1));
    [(MEMORY_TYPE, ALL_WRITE_BACK)].into_iter().chain(fast_strings).collect()
}

/// Adjusts the saved model-specific registers so that restoring them in order arms the timer.
fn keep_timer(specific: &mut [(u32, u64)], waits_for_deadline: bool) {
    // Put the deadline last, because KVM arms the timer relative to the time stamp counter's value at that moment.
    specific.sort_by_key(|(index, _)| *index == DEADLINE);
    let now = specific.iter().find(|(index, _)| *index == TIME_STAMP).map_or(1, |(_, value)| *value);
    // A deadline that has just passed reads as 0, and its interrupt may not have been raised yet.
    if let Some((DEADLINE, value @ 0)) = specific.last_mut().filter(|_| waits_for_deadline) {
        *value = now;
    }
}

/// Runs the guest until the gate closes. An error says why the guest cannot continue.
fn run(handle: &mut VcpuFd, bus: &Bus, gate: &Gate) -> Result<(), String> {
    loop {
        // A device access is complete only once KVM has been entered again, even if KVM returns at once.
        let is_last = !gate.is_open();
        handle.set_kvm_immediate_exit(is_last.into());
        match handle.run() {
            Ok(VcpuExit::IoIn(port, data)) => bus.read_port(port, data),
            Ok(VcpuExit::IoOut(port, data)) => bus.write_port(port, data),
            Ok(VcpuExit::MmioRead(address, data)) => bus.read(address, data),
            Ok(VcpuExit::MmioWrite(address, data)) => bus.write(address, data),
            Ok(VcpuExit::Shutdown | VcpuExit::SystemEvent(..)) => {
                return Err("the guest has reset itself".to_owned());
            }
            Ok(other) => return Err(format!("KVM stopped the guest: {other:?}")),
            Err(error) if !matches!(error.errno(), libc::EINTR | libc::EAGAIN) => {
                return Err(format!("KVM failed: {error}"));
            }
            Err(_) if is_last => return Ok(()),
            Err(_) => {}
        }
    }
}

#[test]
fn the_deadline_is_restored_after_the_time_stamp_and_is_not_lost_at_zero() {
    for (deadline, is_awaited, kept) in [(900, true, 900), (0, true, 500), (0, false, 0)] {
        let mut specific = [(DEADLINE, deadline), (TIME_STAMP, 500), (MEMORY_TYPE, 6)];
        keep_timer(&mut specific, is_awaited);
        assert_eq!(specific, [(TIME_STAMP, 500), (MEMORY_TYPE, 6), (DEADLINE, kept)]);
    }
}

#[test]
fn fast_strings_are_turned_on_beside_the_bits_that_are_set() {
    assert_eq!(set_by_firmware(|_| Some(0x1800)), [(0x2ff, 0x806), (0x1a0, 0x1801)]);
    assert_eq!(set_by_firmware(|_| None), [(0x2ff, 0x806)]);
}
