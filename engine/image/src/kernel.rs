//! An image's kernel, and the initramfs that starts the guest agent on that kernel.

use std::io;
use std::io::Read;

use belay_base::error::Result;
use belay_base::progress::Reporter;
use belay_store::{Live, Sink, Store};
use liblzma::read::XzDecoder;
use serde::{Deserialize, Serialize};

use crate::blob::Blob;
use crate::modules::Modules;
use crate::{layers, modules};

/// The kernel modules that the guest agent needs for its channel, disk and network, in loading order.
const MODULES: [&str; 3] = ["virtio_mmio", "virtio_blk", "tun"];
const MAX_UNPACKED: u64 = 512 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Kernel {
    pub(crate) vmlinux: Blob,
    pub(crate) modules: Vec<(String, Blob)>,
}

impl Kernel {
    /// Extracts the kernel and its modules from a tar of a root filesystem or of a kernel package's files.
    pub(crate) fn from_archive(
        tar: impl Read,
        sink: &dyn Sink,
        reporter: &dyn Reporter,
    ) -> io::Result<(Self, Modules)> {
        let save = |source: &mut dyn Read| {
            let mut file = tempfile::tempfile()?;
            io::copy(&mut source.take(MAX_UNPACKED), &mut file)?;
            Blob::save(&file, sink, reporter)
        };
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
