//! The files that a machine boots from.

use std::fs::File;
use std::io::{self, Read, Write};

use belay_base::error::{Context, Result};
use belay_store::Store;
use cpio::newc::{Builder, trailer};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::guest::GUEST;
use crate::kernel::Kernel;

/// The kernel's command line. `earlyprintk` distinguishes a slow boot from one that never began. With `panic=0` a panic
/// does not end the machine, so it can still be saved and rewound. The machine is the security boundary, so the guest's
/// own mitigations for side channels are off. A small TCP hash table is quick to list.
const COMMAND_LINE: &str = "console=ttyS0 earlyprintk=ttyS0 loglevel=6 panic=0 reboot=t pci=off mitigations=off init_on_alloc=0 \
    cryptomgr.notests thash_entries=2048 transparent_hugepage=never nosoftlockup rcupdate.rcu_expedited=1";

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

impl Kernel {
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
}
