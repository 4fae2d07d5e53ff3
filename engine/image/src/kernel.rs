//! An image's kernel, and the initramfs that starts the guest agent on that kernel.

use std::fs::File;
use std::io;
use std::io::{Read, Write};

use belay_base::error::{Context, Result};
use belay_base::progress::Reporter;
use belay_store::{Live, Sink, Store};
use cpio::newc::{Builder, trailer};
use liblzma::read::XzDecoder;
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use crate::blob::Blob;
use crate::modules::Modules;
use crate::{layers, modules};

pub const GUEST: &[u8] = include_bytes!(env!("BELAY_GUEST"));
/// The kernel modules that the guest agent needs for its channel, disk and network, in loading order.
const MODULES: [&str; 3] = ["virtio_mmio", "virtio_blk", "tun"];
const MAX_UNPACKED: u64 = 512 << 20;

/// The kernel's command line. `earlyprintk` distinguishes a slow boot from one that never began. With `panic=0` a panic
/// does not end the machine, so it can still be saved and rewound. The machine is the security boundary, so the guest's
/// own mitigations for side channels are off. A small TCP hash table is quick to list.
const COMMAND_LINE: &str = "console=ttyS0 earlyprintk=ttyS0 loglevel=6 panic=0 reboot=t pci=off mitigations=off init_on_alloc=0 \
    cryptomgr.notests thash_entries=2048 transparent_hugepage=never nosoftlockup rcupdate.rcu_expedited=1";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Kernel {
    vmlinux: Blob,
    modules: Vec<(String, Blob)>,
}

impl Kernel {
    /// Extracts the kernel and its modules from a tar of a root filesystem or of a kernel package's files.
    pub(crate) fn from_archive(
        tar: impl Read,
        sink: &dyn Sink,
        reporter: &dyn Reporter,
    ) -> io::Result<(Self, Modules)> {
        let save = |source: &mut dyn Read| Blob::save(&in_memory(source.take(MAX_UNPACKED))?, sink, reporter);
        let (mut vmlinux, mut all) = (None, Modules::default());
        for entry in tar::Archive::new(tar).entries()? {
            let entry = entry?;
            let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            if path.starts_with("./boot/vmlinuz-") {
                let mut compressed = Vec::new();
                entry.take(MAX_UNPACKED).read_to_end(&mut compressed)?;
                vmlinux = Some(save(&mut decompress(&compressed)?)?);
            } else if entry.header().entry_type().is_file() {
                all.offer(&path, entry.take(MAX_UNPACKED))?;
            }
        }
        let vmlinux = vmlinux.ok_or_else(|| io::Error::other("it has no /boot/vmlinuz"))?;
        let mut modules = Vec::new();
        for (order, name) in MODULES.into_iter().enumerate() {
            // A module that is missing may be built into the kernel.
            if let Some((_, module)) = all.files.iter().find(|(path, _)| modules::name(path) == name) {
                modules.push((format!("{order}-{name}.ko"), save(&mut layers::decompress(&module[..])?)?));
            }
        }
        Ok((Self { vmlinux, modules }, all))
    }

    /// Prepares the files for booting this kernel. With `bare`, the guest mounts its disk and nothing on top.
    pub fn boot_files(&self, store: &Store, bare: bool) -> Result<BootFiles> {
        let files = || -> io::Result<_> {
            Ok((in_memory(self.vmlinux.open(store)?)?, in_memory(&self.initramfs(store)?[..])?))
        };
        let (kernel, initramfs) = files().doing("prepare the kernel")?;
        let command_line = if bare {
            format!("{COMMAND_LINE} {}=1", belay_wire::BARE_BOOT)
        } else {
            COMMAND_LINE.to_owned()
        };
        Ok(BootFiles { kernel, initramfs, command_line })
    }

    fn initramfs(&self, store: &Store) -> io::Result<Vec<u8>> {
        const FILE: u32 = 0o100_755;
        const DIRECTORY: u32 = 0o040_755;
        const CHARACTER_DEVICE: u32 = 0o020_600;
        let mut archive = Vec::new();
        let mut add = |entry: Builder, data: &[u8]| {
            let mut writer = entry.write(&mut archive, data.len() as u32);
            writer.write_all(data)?;
            writer.finish().map(drop)
        };
        add(Builder::new("init").mode(FILE), GUEST)?;
        add(Builder::new("dev").mode(DIRECTORY), &[])?;
        add(Builder::new("dev/console").mode(CHARACTER_DEVICE).rdev_major(5).rdev_minor(1), &[])?;
        add(Builder::new("modules").mode(DIRECTORY), &[])?;
        for (name, module) in &self.modules {
            let mut data = Vec::new();
            module.open(store)?.read_to_end(&mut data)?;
            add(Builder::new(&format!("modules/{name}")).mode(FILE), &data)?;
        }
        trailer(archive)
    }

    pub fn mark(&self, store: &Store, live: &mut Live) -> Result<()> {
        self.modules
            .iter()
            .map(|(_, module)| module)
            .chain([&self.vmlinux])
            .try_for_each(|blob| blob.content.mark(store, live))
    }
}

/// Extracts the ELF kernel from a bzImage. Letting the guest decompress itself takes seconds under emulation.
fn decompress(image: &[u8]) -> io::Result<Box<dyn Read + '_>> {
    // The boot protocol's header gives the number of set-up sectors, and the payload's offset after them.
    let field = |at: usize| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    let payload = || {
        let start = (usize::from(*image.get(0x1f1)?) + 1) * 512 + field(0x248)?;
        // The last four bytes are the unpacked size.
        image.get(start..)?.get(..field(0x24c)?.checked_sub(4)?)
    };
    match payload() {
        Some(payload @ [0xfd, b'7', b'z', ..]) => Ok(Box::new(XzDecoder::new(payload))),
        Some(payload @ [0x28, 0xb5, 0x2f, 0xfd, ..]) => Ok(Box::new(zstd::Decoder::new(payload)?)),
        _ => Err(io::Error::other("it is not a bzImage compressed with xz or zstd")),
    }
}

fn in_memory(mut source: impl Read) -> io::Result<File> {
    let mut file = File::from(memfd_create("belay-boot", MemfdFlags::CLOEXEC)?);
    io::copy(&mut source, &mut file)?;
    Ok(file)
}

pub struct BootFiles {
    /// The kernel, as an uncompressed ELF file.
    pub kernel: File,
    pub initramfs: File,
    pub command_line: String,
}
