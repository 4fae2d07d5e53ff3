//! Where things are in a guest's address space.

pub(crate) const START_INFO: u64 = 0x6000;
pub(crate) const MODULE_LIST: u64 = 0x6040;
pub(crate) const MEMORY_MAP: u64 = 0x7000;
pub(crate) const COMMAND_LINE: u64 = 0x2_0000;
/// The range from here to [`KERNEL`] is reserved, and is left out of the guest's memory map.
pub(crate) const BIOS: u64 = 0x9_f000;
pub(crate) const ACPI: u64 = 0xe_0000;
pub(crate) const KERNEL: u64 = 0x10_0000;

/// Memory beyond this amount is placed at [`HIGH_MEMORY`], above the devices' addresses.
pub(crate) const LOW_MEMORY_END: u64 = 3 << 30;
pub(crate) const IO_APIC: u32 = 0xfec0_0000;
pub(crate) const LOCAL_APIC: u32 = 0xfee0_0000;
/// Three pages for the task state segment, which KVM needs on Intel processors.
pub(crate) const TASK_STATE: usize = 0xfffb_d000;
pub(crate) const HIGH_MEMORY: u64 = 4 << 30;

/// The address range of a device's registers, and its interrupt line.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub(crate) base: u32,
    pub(crate) length: u32,
    pub(crate) line: u32,
}

/// The serial port's `base` is an I/O port, not a memory address.
pub(crate) const SERIAL: Slot = Slot { base: 0x3f8, length: 8, line: 4 };
pub(crate) const DISK: Slot = Slot { base: 0xd000_0000, length: 0x1000, line: 5 };
pub(crate) const CHANNEL: Slot = Slot { base: 0xd000_1000, length: 0x1000, line: 6 };

impl Slot {
    pub(crate) fn offset(self, address: u64) -> Option<u32> {
        address
            .checked_sub(self.base.into())
            .filter(|&offset| offset < self.length.into())
            .map(|offset| offset as u32)
    }
}
