//! macOS: [`portable`](super::portable), and the calls that tell or do what POSIX cannot.
//!
//! The layouts and the meaning of the results are those of Apple's kernel, xnu 11417: `bsd/sys/proc_info.h`,
//! `bsd/kern/proc_info.c` and `bsd/kern/kern_sysctl.c`.

mod access_list;
pub mod alarm;
pub(super) mod files;
pub(super) mod open_files;
pub(super) mod processes;

use std::ffi::CStr;
use std::ptr::null_mut;

pub use super::by_process::{mapped_inodes, survey, survey_among};
pub use super::portable::{enclose, hardware, hold};

pub fn boot_id() -> Option<String> {
    let (name, mut value) = (c"kern.bootsessionuuid", [0_u8; 64]);
    let mut length = value.len();
    // SAFETY: the kernel writes at most `length` bytes.
    let outcome =
        unsafe { libc::sysctlbyname(name.as_ptr(), value.as_mut_ptr().cast(), &mut length, null_mut(), 0) };
    Some(CStr::from_bytes_until_nul(&value).ok().filter(|_| outcome == 0)?.to_str().ok()?.to_owned())
}
