//! A virtual processor: the thread that runs it, and its state.

use std::os::unix::thread::JoinHandleExt;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use kvm_bindings::{
    Msrs, kvm_debugregs, kvm_lapic_state, kvm_mp_state, kvm_msr_entry, kvm_regs, kvm_sregs, kvm_vcpu_events,
    kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::{VcpuExit, VcpuFd};
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use crate::bus::Bus;
use crate::counter::Counter;
use crate::gate::Gate;
use crate::{Context, Error, Result, seccomp};

/// A signal is lost if it comes just before the guest is entered, so it is sent again.
const KICK_INTERVAL: Duration = Duration::from_micros(500);
pub(crate) const TIME_STAMP: u32 = 0x10;
const DEADLINE: u32 = 0x6e0;
const MEMORY_TYPE: u32 = 0x2ff;
const ALL_WRITE_BACK: u64 = 1 << 11 | 6;
const MISCELLANEOUS: u32 = 0x1a0;
const HYPER_V: std::ops::Range<u32> = 0x4000_0000..0x4000_1000;
/// The byte of the local interrupt controller that has the timer's mode.
const TIMER_MODE: usize = 0x322;

pub(crate) struct Processor {
    /// Its thread holds this for as long as the guest may run, or has an access to a device that is not complete.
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
    /// In the order of restoring.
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
    /// It runs whenever `gate` is open.
    pub(crate) fn start(id: u8, handle: VcpuFd, bus: Arc<Bus>, gate: Arc<Gate>) -> Result<Self> {
        static HANDLER: std::sync::OnceLock<std::io::Result<signal_hook::SigId>> = std::sync::OnceLock::new();
        // SAFETY: the handler does nothing. The signal only has to interrupt the guest.
        let handler =
            HANDLER.get_or_init(|| unsafe { signal_hook::low_level::register(libc::SIGRTMIN(), || ()) });
        handler.as_ref().doing("handle a signal")?;
        for (index, value) in set_by_firmware(|index| read_specific(&handle, index)) {
            write_specific(&handle, index, value)?;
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

    /// The gate must be closed.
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
            // SAFETY: the thread has not been joined, so its id is still its own.
            unsafe { libc::pthread_kill(thread.as_pthread_t(), libc::SIGRTMIN()) };
        }
    }

    /// `registers` are the model-specific ones that KVM lists.
    pub(crate) fn save(&self, registers: &[u32]) -> Result<SavedProcessor> {
        let handle = self.stopped();
        let read = || {
            Ok::<_, kvm_ioctls::Error>(SavedProcessor {
                // First, since it takes in start-up signals that are pending.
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
                    .filter_map(|&index| Some((index, read_specific(&handle, index)?)))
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
            // The page tables have changed under the guest, and KVM drops what it knows of them only for another root.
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
                write_specific(&handle, index, value)?;
            }
        }
        handle.set_vcpu_events(&saved.events).doing("restore a processor")
    }
}

impl Drop for Processor {
    /// The gate must have ended.
    fn drop(&mut self) {
        drop(self.stopped());
        self.thread.take().map(JoinHandle::join);
    }
}

/// The registers that firmware would set, with their values. Without the lowest bit of the second, Linux turns fast
/// string copies off on Intel's processors.
fn set_by_firmware(read: impl Fn(u32) -> Option<u64>) -> Vec<(u32, u64)> {
    let fast_strings = read(MISCELLANEOUS).map(|value| (MISCELLANEOUS, value | 1));
    [(MEMORY_TYPE, ALL_WRITE_BACK)].into_iter().chain(fast_strings).collect()
}

/// Makes the model-specific registers such that restoring them in order arms the timer.
fn keep_timer(specific: &mut [(u32, u64)], waits_for_deadline: bool) {
    // KVM arms the timer by the time stamp that it has then.
    specific.sort_by_key(|(index, _)| *index == DEADLINE);
    let now = specific.iter().find(|(index, _)| *index == TIME_STAMP).map_or(1, |(_, value)| *value);
    // One that has just passed reads as 0, and its interrupt may not have been raised yet.
    if let Some((DEADLINE, value @ 0)) = specific.last_mut().filter(|_| waits_for_deadline) {
        *value = now;
    }
}

/// Until the gate closes. An error says why the guest cannot go on.
fn run(handle: &mut VcpuFd, bus: &Bus, gate: &Gate) -> Result<(), String> {
    loop {
        // An access to a device is complete only once KVM has been entered again, even if it returns at once.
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

/// `None` if this processor has no such register.
pub(crate) fn read_specific(handle: &VcpuFd, index: u32) -> Option<u64> {
    let mut one = Msrs::from_entries(&[kvm_msr_entry { index, ..Default::default() }]).ok()?;
    (handle.get_msrs(&mut one) == Ok(1)).then(|| one.as_slice()[0].data)
}

fn write_specific(handle: &VcpuFd, index: u32, data: u64) -> Result<()> {
    let one =
        Msrs::from_entries(&[kvm_msr_entry { index, data, ..Default::default() }]).doing("set a register")?;
    // Some can only be read, and some are missing here and were never used.
    if handle.set_msrs(&one) == Ok(1) || read_specific(handle, index).unwrap_or(0) == data {
        return Ok(());
    }
    Err(Error::Incompatible(format!("this processor does not take {data:#x} in its register {index:#x}")))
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
