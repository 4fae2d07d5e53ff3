//! A virtual machine, and the sequence of steps that saves and restores it.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant, SystemTime};

use belay_base::error::{Error, ErrorKind, Result};
use belay_base::names::random;
use belay_catalog::Transaction;
use belay_history::host::DriverKind;
use belay_history::sandbox::Engine;
use belay_history::spans::traced;
use belay_image::boot::BootFiles;
use belay_store::{BLOCK, Blocks, Sink, Writer, encode};
use belay_wire::inside::Restored;
use belay_wire::{Marker, MountPoint, PROTOCOL, Process, ToGuest, ToHost, WallClock};
use tracing::info_span;

use super::disk::{Disk, Stack};
use super::driver::{Accelerator, Driver};
use super::kvm::Kvm;
use super::layer::Layer;
use super::logins::Logins;
use super::mount::MountState;
use super::qemu::Qemu;
use super::state::{Hardware, MachineState};
use crate::supervised::channel::Channel;

const PANIC: &str = "Kernel panic";
/// The first text that a kernel prints. It must appear within [`SILENT_BOOT`].
const BANNER: &str = "Linux version";
const SILENT_BOOT: Duration = Duration::from_secs(15);
const BOOT_TIMEOUT: Duration = Duration::from_secs(180);
/// How long the guest may be silent while its disk is idle. A long flush gets up to [`MAX_WAIT`].
const PATIENCE: Duration = Duration::from_secs(10);
const MAX_WAIT: Duration = Duration::from_secs(180);

pub struct Vm {
    engine: Engine,
    hardware: Hardware,
    driver: Box<dyn Driver>,
    pub disk: Arc<Disk>,
    pub channel: Arc<Channel>,
    /// The driver's baseline as it is in the store: the memory that was last saved or restored.
    memory: Blocks,
    accelerator: Accelerator,
    hostname: String,
    pub logins: Logins,
    /// The protocol of the guest agent, once it has answered.
    pub protocol: u32,
    /// Whether the machine is paused and can be resumed, as opposed to running or halted.
    is_paused: bool,
    on_end: Arc<dyn Fn() + Send + Sync>,
}

/// The changes that were copied out of a paused machine, and are not in the store yet.
pub struct CapturedChanges {
    pages: Layer,
    devices: Vec<u8>,
    disk: Stack,
    processes: Option<Vec<Process>>,
    /// Whether the copy was taken although the guest did not flush its filesystem.
    pub is_forced: bool,
}

impl Vm {
    /// Creates a halted machine. `on_end` is called if the machine ever ends by itself.
    pub fn new(
        engine: &Engine,
        hardware: Hardware,
        accelerator: Accelerator,
        hostname: &str,
        on_end: impl Fn() + Send + Sync + 'static,
    ) -> Result<Self> {
        let disk = Arc::new(Disk::new(&engine.store, Blocks::zeros(hardware.disk_bytes / BLOCK as u64))?);
        Ok(Self {
            engine: engine.clone(),
            hardware,
            driver: driver(engine, hardware, accelerator, &disk)?,
            disk,
            channel: Arc::default(),
            memory: Blocks::zeros(hardware.memory_bytes / BLOCK as u64),
            accelerator,
            hostname: hostname.to_owned(),
            logins: Logins::default(),
            protocol: 0,
            is_paused: false,
            on_end: Arc::new(on_end),
        })
    }

    /// Boots the machine from `disk`. No program runs before [`run`](Self::run) is called.
    pub fn boot(&mut self, files: &BootFiles, disk: Blocks, accelerator: Accelerator) -> Result<()> {
        traced(info_span!("boot"), || {
            self.switch_to(accelerator)?;
            self.forget_memory()?;
            self.disk.reset(disk)?;
            let booted = self.channel.expect(None);
            let socket = self.driver.boot(files, accelerator)?;
            self.connect(socket)?;
            let (started, mut has_begun) = (Instant::now(), false);
            loop {
                match booted.recv_timeout(Duration::from_secs(1)) {
                    Ok(_) => return Ok(()),
                    Err(RecvTimeoutError::Timeout) if started.elapsed() < BOOT_TIMEOUT => {}
                    Err(_) => return Err(self.failure("the machine did not boot")),
                }
                let printed = self.driver.console();
                has_begun |= printed.contains(BANNER);
                if printed.contains(PANIC) {
                    return Err(self.failure("the machine did not boot"));
                }
                if !has_begun && started.elapsed() > SILENT_BOOT {
                    let monitor = self.driver.monitor();
                    return Err(self.failure(&format!(
                        "the machine did not boot, since {monitor} never started its kernel"
                    )));
                }
            }
        })
    }

    /// Lets the driver get ready to [`load`](Self::load) `state`, while the machine is still being saved.
    pub(crate) fn expect_load(&mut self, state: &MachineState) {
        if state.accelerator == self.accelerator {
            self.driver.expect_load(state.accelerator);
        }
    }

    /// Loads `state` into a halted machine whose memory matches the baseline. The machine stays paused until
    /// [`run`](Self::run) is called.
    pub fn load(&mut self, state: &MachineState) -> Result<()> {
        if !state.has_memory() {
            return Err(Error::new(ErrorKind::Incompatible, "it was exported without memory"));
        }
        self.switch_to(state.accelerator)?;
        let devices = self.engine.store.get(state.devices)?;
        let pages = self.memory.changes_to(&self.engine.store, state.memory)?;
        traced(info_span!("write memory", belay.pages = pages.len() as i64), || {
            self.driver.overwrite(&self.engine.store, &pages)
        })?;
        self.memory = state.memory;
        self.disk.reset(state.disk)?;
        let socket = traced(info_span!("load devices"), || self.driver.load(&devices, state.accelerator))?;
        self.connect(socket)?;
        if state.processes.is_none() {
            // The guest did not freeze, so it may be in the middle of the data of a `FuseData`.
            self.channel.send_bytes_in(self.channel.generation(), vec![0; belay_wire::fuse::MAX_REQUEST]);
        }
        Ok(())
    }

    /// Sets the guest's clock, hostname, random state and mounts, and lets its programs run. Returns false if the guest
    /// does not answer.
    pub fn run(&mut self, mounts: Vec<MountPoint>, restored: Restored) -> Result<bool> {
        traced(info_span!("resume"), || {
            self.driver.resume()?;
            let (hostname, seed, logins) = (self.hostname.clone(), random(), self.logins.newest().to_vec());
            let now = wall_clock();
            match self.ask(|marker| ToGuest::Resume { marker, now, seed, hostname, mounts, restored, logins })? {
                Some(ToHost::Resumed { protocol, .. }) if protocol > PROTOCOL => Err(Error::new(
                    ErrorKind::Incompatible,
                    format!("a later belay saved it: its agent speaks protocol {protocol}, and this belay {PROTOCOL}"),
                )
                .with_hint("upgrade belay, or boot from its disk with `belay sandbox start --boot`")),
                answer => {
self.protocol = if let Some(ToHost::Resumed { protocol, .. }) = answer { protocol } else { 0 };
Ok(answer.is_some()) }
            }
        })
    }

    pub fn pause(&mut self) -> Result<()> {
        self.is_paused = true;
        self.driver.pause()
    }

    /// The name and version of the program that runs the machine.
    pub fn monitor(&self) -> String {
        self.driver.monitor()
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.is_paused
    }

    /// Ends the machine's streams with `reason`, and stops the machine.
    pub(crate) fn halt(&mut self, reason: &str, keep_terminals: bool) {
        self.channel.disconnect(reason, keep_terminals);
        self.driver.halt();
        self.is_paused = false;
    }

    /// Resets a halted machine's memory and baseline to zeros. Use this when the two may not match.
    pub(crate) fn forget_memory(&mut self) -> Result<()> {
        self.memory = Blocks::zeros(self.memory.count);
        self.driver.clear_memory()
    }

    /// Resets the baseline, so that the next checkpoint reuses no page from an earlier checkpoint.
    pub(crate) fn forget_baseline(&mut self) -> Result<()> {
        self.driver.forget_baseline().map(|()| self.memory = Blocks::zeros(self.memory.count))
    }

    /// Freezes and pauses the machine, and copies what has changed. The caller must then resume or halt the machine.
    /// `frozen` is called between the freeze and the pause.
    pub fn still<T>(&mut self, frozen: impl FnOnce() -> T) -> Result<(CapturedChanges, T)> {
        let pages = Layer::new(&self.engine.store)?;
        let (processes, is_forced) = self.freeze()?;
        let held = frozen();
        let span = info_span!(
            "copy",
            belay.pages = tracing::field::Empty,
            belay.disk_blocks = tracing::field::Empty
        );
        let copied = traced(span.clone(), || {
            self.pause()?;
            self.disk.count_as_saved();
            Ok((self.driver.capture(&pages)?, self.disk.seal()?))
        });
        let (devices, disk) = copied.or_else(|error| self.resume().and(Err(error)))?;
        span.record("belay.pages", pages.len() as i64)
            .record("belay.disk_blocks", disk.changed_blocks() as i64);
        Ok((CapturedChanges { pages, devices, disk, processes, is_forced }, held))
    }

    pub fn resume(&mut self) -> Result<()> {
        self.is_paused = false;
        let resumed = traced(info_span!("thaw"), || self.driver.resume());
        self.channel.send(&ToGuest::Thaw { now: wall_clock() });
        resumed
    }

    /// Stores `still`, and commits it with `record`. After a failure, the next save includes these changes.
    pub fn save<T>(
        &mut self,
        still: CapturedChanges,
        mounts: Vec<MountState>,
        writer: Writer,
        record: impl FnOnce(&Transaction, &MachineState, u64) -> Result<T>,
    ) -> Result<T> {
        let store = &*self.engine.store;
        let span = info_span!("compress", belay.changed_pages = tracing::field::Empty);
        let state = traced(span.clone(), || {
            let mut pages = still.pages.save(store, &writer)?;
            pages.retain(|&(index, hash)| self.memory.leaf(store, index) != Ok(hash));
            span.record("belay.changed_pages", pages.len() as i64);
            Ok(MachineState {
                memory: self.memory.with(store, &writer, &pages)?,
                disk: still.disk.save(store, &writer)?,
                devices: writer.put(&still.devices)?,
                processes: still.processes.map(|list| writer.put(&encode(&list))).transpose()?,
                accelerator: self.accelerator,
                monitor: self.driver.monitor(),
                mounts,
            })
        })?;
        let value = traced(info_span!("sync"), || writer.commit(|db, bytes| record(db, &state, bytes)))?;
        self.driver.accept_capture();
        self.memory = state.memory;
        self.disk.rebase(state.disk);
        Ok(value)
    }

    /// Stores only the disk, without pausing the machine. `record` must keep the saved disk from being collected.
    pub(crate) fn save_disk(
        &mut self,
        writer: Writer,
        record: impl FnOnce(&Transaction, Blocks) -> Result<()>,
    ) -> Result<(Blocks, Option<Vec<Process>>)> {
        let (processes, _) = self.freeze()?;
        let sealed = self.disk.seal();
        self.channel.send(&ToGuest::Thaw { now: wall_clock() });
        let disk = sealed?.save(&self.engine.store, &writer)?;
        writer.commit(|db, _| record(db, disk))?;
        self.disk.rebase(disk);
        Ok((disk, processes))
    }

    pub fn failure(&self, what: &str) -> Error {
        let console = self.driver.console();
        let lines: Vec<&str> = console.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        let telling =
            lines.iter().find(|line| line.starts_with("Error") || line.contains(PANIC)).or(lines.last());
        let message = telling.map_or_else(|| what.to_owned(), |line| format!("{what}: {line}"));
        Error::machine(message).with_hint("`belay doctor` checks what machines need")
    }

    /// Freezes the guest. Returns its processes, if it answered, and whether its filesystem is left unflushed.
    fn freeze(&mut self) -> Result<(Option<Vec<Process>>, bool)> {
        traced(info_span!("freeze"), || {
            Ok(match self.ask(|marker| ToGuest::Freeze { marker, logins: self.logins.paths.clone() })? {
                Some(ToHost::Frozen { processes, flushed, logins, .. }) => {
                    self.logins.update(logins);
                    (Some(processes), !flushed)
                }
                _ => (None, true),
            })
        })
    }

    /// Switches a halted machine to `accelerator`. If that changes the driver, the memory starts out empty.
    fn switch_to(&mut self, accelerator: Accelerator) -> Result<()> {
        if accelerator.driver() != self.accelerator.driver() {
            self.driver = driver(&self.engine, self.hardware, accelerator, &self.disk)?;
            self.memory = Blocks::zeros(self.memory.count);
        }
        self.accelerator = accelerator;
        Ok(())
    }

    fn connect(&mut self, socket: std::os::unix::net::UnixStream) -> Result<()> {
        let on_end = Arc::clone(&self.on_end);
        self.channel.connect(socket, move || on_end())
    }

    /// Sends a request and waits for the answer. Returns `None` if the guest does not answer in time.
    fn ask(&self, request: impl FnOnce(Marker) -> ToGuest) -> Result<Option<ToHost>> {
        let marker = Marker(random());
        let answer: Receiver<ToHost> = self.channel.expect(Some(marker));
        self.channel.send(&request(marker));
        let started = Instant::now();
        while self.channel.is_connected() {
            let written = self.disk.blocks_written();
            match answer.recv_timeout(PATIENCE) {
                Ok(answer) => return Ok(Some(answer)),
                Err(RecvTimeoutError::Timeout)
                    if self.disk.blocks_written() > written && started.elapsed() < MAX_WAIT => {}
                Err(RecvTimeoutError::Timeout) => return Ok(None),
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        Err(self.failure("the machine ended"))
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        self.halt("the machine was stopped", false);
    }
}

fn driver(
    engine: &Engine,
    hardware: Hardware,
    accelerator: Accelerator,
    disk: &Arc<Disk>,
) -> Result<Box<dyn Driver>> {
    Ok(match accelerator.driver() {
        DriverKind::Kvm => Box::new(Kvm::new(hardware, Arc::clone(disk))?),
        DriverKind::Qemu => Box::new(Qemu::new(engine.host(), hardware, Arc::clone(disk))?),
    })
}

fn wall_clock() -> WallClock {
    WallClock(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64)
}
