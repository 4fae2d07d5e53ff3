//! The `qemu` driver: QEMU's microvm, on KVM or emulated.
//!
//! Guest memory is a file that belay owns and QEMU maps, so a checkpoint reads the file directly and asks QEMU only for
//! device state. A restore starts a new QEMU on the same memory, since the old QEMU's translated code is stale.

use belay_history::sandbox::Engine;

use self::process::Starting;
mod confine;
mod memory;
mod nbd;
mod process;
mod qmp;

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use belay_base::error::{Context, Error, ErrorKind, Result};
use belay_history::host::Host;
use belay_image::boot::BootFiles;
use belay_image::tools;
use belay_store::{Hash, Store};
pub use confine::has_landlock;
use serde_json::json;

use self::confine::Confinement;
use self::memory::Memory;
use self::process::{Console, Process, Start};
use super::disk::Disk;
use super::driver::{Accelerator, Driver};
use super::layer::Layer;
use super::state::Hardware;

const MAX_DEVICE_STATE: u64 = 64 << 20;

pub struct Qemu {
    program: PathBuf,
    confinement: Option<Arc<Confinement>>,
    hardware: Hardware,
    disk: Arc<Disk>,
    memory: Memory,
    process: Option<Process>,
    /// The QEMU for the next load. It leaves the memory and the disk alone until it is given device state.
    next: Option<Starting>,
    console: Console,
    version: String,
}

impl Qemu {
    pub fn new(host: &Host, hardware: Hardware, disk: Arc<Disk>) -> Result<Self> {
        let program = tools::QEMU.find(host)?;
        let confinement = host.confines_qemu.then(|| Confinement::for_program(&program).map(Arc::new));
        Ok(Self {
            confinement: confinement.transpose().doing("confine QEMU")?,
            program,
            hardware,
            disk,
            memory: Memory::new(hardware.memory_bytes).doing("allocate the machine's memory")?,
            process: None,
            next: None,
            console: Console::default(),
            version: String::new(),
        })
    }

    fn spawn(&self, boot: Option<&BootFiles>, accelerator: Accelerator) -> std::io::Result<Starting> {
        let start = Start {
            program: &self.program,
            confinement: self.confinement.as_ref(),
            hardware: self.hardware,
            accelerator,
            memory: self.memory.file(),
            boot,
        };
        Starting::new(&start, &self.disk)
    }

    fn start(&mut self, boot: Option<&BootFiles>, accelerator: Accelerator) -> Result<UnixStream> {
        let ahead = self.next.take().filter(|next| boot.is_none() && next.accelerator == accelerator);
        let starting = ahead.map_or_else(|| self.spawn(boot, accelerator), Ok);
        self.console = starting.as_ref().map(|starting| starting.console.clone()).unwrap_or_default();
        let (process, channel) =
            starting.and_then(Starting::greet).map_err(|error| self.explain("QEMU did not start", &error))?;
        self.version.clone_from(&process.qmp.version);
        self.process = Some(process);
        Ok(channel)
    }

    fn control<T>(
        &mut self,
        action: &str,
        with: impl FnOnce(&mut qmp::Qmp) -> std::io::Result<T>,
    ) -> Result<T> {
        let outcome = self
            .process
            .as_mut()
            .map_or(Err(std::io::ErrorKind::NotConnected.into()), |process| with(&mut process.qmp));
        outcome.map_err(|error| self.explain(&format!("QEMU could not {action}"), &error))
    }

    /// Builds the error for a failure. QEMU prints the cause on its standard error, and then usually exits.
    fn explain(&self, what: &str, error: &std::io::Error) -> Error {
        let printed = self.console.settled();
        let why = printed
            .lines()
            .find(|line| line.starts_with("qemu"))
            .or_else(|| printed.lines().next_back().filter(|_| self.process.is_none()))
            .map_or_else(|| error.to_string(), str::to_owned);
        Error::machine(format!("{what}: {why}")).with_hint("`belay doctor` checks what machines need")
    }
}

impl Driver for Qemu {
    fn boot(&mut self, files: &BootFiles, accelerator: Accelerator) -> Result<UnixStream> {
        self.start(Some(files), accelerator)
    }

    fn expect_load(&mut self, accelerator: Accelerator) {
        // If this fails, the load tries again and reports why.
        self.next = self.spawn(None, accelerator).ok();
    }

    fn load(&mut self, devices: &[u8], accelerator: Accelerator) -> Result<UnixStream> {
        let incompatible = |error: Error| Error::new(ErrorKind::Incompatible, error.to_string());
        accelerator.check()?;
        let channel = self.start(None, accelerator)?;
        self.control("load the devices", |qmp| {
            qmp.migrate("migrate-incoming", |mut link| link.write_all(devices))
        })
        .map_err(incompatible)?;
        Ok(channel)
    }

    fn pause(&mut self) -> Result<()> {
        self.control("pause", |qmp| qmp.execute("stop", json!({})))
    }

    fn resume(&mut self) -> Result<()> {
        self.next = None;
        self.control("resume", |qmp| qmp.execute("cont", json!({})))
    }

    fn capture(&mut self, changed: &Layer) -> Result<Vec<u8>> {
        let mut devices = Vec::new();
        self.control("save the devices", |qmp| {
            qmp.migrate("migrate", |link| link.take(MAX_DEVICE_STATE).read_to_end(&mut devices).map(drop))
        })?;
        self.memory.scan(changed).doing("copy the machine's memory")?;
        Ok(devices)
    }

    fn accept_capture(&mut self) {
        self.memory.accept_scan();
    }

    fn forget_baseline(&mut self) -> Result<()> {
        self.memory.forget_baseline();
        Ok(())
    }

    fn halt(&mut self) {
        self.process.take().filter(|_| self.next.is_some()).into_iter().for_each(Process::end_quickly);
    }

    fn overwrite(&mut self, store: &Store, pages: &[(u64, Hash)]) -> Result<()> {
        self.memory.overwrite(store, pages).doing("write the machine's memory")
    }

    fn clear_memory(&mut self) -> Result<()> {
        self.next = None;
        self.memory = Memory::new(self.hardware.memory_bytes).doing("allocate the machine's memory")?;
        Ok(())
    }

    fn monitor(&self) -> String {
        format!("QEMU {}", self.version)
    }

    fn console(&self) -> String {
        self.console.settled()
    }
}

/// A string that changes when QEMU is upgraded. Computing it does not start QEMU.
pub(crate) fn qemu_identity(engine: &Engine) -> Result<String> {
    let program = tools::QEMU.find(engine.host())?;
    Ok(format!("{:?}", program.metadata().ok().map(|found| (found.len(), found.modified().ok()))))
}
