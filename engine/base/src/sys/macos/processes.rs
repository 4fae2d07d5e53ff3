//! The host's processes, from libproc. Of another user's it tells only the parent.

use std::ffi::{OsString, c_int};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::ptr::null_mut;
use std::time::Duration;

use bstr::ByteSlice;
use jiff::Timestamp;

use crate::path::host_path;
use crate::sys::start_strings::StartStrings;

pub(crate) const TICK: Duration = Duration::from_micros(1);
pub(crate) const PROGRAM_IF_REMOVED: &str = "belay";

/// Asks for one structure. `None` unless the kernel has filled all of it.
///
/// # Safety
/// `T` must be a C structure of integers.
pub(super) unsafe fn ask<T>(pid: u32, flavor: c_int, argument: u64) -> Option<T> {
    // SAFETY: zeros are a valid `T`, and the kernel writes at most `size` bytes.
    unsafe {
        let (mut answer, size) = (std::mem::zeroed::<T>(), size_of::<T>() as c_int);
        (libc::proc_pidinfo(pid as c_int, flavor, argument, (&raw mut answer).cast(), size) == size)
            .then_some(answer)
    }
}

pub(super) fn path_in(vnode: &libc::vnode_info_path) -> PathBuf {
    host_path(&text_in(vnode.vip_path.as_flattened())).to_owned()
}

fn text_in(field: &[libc::c_char]) -> Vec<u8> {
    field.iter().map(|&letter| letter as u8).take_while(|&letter| letter != 0).collect()
}

fn describe(pid: u32) -> Option<libc::proc_bsdinfo> {
    // SAFETY: this is the structure of that flavor.
    unsafe { ask::<libc::proc_bsdinfo>(pid, libc::PROC_PIDTBSDINFO, 0) }
        .filter(|own| own.pbi_status != libc::SZOMB)
}

pub(crate) fn parent_of(pid: u32) -> Option<u32> {
    // SAFETY: this is the structure of that flavor.
    let own = unsafe { ask::<libc::proc_bsdshortinfo>(pid, libc::PROC_PIDT_SHORTBSDINFO, 0) }?;
    (own.pbsi_status != libc::SZOMB).then_some(own.pbsi_ppid)
}

pub fn all() -> Vec<u32> {
    // SAFETY: without a buffer, the call only counts.
    let count = unsafe { libc::proc_listallpids(null_mut(), 0) };
    // With room for those that start meanwhile.
    let mut pids = vec![0_u32; 2 * count.max(0) as usize];
    // SAFETY: the kernel writes at most that many bytes.
    let count = unsafe { libc::proc_listallpids(pids.as_mut_ptr().cast(), size_of_val(&pids[..]) as c_int) };
    pids.into_iter().take(count.max(0) as usize).filter(|&pid| pid != 0).collect()
}

/// In microseconds of Unix time.
pub(crate) fn start_of(pid: u32) -> Option<u64> {
    describe(pid).map(|own| own.pbi_start_tvsec * 1_000_000 + own.pbi_start_tvusec)
}

pub(crate) fn is_same_start(one: u64, other: u64) -> bool {
    one == other
}

pub(crate) fn start_time(microseconds: u64) -> Timestamp {
    Timestamp::from_microsecond(microseconds as i64).unwrap_or_default()
}

pub(crate) fn children_of(pid: u32) -> Vec<u32> {
    all().into_iter().filter(|&own| parent_of(own) == Some(pid)).collect()
}

pub(crate) fn has_threads_left(_: u32) -> bool {
    false
}

pub fn ids_of(pid: u32) -> Vec<u32> {
    vec![pid]
}

fn start_strings(pid: u32) -> Option<StartStrings> {
    let (mut name, mut length) = ([libc::CTL_KERN, libc::KERN_PROCARGS2, pid as c_int], 0);
    // SAFETY: the kernel reads three integers, and writes at most `length` bytes. Without a buffer it gives the length.
    let mut read = |buffer: *mut u8, length: &mut usize| unsafe {
        libc::sysctl(name.as_mut_ptr(), 3, buffer.cast(), length, null_mut(), 0) == 0
    };
    let mut bytes = read(null_mut(), &mut length).then(|| vec![0; length + 4096])?;
    length = bytes.len();
    read(bytes.as_mut_ptr(), &mut length).then(|| StartStrings::parse(&bytes[..length]))?
}

pub fn arguments_of(pid: u32) -> Option<Vec<OsString>> {
    start_strings(pid).map(|own| own.arguments)
}

pub fn variable_of(pid: u32, name: &str) -> Option<String> {
    start_strings(pid)?
        .variables
        .iter()
        .find_map(|pair| Some(pair.to_str()?.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
}

pub(crate) fn executable_of(pid: u32) -> Option<PathBuf> {
    let mut path = [0_u8; libc::PROC_PIDPATHINFO_MAXSIZE as usize];
    // SAFETY: the kernel writes at most that many bytes.
    let length = unsafe { libc::proc_pidpath(pid as c_int, path.as_mut_ptr().cast(), path.len() as u32) };
    (length > 0).then(|| host_path(&path[..length as usize]).to_owned())
}

pub fn program_of(pid: u32) -> String {
    describe(pid).map(|own| text_in(&own.pbi_comm).to_str_lossy().into_owned()).unwrap_or_default()
}

pub fn directory_of(pid: u32) -> Option<PathBuf> {
    // SAFETY: this is the structure of that flavor.
    unsafe { ask::<libc::proc_vnodepathinfo>(pid, libc::PROC_PIDVNODEPATHINFO, 0) }
        .map(|own| path_in(&own.pvi_cdir))
}

/// macOS comes with lsof, which prints each address as a line such as `n*:8080`.
pub fn listening_ports(pid: u32) -> Vec<u16> {
    let arguments = ["-nP", "-a", "-p", &pid.to_string(), "-iTCP", "-sTCP:LISTEN", "-Fn"];
    let printed = Command::new("/usr/sbin/lsof")
        .args(arguments)
        .stdin(Stdio::null())
        .output()
        .map(|own| own.stdout)
        .unwrap_or_default();
    let ports = printed
        .lines()
        .filter_map(|line| line.strip_prefix(b"n")?.rsplit_once_str(":")?.1.to_str().ok()?.parse().ok());
    std::collections::BTreeSet::from_iter(ports).into_iter().collect()
}

/// `nice` would slow down the whole process here, and all that it starts.
pub fn lower_thread_priority() {
    // SAFETY: the call takes two integers.
    unsafe { libc::pthread_set_qos_class_self_np(libc::qos_class_t::QOS_CLASS_UTILITY, 0) };
}
