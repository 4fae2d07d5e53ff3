//! Starts Linux with the PVH boot protocol: in 32-bit mode, with a pointer to a description of the machine.

use std::fs::File;
use std::io::Seek;

use kvm_bindings::{kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;
use linux_loader::loader::KernelLoader;
use linux_loader::loader::elf::start_info::{hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info};
use linux_loader::loader::elf::{Elf, PvhBootCapability};
use vm_memory::{ByteValued, Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use crate::layout::{ACPI, BIOS, COMMAND_LINE, KERNEL, MEMORY_MAP, MODULE_LIST, START_INFO};
use crate::memory::{Memory, PAGE};
use crate::{Context, Result, acpi};

const MAGIC: u32 = 0x336e_c578;
const USABLE: u32 = 1;
const PROTECTED_MODE: u64 = 1;

pub struct Boot<'a> {
    /// An uncompressed ELF.
    pub kernel: &'a File,
    pub initramfs: &'a File,
    pub command_line: &'a str,
}

impl Boot<'_> {
    pub(crate) fn load(mut self, Memory(memory): &Memory, processors: u8, first: &VcpuFd) -> Result<()> {
        let loaded =
            Elf::load(memory, None, &mut self.kernel, Some(GuestAddress(KERNEL))).doing("load the kernel")?;
        let PvhBootCapability::PvhEntryPresent(entry) = loaded.pvh_boot_cap else {
            return Err("it has no PVH entry").doing("load the kernel");
        };
        let size = self
            .initramfs
            .rewind()
            .and_then(|()| self.initramfs.metadata())
            .doing("read the initramfs")?
            .len();
        let low_end = memory.iter().next().map_or(0, |region| region.len());
        let place = low_end
            .checked_sub(size.next_multiple_of(PAGE as u64))
            .filter(|&place| place > loaded.kernel_end);
        let place = place.ok_or("there is too little memory").doing("load the initramfs")?;
        memory
            .read_exact_volatile_from(GuestAddress(place), &mut self.initramfs, size as usize)
            .doing("load the initramfs")?;

        let high = memory.iter().skip(1).map(|region| (region.start_addr().0, region.len()));
        let ranges = [(0, BIOS), (KERNEL, low_end - KERNEL)].into_iter().chain(high);
        let map: Vec<_> = ranges
            .map(|(addr, size)| hvm_memmap_table_entry { addr, size, type_: USABLE, reserved: 0 })
            .collect();
        let start = hvm_start_info {
            magic: MAGIC,
            version: 1,
            nr_modules: 1,
            modlist_paddr: MODULE_LIST,
            cmdline_paddr: COMMAND_LINE,
            rsdp_paddr: ACPI,
            memmap_paddr: MEMORY_MAP,
            memmap_entries: map.len() as u32,
            ..Default::default()
        };
        let initramfs = hvm_modlist_entry { paddr: place, size, ..Default::default() };
        let pieces: [(u64, &[u8]); 5] = [
            (START_INFO, start.as_slice()),
            (MODULE_LIST, initramfs.as_slice()),
            (MEMORY_MAP, &map.iter().flat_map(ByteValued::as_slice).copied().collect::<Vec<u8>>()),
            (COMMAND_LINE, &[self.command_line.as_bytes(), b"\0"].concat()),
            (ACPI, &acpi::tables(processors)),
        ];
        pieces
            .iter()
            .try_for_each(|(address, bytes)| memory.write_slice(bytes, GuestAddress(*address)))
            .doing("describe the machine")?;
        enter(first, entry.0).doing("set up the first processor")
    }
}

fn enter(processor: &VcpuFd, entry: u64) -> Result<(), kvm_ioctls::Error> {
    let flat = kvm_segment { limit: u32::MAX, present: 1, db: 1, s: 1, g: 1, ..Default::default() };
    let (code, data) =
        (kvm_segment { selector: 8, type_: 0xb, ..flat }, kvm_segment { selector: 16, type_: 3, ..flat });
    let mut special = processor.get_sregs()?;
    (special.cs, special.ds, special.es, special.ss) = (code, data, data, data);
    special.tr = kvm_segment { selector: 24, limit: 0x67, type_: 0xb, present: 1, ..Default::default() };
    (special.cr0, special.cr4) = (PROTECTED_MODE, 0);
    processor.set_sregs(&special)?;
    processor.set_regs(&kvm_regs { rip: entry, rbx: START_INFO, rflags: 2, ..Default::default() })
}
