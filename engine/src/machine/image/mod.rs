//! From a list of packages to a booted template, in three steps whose results are kept in the store:
//! a root filesystem archive with its [`Kernel`], a disk that the guest unpacked it onto, and a machine
//! booted from that disk. Nothing from an image is unpacked on the host.

mod debian;
pub(super) mod format;
mod kernel;

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use belay_wire::{Task, frame};
pub(super) use kernel::Kernel;
use rusqlite::{Connection, OptionalExtension};
use serde::{Deserialize, Serialize};

use super::driver::Accelerator;
use super::stream::{Stream, relay};
use super::vm::Vm;
use super::{Hardware, MachineState};
use crate::engine::Engine;
use crate::error::{Context, Result};
use crate::lock::{Access, Lock};
use crate::report::Reporter;
use crate::store::{Blocks, Content, Hash, Json, Live, Sink, Store, Writer};
use crate::tree::ChunkReader;

const TEMPLATE_HOSTNAME: &str = "belay";
/// Enough to unpack in, whatever the machine will have.
const UNPACK_MEMORY: u64 = 512 << 20;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Artifact {
    Archive {
        archive: Blob,
        kernel: Kernel,
    },
    Disk(Blocks),
    /// `built_with` covers what makes a template stale: the guest agent, QEMU and the accelerator.
    Template {
        built_with: Hash,
        state: MachineState,
    },
}

/// A stored file.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Blob {
    content: Content,
    size: u64,
}

impl Blob {
    fn save(file: &File, sink: &dyn Sink, reporter: &dyn Reporter) -> io::Result<Self> {
        Content::save(file, &file.metadata()?, sink, reporter).map(|(content, size)| Self { content, size })
    }

    fn open(self, store: &Store) -> Result<impl Read + Send> {
        Ok(ChunkReader::new(self.content.chunks(store, self.size)?))
    }
}

pub(super) fn exists(store: &Store, packages: &[String]) -> Result<bool> {
    Ok(find(store, &debian::image_name(packages)?)?.is_some())
}

/// A booted machine of this kind, built first if there is none.
pub(super) fn template(
    engine: &Engine,
    packages: &[String],
    hardware: Hardware,
    accelerator: Accelerator,
) -> Result<(Kernel, MachineState)> {
    let (store, reporter) = (&*engine.store, &*engine.reporter);
    let image_key = debian::image_name(packages)?;
    let disk_key = format!("{image_key} disk={}", hardware.disk_bytes);
    let template_key = format!("{disk_key} memory={} cpus={}", hardware.memory_bytes, hardware.cpus);
    let current = Hash::of(
        format!("{:?} {} {accelerator:?}", Hash::of(kernel::GUEST), engine.qemu_identity()?).as_bytes(),
    );
    // Building belongs to no sandbox, so its spans would be listed nowhere.
    let _untraced = tracing::subscriber::set_default(tracing::subscriber::NoSubscriber::new());
    let mut building = None;
    loop {
        match (find(store, &image_key)?, find(store, &disk_key)?, find(store, &template_key)?) {
            (Some(Artifact::Archive { kernel, .. }), _, Some(Artifact::Template { built_with, state }))
                if built_with == current =>
            {
                return Ok((kernel, state));
            }
            // Whoever had the lock may have built it, so look again.
            _ if building.is_none() => {
                building = Some(Lock::take(&store.lock_path("images"), Access::Exclusive, reporter)?)
            }
            (Some(Artifact::Archive { kernel, .. }), Some(Artifact::Disk(disk)), _) => {
                reporter.step("booting", 0, None)?;
                let mut vm = Vm::new(engine, hardware, TEMPLATE_HOSTNAME, || ())?;
                vm.boot(&kernel.boot_files(store, false)?, disk, accelerator)?;
                let still = vm.still()?;
                vm.save(still, Writer::new(store, reporter)?, |db, state, _| {
                    keep(db, &template_key, &Artifact::Template { built_with: current, state: state.clone() })
                })?;
            }
            (Some(Artifact::Archive { archive, kernel }), ..) => {
                build_disk(engine, &disk_key, archive, &kernel, hardware, accelerator)?
            }
            _ => build_archive(engine, &image_key, packages)?,
        }
    }
}

fn build_archive(engine: &Engine, key: &str, packages: &[String]) -> Result<()> {
    super::tools::MKE2FS.find(engine.host())?;
    let (store, reporter) = (&*engine.store, &*engine.reporter);
    let tar = debian::bootstrap(engine, packages)?;
    reporter.step("storing the image", 0, None)?;
    let writer = Writer::new(store, reporter)?;
    let kernel = Kernel::from_archive(&tar, &writer, reporter).doing("take the kernel from the image")?;
    let archive = Blob::save(&tar, &writer, reporter).doing("store the image")?;
    writer.commit(|db, _| keep(db, key, &Artifact::Archive { archive, kernel }))
}

fn build_disk(
    engine: &Engine,
    key: &str,
    archive: Blob,
    kernel: &Kernel,
    hardware: Hardware,
    accelerator: Accelerator,
) -> Result<()> {
    let (store, reporter) = (&*engine.store, &*engine.reporter);
    reporter.step("formatting the disk", 0, None)?;
    // Nothing names the empty disk, so an open writer keeps it from being collected meanwhile.
    let _lease = Writer::new(store, reporter)?;
    let empty = format::empty_disk(engine, hardware.disk_bytes)?;
    reporter.step("booting", 0, None)?;
    let mut vm = Vm::new(
        engine,
        Hardware { memory_bytes: UNPACK_MEMORY, cpus: 1, ..hardware },
        TEMPLATE_HOSTNAME,
        || (),
    )?;
    vm.boot(&kernel.boot_files(store, true)?, empty, accelerator)?;
    unpack(&vm, archive.open(store)?, archive.size, reporter)
        .doing("unpack the image")
        .map_err(|error| error.within("building the disk"))?;
    reporter.step("storing the disk", 0, None)?;
    vm.save_disk(Writer::new(store, reporter)?, |db, disk| keep(db, key, &Artifact::Disk(disk))).map(drop)
}

fn unpack(vm: &Vm, mut archive: impl Read + Send, size: u64, reporter: &dyn Reporter) -> io::Result<()> {
    let (ours, theirs) = UnixStream::pair()?;
    let outputs = vm.channel.open(Task::Unpack { into: b"/".to_vec().into() }, false);
    relay(&vm.channel, outputs, frame::Reader::new(theirs.try_clone()?), theirs);
    let stream = Stream::new(ours)?;
    let send = move |pipe: &mut io::PipeWriter| {
        let mut done = 0;
        while let copied @ 1.. = io::copy(&mut archive.by_ref().take(1 << 20), pipe)? {
            done += copied;
            reporter.step("unpacking the image", done, Some(size))?;
        }
        pipe.flush()
    };
    crate::copy::through_pipe(send, |input| {
        stream.feed(input)?;
        Ok(stream.finish(&mut io::sink(), &mut io::sink()).map(drop)?)
    })
}

fn find(store: &Store, key: &str) -> Result<Option<Artifact>> {
    let query = |db: &Connection| {
        Ok(db.query_row("SELECT value FROM artifacts WHERE key = ?", [key], |row| row.get(0)).optional()?)
    };
    Ok(store.read(query)?.map(|Json(artifact)| artifact))
}

fn keep(db: &Connection, key: &str, artifact: &Artifact) -> Result<()> {
    Ok(db.execute("INSERT OR REPLACE INTO artifacts VALUES (?, ?)", (key, Json(artifact))).map(drop)?)
}

pub(super) fn mark(store: &Store, live: &mut Live) -> Result<()> {
    let artifacts: Vec<Json<Artifact>> = store.read(|db| {
        Ok(db
            .prepare("SELECT value FROM artifacts")?
            .query_map([], |row| row.get(0))?
            .collect::<Result<_, _>>()?)
    })?;
    artifacts.iter().try_for_each(|Json(artifact)| match artifact {
        Artifact::Archive { archive, kernel } => {
            archive.content.mark(store, live).and_then(|()| kernel.mark(store, live))
        }
        Artifact::Disk(disk) => disk.mark(store, live),
        Artifact::Template { state, .. } => state.mark(store, live),
    })
}
