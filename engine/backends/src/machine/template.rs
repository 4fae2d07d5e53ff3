//! Turns an image into a template: a booted machine that new machines are forked from.
//!
//! The catalog keeps the result of each step: the image, a disk onto which a guest has unpacked it, and the machine that
//! was booted from that disk.

use std::io;
use std::io::{Read, Write};
use std::time::Duration;

use belay_base::error::{Context, ErrorKind, Result};
use belay_catalog::images::keep_artifact;
use belay_history::host::DriverKind;
use belay_history::sandbox::Engine;
use belay_image::certificates::Authorities;
use belay_image::guest::GUEST;
use belay_image::kernel::Kernel;
use belay_image::origin::Origin;
use belay_image::stored::Stored;
use belay_image::{acquire, format, furnish, stored};
use belay_store::{Blocks, Hash, Writer};
use belay_wire::{Attachment, Input, Task};

use super::artifacts::{Artifact, artifact, disk_key, files, find, origin};
use super::driver::Accelerator;
use super::options::MachineOptions;
use super::qemu::qemu_identity;
use super::spec::MachineSpec;
use super::state::Hardware;
use super::vm::Vm;
use crate::machine::images::remove_image;
use crate::machine::kvm;
use crate::machine::spec::Template;
use crate::supervised::streams;
use crate::tar_stream::through_pipe;

const TEMPLATE_HOSTNAME: &str = "belay";
/// The memory of the machine that unpacks an image. It is enough for that, however much the final machine has.
const UNPACK_MEMORY: u64 = 512 << 20;
const SCRIPT_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_ANSWER: usize = 256 << 10;

/// Returns the template for a machine of this kind, and builds it first if the store has none.
pub fn template(
    engine: &Engine,
    options: &MachineOptions,
    hardware: Hardware,
    accelerator: Accelerator,
) -> Result<Template> {
    let (store, reporter) = (&*engine.store, &*engine.reporter);
    let origin = origin(store, options)?;
    let (name, disk_key) = (origin.name()?, disk_key(hardware.disk_bytes));
    let (Hardware { memory_bytes, cpus, .. }, driver) = (hardware, accelerator.driver());
    let template_key = format!("{disk_key} memory={memory_bytes} cpus={cpus} driver={}", driver.name());
    let qemu = (driver == DriverKind::Qemu).then(|| qemu_identity(engine)).transpose()?;
    let trusted = Authorities::of(engine.host());
    // An update of the host's kernel or microcode can take away a feature that a booted guest uses.
    let processor = (accelerator != Accelerator::Emulation)
        .then(belay_vmm::processor_features)
        .transpose()
        .map_err(kvm::monitor_error)?;
    let parts = (Hash::of(GUEST), qemu, accelerator, processor, trusted.identity());
    let current = Hash::of(format!("{parts:?}").as_bytes());
    // Turn tracing off: a build belongs to no sandbox, so its spans would be listed nowhere.
    let _untraced = tracing::subscriber::set_default(tracing::subscriber::NoSubscriber::new());
    let (mut building, mut is_new) = (None, false);
    let mut step = || {
        let image = if is_new { stored::named(store, &name)? } else { find(store, &origin)? };
        match (image, artifact(store, &name, &disk_key)?, artifact(store, &name, &template_key)?) {
            (Some(Stored { kernel, .. }), _, Some(Artifact::Template { built_with, state, defaults }))
                if built_with == current =>
            {
                return Ok(Some(Template { name: name.clone(), kernel, state: *state, defaults }));
            }
            // Take the lock and look again, because its last holder may have built the template.
            _ if building.is_none() => building = Some(stored::lock(engine)?),
            (Some(image), Some(Artifact::Disk(disk)), _) => {
                let (layer, defaults) = furnish::furnish(&files(engine, disk)?, &image.config, &trusted)?;
                let mut vm = boot(engine, &image.kernel, hardware, disk, accelerator, false)?;
                apply(&vm, &layer[..], &|_| Ok(())).doing("prepare the image")?;
                let (still, ()) = vm.still(|| ())?;
                vm.save(still, Vec::new(), Writer::new(store, reporter)?, |db, state, _| {
                    let template =
                        Artifact::Template { built_with: current, state: Box::new(state.clone()), defaults };
                    keep_artifact(db, &name, &template_key, &template)
                })?;
            }
            (Some(image), ..) => build_disk(engine, &name, &image, hardware, accelerator)?,
            _ => {
                acquire::acquire(engine, &origin)?;
                is_new = true;
            }
        }
        Ok(None)
    };
    let outcome: Result<Template> = loop {
        if let Some(outcome) = step().transpose() {
            break outcome;
        }
    };
    drop(building);
    // Remove a newly imported image that does not boot, since it is of no use.
    if outcome.as_ref().is_err_and(|error| error.kind() != ErrorKind::Cancelled)
        && is_new
        && !matches!(origin, Origin::Debian(_))
    {
        remove_image(engine, &name)?;
    }
    outcome
}

/// Boots the template's disk as a test. Returns the name and version of the program that ran the guest.
pub fn try_booting(engine: &Engine, options: &MachineOptions, accelerator: Accelerator) -> Result<String> {
    let (hardware, _lease) = (options.hardware(accelerator)?, engine.store.lease(&*engine.reporter)?);
    let Template { kernel, state, .. } = template(engine, options, hardware, accelerator)?;
    let _untraced = tracing::subscriber::set_default(tracing::subscriber::NoSubscriber::new());
    Ok(boot(engine, &kernel, hardware, state.disk, accelerator, false)?.monitor())
}

/// Runs a shell script in a throwaway machine of `machine`'s image, without network, and returns its output. The output
/// is empty if the image has no shell.
pub fn ask(engine: &Engine, machine: &MachineSpec, script: &str) -> Result<String> {
    let Template { name, kernel, state, defaults } = &machine.image;
    let key = format!("answer={:?}", Hash::of(format!("{script}{:?}", state.disk).as_bytes()));
    if let Some(Artifact::Answer(answer)) = artifact(&engine.store, name, &key)? {
        return Ok(answer);
    }
    let _untraced = tracing::subscriber::set_default(tracing::subscriber::NoSubscriber::new());
    let mut vm = Vm::new(engine, machine.hardware, state.accelerator, TEMPLATE_HOSTNAME, || ())?;
    if vm.load(state).and_then(|()| vm.run(Vec::new(), Default::default())) != Ok(true) {
        vm = boot(engine, kernel, machine.hardware, state.disk, state.accelerator.successor(), false)?;
    }
    let program = defaults.program(["sh", "-c", script].map(Into::into).into(), None, Attachment::Pipes);
    let stream = streams::local(&vm.channel, Task::Run(program), Some(SCRIPT_TIMEOUT))?;
    stream.input().send(&Input::End);
    let mut printed = io::Cursor::new(vec![0; MAX_ANSWER].into_boxed_slice());
    stream
        .finish(&mut printed, &mut io::sink(), &|_| ())
        .map_err(|error| error.within("asking the image"))?;
    let answer = String::from_utf8_lossy(&printed.get_ref()[..printed.position() as usize]).into_owned();
    engine.store.write(|db| keep_artifact(db, name, &key, &Artifact::Answer(answer.clone())))?;
    Ok(answer)
}

fn boot(
    engine: &Engine,
    kernel: &Kernel,
    hardware: Hardware,
    disk: Blocks,
    accelerator: Accelerator,
    bare: bool,
) -> Result<Vm> {
    engine.reporter.step("booting", 0, None)?;
    let mut vm = Vm::new(engine, hardware, accelerator, TEMPLATE_HOSTNAME, || ())?;
    vm.boot(&kernel.boot_files(&engine.store, bare)?, disk, accelerator)?;
    if vm.run(Vec::new(), Default::default())? { Ok(vm) } else { Err(vm.failure("the machine did not boot")) }
}

fn build_disk(
    engine: &Engine,
    name: &str,
    image: &Stored,
    hardware: Hardware,
    accelerator: Accelerator,
) -> Result<()> {
    let (store, reporter) = (&*engine.store, &*engine.reporter);
    reporter.step("formatting the disk", 0, None)?;
    // Nothing in the catalog refers to the empty disk, so the lease keeps it from being collected.
    let _lease = store.lease(reporter)?;
    let empty = format::empty_disk(engine, hardware.disk_bytes)?;
    let small = Hardware { memory_bytes: UNPACK_MEMORY, cpus: 1, ..hardware };
    let mut vm = boot(engine, &image.kernel, small, empty, accelerator, true)?;
    let (mut before, total) = (0, image.layers.iter().map(|layer| layer.size).sum());
    for layer in &image.layers {
        let progress = |done| reporter.step("unpacking the image", before + done, Some(total));
        apply(&vm, layer.open(store)?, &progress)
            .doing("unpack the image")
            .map_err(|error| error.within("building the disk"))?;
        before += layer.size;
    }
    reporter.step("storing the disk", 0, None)?;
    let keep = |db: &_, disk| keep_artifact(db, name, &disk_key(hardware.disk_bytes), &Artifact::Disk(disk));
    vm.save_disk(Writer::new(store, reporter)?, keep).map(drop)
}

fn apply(
    vm: &Vm,
    mut layer: impl Read + Send,
    progress: &(dyn Fn(u64) -> Result<()> + Sync),
) -> io::Result<()> {
    let stream = streams::local(&vm.channel, Task::Layer, None)?;
    let send = move |pipe: &mut io::PipeWriter| {
        let mut done = 0;
        while let copied @ 1.. = io::copy(&mut layer.by_ref().take(1 << 20), pipe)? {
            done += copied;
            progress(done)?;
        }
        pipe.flush()
    };
    through_pipe(send, |input| stream.consume(input))
}
