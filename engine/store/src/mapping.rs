//! Maps part of a file into memory. The mapping reads as zeros if the file is truncated or its disk fails.
//!
//! The kernel would otherwise kill the process with SIGBUS, and killing a supervisor would also kill its machine. A
//! lookup in a pack's zeroed tables finds no object, which is reported as damage.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io;
use std::sync::OnceLock;

use memmap2::{Mmap, MmapOptions};
use parking_lot::Mutex;

/// The start and end address of each mapping. No thread reads a mapping while it holds this lock, so the signal handler
/// can wait for the lock without a deadlock.
static RANGES: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());
/// The SIGBUS handler that ours replaced. It is Rust's handler, which reports stack overflows.
static EARLIER: OnceLock<libc::sigaction> = OnceLock::new();

pub(super) struct Mapping(Mmap);

impl Mapping {
    pub(super) fn new(file: &File, offset: u64, length: usize) -> io::Result<Self> {
        EARLIER.get_or_init(install_handler);
        // SAFETY: belay never changes a pack once the catalog lists it. Another program might, so every object that is
        // found through these bytes is checked against its hash.
        let map = unsafe { MmapOptions::new().offset(offset).len(length).map(file) }?;
        RANGES.lock().insert(map.as_ptr() as usize, map.as_ptr_range().end as usize);
        Ok(Self(map))
    }
}

impl std::ops::Deref for Mapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        RANGES.lock().remove(&(self.0.as_ptr() as usize));
    }
}

fn install_handler() -> libc::sigaction {
    // SAFETY: zeros are a valid `sigaction`, and the handler has the signature that `SA_SIGINFO` asks for.
    unsafe {
        let [mut own, mut earlier]: [libc::sigaction; 2] = std::mem::zeroed();
        (own.sa_sigaction, own.sa_flags) =
            (on_bus_error as *const () as usize, libc::SA_SIGINFO | libc::SA_ONSTACK);
        libc::sigaction(libc::SIGBUS, &own, &mut earlier);
        earlier
    }
}

/// Handles SIGBUS by mapping zeros over the faulting page of a [`Mapping`], or else by restoring the earlier handler.
/// When this function returns, the instruction that faulted runs again.
extern "C" fn on_bus_error(signal: c_int, information: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`, which for this signal has an address.
    let address = unsafe { (*information).si_addr() } as usize;
    let is_ours = RANGES.lock().range(..=address).next_back().is_some_and(|(_, &end)| address < end);
    let (page, flags) =
        (rustix::param::page_size(), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED);
    // SAFETY: the page lies in a mapping that the faulting thread is reading, so nothing else can own it.
    let replace =
        || unsafe { libc::mmap((address / page * page) as *mut c_void, page, libc::PROT_READ, flags, -1, 0) };
    if let Some(earlier) = EARLIER.get().filter(|_| !is_ours || replace() == libc::MAP_FAILED) {
        // SAFETY: `earlier` is the action that `sigaction` returned when our handler was installed.
        unsafe { libc::sigaction(signal, earlier, std::ptr::null_mut()) };
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_file_that_is_cut_short_reads_as_zeros() {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&vec![7; 1 << 20]).unwrap();
        let mapping = Mapping::new(&file, 100, 900_000).unwrap();
        file.set_len(1000).unwrap();
        assert_eq!(mapping.iter().map(|&byte| u64::from(byte)).sum::<u64>(), 7 * 900);
    }
}
