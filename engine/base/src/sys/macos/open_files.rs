//! The files that one process has open, from libproc.

use std::ffi::c_int;
use std::path::{Path, PathBuf};

use super::processes::{all, ask, parent_of, path_in};
use crate::sys::by_process::{DELETED, Written};

/// `PROC_PIDFDVNODEPATHINFO`.
const FILE_OF_DESCRIPTOR: c_int = 2;
/// `PROC_PIDREGIONPATHINFO2`, which goes from an address to the next mapping of a file. The public flavor counts the pages
/// of every mapping, which takes seconds for a browser.
const NEXT_MAPPED_FILE: c_int = 22;
/// The kernel's `FREAD` and `FWRITE`.
const READS: u32 = 1;
const WRITES: u32 = 2;

/// `struct vnode_fdinfowithpath`.
#[repr(C)]
struct OpenFile {
    open_flags: u32,
    _status: u32,
    _offset: i64,
    _kind: i32,
    _guard_flags: u32,
    vnode: libc::vnode_info_path,
}
const _: () = assert!(size_of::<OpenFile>() == 1200 && size_of::<libc::proc_regionwithpathinfo>() == 1272);

/// A sandbox, such as an agent's own, may keep a program from looking at others.
pub(crate) fn can_tell() -> bool {
    let own = std::process::id();
    // Any user may ask about the first process, unless a sandbox shows only its own.
    parent_of(1).is_some()
        && all()
            .into_iter()
            .any(|pid| pid != own && !descriptors(pid).is_empty() && mappings(pid).next().is_some())
}

pub(crate) fn sees_same_files(_: u32, _: &Path) -> bool {
    true
}

fn descriptors(pid: u32) -> Vec<libc::proc_fdinfo> {
    const SIZE: usize = size_of::<libc::proc_fdinfo>();
    let list = |buffer: *mut libc::proc_fdinfo, size: usize| {
        // SAFETY: the kernel writes at most `size` bytes. Without a buffer it gives a size that has room to spare.
        let bytes = unsafe {
            libc::proc_pidinfo(pid as c_int, libc::PROC_PIDLISTFDS, 0, buffer.cast(), size as c_int)
        };
        bytes.max(0) as usize
    };
    let mut all =
        vec![libc::proc_fdinfo { proc_fd: 0, proc_fdtype: 0 }; list(std::ptr::null_mut(), 0) / SIZE];
    let filled = if all.is_empty() { 0 } else { list(all.as_mut_ptr(), all.len() * SIZE) };
    all.truncate(filled / SIZE);
    all
}

fn path_of(vnode: &libc::vnode_info_path) -> PathBuf {
    let mut path = path_in(vnode).into_os_string();
    path.push(if vnode.vip_vi.vi_stat.vst_nlink == 0 { DELETED } else { "" });
    path.into()
}

pub(in crate::sys) fn written_files(pid: u32, root: &Path) -> Vec<Written> {
    let written = |descriptor: c_int| {
        // SAFETY: zeros are a valid `OpenFile`, and the kernel writes at most `size` bytes.
        let file = unsafe {
            let (mut file, size) = (std::mem::zeroed::<OpenFile>(), size_of::<OpenFile>() as c_int);
            (libc::proc_pidfdinfo(pid as c_int, descriptor, FILE_OF_DESCRIPTOR, (&raw mut file).cast(), size)
                == size)
                .then_some(file)?
        };
        let (path, has) = (path_of(&file.vnode), |flag: u32| file.open_flags & flag != 0);
        let (is_output, appends) = (matches!(descriptor, 1 | 2) && !has(READS), has(libc::O_APPEND as u32));
        (has(WRITES) && path.starts_with(root)).then_some(Written { path, is_output, appends })
    };
    let files = descriptors(pid).into_iter().filter(|own| own.proc_fdtype == libc::PROX_FDTYPE_VNODE as u32);
    files.filter_map(|own| written(own.proc_fd)).collect()
}

fn mappings(pid: u32) -> impl Iterator<Item = libc::proc_regionwithpathinfo> {
    // SAFETY: this is the structure of that flavor.
    let from = move |address| unsafe { ask::<libc::proc_regionwithpathinfo>(pid, NEXT_MAPPED_FILE, address) };
    std::iter::successors(from(0), move |last| {
        from(last.prp_prinfo.pri_address.checked_add(last.prp_prinfo.pri_size.max(1))?)
    })
}

pub(crate) fn writable_mappings(pid: u32) -> Vec<(u64, PathBuf)> {
    // `MAP_SHARED` is what makes a child share a mapping.
    let is_written = |own: &libc::proc_regioninfo| {
        own.pri_protection & libc::PROT_WRITE as u32 != 0
            && own.pri_inheritance == libc::VM_INHERIT_SHARE as u32
    };
    mappings(pid)
        .filter(|own| is_written(&own.prp_prinfo))
        .map(|own| (own.prp_vip.vip_vi.vi_stat.vst_ino, path_of(&own.prp_vip)))
        .collect()
}

/// A number that grows whenever the process runs.
pub(crate) fn processor_time(pid: u32) -> Option<u64> {
    // SAFETY: this is the structure of that flavor.
    let own = unsafe { ask::<libc::proc_taskinfo>(pid, libc::PROC_PIDTASKINFO, 0) }?;
    Some(own.pti_total_user + own.pti_total_system + u64::from(own.pti_syscalls_unix as u32))
}
