//! A guest's memory. Page indexes are contiguous: they skip the address gap that the devices occupy.

use kvm_bindings::{KVM_MEM_LOG_DIRTY_PAGES, kvm_userspace_memory_region};
use kvm_ioctls::VmFd;
use vm_memory::bitmap::AtomicBitmap;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion, MmapRegion};

use crate::layout::{HIGH_MEMORY, LOW_MEMORY_END};
use crate::{Context, Result};

pub const PAGE: usize = 4096;

pub(crate) type Regions = GuestMemoryMmap<AtomicBitmap>;

/// A handle to a guest's memory. Clones refer to the same memory.
#[derive(Clone)]
pub struct Memory(pub(crate) Regions);

impl Memory {
    /// Allocates zeroed memory. The host provides each page when it is first touched.
    pub fn new(bytes: u64) -> Result<Self> {
        let low = bytes.min(LOW_MEMORY_END);
        let ranges = [(GuestAddress(0), low as usize), (GuestAddress(HIGH_MEMORY), (bytes - low) as usize)];
        let regions =
            Regions::from_ranges(&ranges[..if bytes > low { 2 } else { 1 }]).doing("allocate memory")?;
        // Keep the memory out of child processes. Otherwise each fork of this process would write-protect all of it,
        // and the guest would fault on every page.
        for region in regions.iter() {
            // SAFETY: the range is a mapping of this process, and the advice changes none of its contents.
            if unsafe { libc::madvise(region.as_ptr().cast(), region.len() as usize, libc::MADV_DONTFORK) }
                != 0
            {
                return Err(std::io::Error::last_os_error()).doing("keep memory from child processes");
            }
        }
        Ok(Self(regions))
    }

    pub fn read(&self, index: u64, page: &mut [u8]) -> Result<()> {
        self.0.read_slice(page, address(index)).doing("read memory")
    }

    /// Overwrites a page without marking it as written. The guest must be paused.
    pub fn overwrite(&self, index: u64, page: &[u8]) -> Result<()> {
        self.0.write_slice(page, address(index)).doing("write memory")?;
        if let Some((region, offset)) = self.0.to_region_addr(address(index)) {
            MmapRegion::bitmap(region).reset_bit(offset.0 as usize / PAGE);
        }
        Ok(())
    }

    /// Maps the memory into `machine`, or unmaps it if `is_present` is false.
    pub(crate) fn attach(&self, machine: &VmFd, is_present: bool) -> Result<()> {
        for (slot, region) in (0..).zip(self.0.iter()) {
            let region = kvm_userspace_memory_region {
                slot,
                flags: KVM_MEM_LOG_DIRTY_PAGES,
                guest_phys_addr: region.start_addr().0,
                memory_size: if is_present { region.len() } else { 0 },
                userspace_addr: region.as_ptr() as u64,
            };
            // SAFETY: the regions do not overlap, and every thread that runs the guest holds a clone of them.
            unsafe { machine.set_user_memory_region(region) }.doing("give the machine its memory")?;
        }
        Ok(())
    }

    /// Calls `found` with the index of each page that processors or devices have written since the last call.
    pub(crate) fn take_written(&self, machine: &VmFd, mut found: impl FnMut(u64)) -> Result<()> {
        let mut first = 0;
        for (slot, region) in (0..).zip(self.0.iter()) {
            let by_processors =
                machine.get_dirty_log(slot, region.len() as usize).doing("read the dirty log")?;
            let words =
                by_processors.into_iter().zip(MmapRegion::bitmap(region).get_and_reset()).map(|(a, b)| a | b);
            for (base, word) in (first..).step_by(64).zip(words).filter(|(_, word)| *word != 0) {
                (0..64).filter(|bit| word >> bit & 1 == 1).for_each(|bit| found(base + bit));
            }
            first += region.len() / PAGE as u64;
        }
        Ok(())
    }
}

fn address(index: u64) -> GuestAddress {
    let offset = index * PAGE as u64;
    GuestAddress(if offset < LOW_MEMORY_END { offset } else { offset - LOW_MEMORY_END + HIGH_MEMORY })
}

#[test]
fn a_child_process_gets_none_of_it() {
    let memory = Memory::new(16 << 20).unwrap();
    let start = memory.0.iter().next().unwrap().as_ptr() as usize;
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let mut own = maps.lines().skip_while(|line| !line.starts_with(&format!("{start:x}-")));
    assert!(own.find(|line| line.starts_with("VmFlags:")).unwrap().contains(" dc"));
}
