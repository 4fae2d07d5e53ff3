//! The `kvm` driver: belay's own monitor. It learns the written pages from the dirty log, and rewinds in place.

use std::collections::BTreeSet;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_image::boot::BootFiles;
use belay_store::{BLOCK, Hash, Store};
use belay_vmm::{Boot, Memory, Monitor, PAGE, Saved};
use rayon::prelude::*;

use super::disk::Disk;
use super::driver::{Accelerator, Driver};
use super::layer::Layer;
use super::state::Hardware;

const _: () = assert!(PAGE == BLOCK && belay_vmm::BLOCK == BLOCK);
/// The number of pages that one thread handles at a time.
const BATCH: usize = 256;

pub struct Kvm {
    hardware: Hardware,
    disk: Arc<Disk>,
    memory: Memory,
    /// While the machine is halted, the monitor is kept and paused.
    monitor: Option<Monitor>,
    /// The pages that were written before the last capture. They stay listed until that capture is accepted.
    unsaved: BTreeSet<u64>,
}

impl Kvm {
    pub fn new(hardware: Hardware, disk: Arc<Disk>) -> Result<Self> {
        Ok(Self {
            hardware,
            disk,
            memory: Memory::new(hardware.memory_bytes).map_err(monitor_error)?,
            monitor: None,
            unsaved: BTreeSet::new(),
        })
    }

    fn running(&self) -> Result<&Monitor> {
        self.monitor.as_ref().ok_or_else(|| Error::machine("the machine is not running"))
    }
}

impl Driver for Kvm {
    fn boot(&mut self, files: &BootFiles, _: Accelerator) -> Result<UnixStream> {
        let boot =
            Boot { kernel: &files.kernel, initramfs: &files.initramfs, command_line: &files.command_line };
        let monitor = self.monitor.insert(
            Monitor::boot(&self.memory, self.hardware.cpus as u8, Arc::<Disk>::clone(&self.disk), boot)
                .map_err(monitor_error)?,
        );
        let channel = monitor.connect().map_err(monitor_error)?;
        monitor.resume();
        Ok(channel)
    }

    /// The monitor keeps its processors and threads through a load, so it has nothing to get ready.
    fn expect_load(&mut self, _: Accelerator) {}

    fn load(&mut self, devices: &[u8], accelerator: Accelerator) -> Result<UnixStream> {
        if self.monitor.is_none() {
            accelerator.check()?;
        }
        let monitor = Monitor::load(
            self.monitor.take(),
            &self.memory,
            Arc::<Disk>::clone(&self.disk),
            &Saved::decode(devices).map_err(monitor_error)?,
        )
        .map_err(monitor_error)?;
        self.monitor.insert(monitor).connect().map_err(monitor_error)
    }

    fn pause(&mut self) -> Result<()> {
        self.running().map(Monitor::pause)
    }

    fn resume(&mut self) -> Result<()> {
        self.running().map(Monitor::resume)
    }

    fn capture(&mut self, changed: &Layer) -> Result<Vec<u8>> {
        let (devices, mut written) =
            (self.running()?.save().and_then(|saved| saved.encode()).map_err(monitor_error)?, Vec::new());
        // Reading the dirty log clears it, so keep the pages that it reported even after a failure.
        let taken = self.running()?.take_written(|index| written.push(index));
        self.unsaved.extend(written);
        taken.map_err(monitor_error)?;
        let copy = |batch: &[u64]| {
            let mut data = vec![0; batch.len() * PAGE];
            batch
                .iter()
                .zip(data.chunks_exact_mut(PAGE))
                .try_for_each(|(&index, page)| self.memory.read(index, page))
                .map_err(monitor_error)?;
            changed.write(batch.iter().copied(), &data).doing("copy the machine's memory")
        };
        Vec::from_iter(self.unsaved.iter().copied()).par_chunks(BATCH).try_for_each(copy).map(|()| devices)
    }

    fn accept_capture(&mut self) {
        self.unsaved.clear();
    }

    /// Marks every non-zero page as unsaved. The dirty log catches any page that is written after it was read here.
    fn forget_baseline(&mut self) -> Result<()> {
        let mut page = [0; PAGE];
        for index in 0..self.hardware.memory_bytes / PAGE as u64 {
            self.memory.read(index, &mut page).map_err(monitor_error)?;
            self.unsaved.extend((page != [0; PAGE]).then_some(index));
        }
        Ok(())
    }

    fn halt(&mut self) {
        self.monitor.iter().for_each(Monitor::pause);
    }

    fn overwrite(&mut self, store: &Store, pages: &[(u64, Hash)]) -> Result<()> {
        pages.par_iter().with_min_len(BATCH).try_for_each(|&(index, hash)| {
            self.memory.overwrite(index, &store.block(hash)?).map_err(monitor_error)
        })
    }

    fn clear_memory(&mut self) -> Result<()> {
        *self = Self::new(self.hardware, Arc::clone(&self.disk))?;
        Ok(())
    }

    fn monitor(&self) -> String {
        format!("belay {}", env!("CARGO_PKG_VERSION"))
    }

    fn console(&self) -> String {
        self.monitor.as_ref().map(Monitor::console).unwrap_or_default()
    }
}

impl belay_vmm::Disk for Disk {
    fn bytes(&self) -> u64 {
        self.bytes()
    }

    fn read(&self, first: u64, buffer: &mut [u8]) -> std::io::Result<()> {
        self.read(first, buffer)
    }

    fn write(&self, first: u64, data: &[u8]) -> std::io::Result<()> {
        self.write(first, data)
    }
}

pub(crate) fn monitor_error(error: belay_vmm::Error) -> Error {
    match error {
        belay_vmm::Error::Incompatible(why) => Error::new(ErrorKind::Incompatible, why),
        other => Error::machine(other.to_string()).with_hint("`belay doctor` checks what machines need"),
    }
}
