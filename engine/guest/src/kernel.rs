//! The few kernel calls that have no safe wrapper, and the clock.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, SystemTime};

use belay_wire::WallClock;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::time::{ClockId, Timespec, clock_settime};

const FIFREEZE: libc::Ioctl = 0xc004_5877;
const FITHAW: libc::Ioctl = 0xc004_5878;
const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

/// # Safety
/// `argument` must have the layout that `request` reads or writes.
pub(crate) unsafe fn ioctl<T>(target: impl AsFd, request: libc::Ioctl, argument: &mut T) -> io::Result<()> {
    // SAFETY: the descriptor is borrowed, and the caller guarantees the argument's layout.
    match unsafe { libc::ioctl(target.as_fd().as_raw_fd(), request, std::ptr::from_mut(argument)) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// Flushes the filesystem and its journal, and blocks writers until [`thaw_filesystem`].
pub(crate) fn freeze_filesystem(root: &File) -> io::Result<()> {
    // SAFETY: the argument is ignored.
    unsafe { ioctl(root, FIFREEZE, &mut 0) }
}

pub(crate) fn thaw_filesystem(root: &File) -> io::Result<()> {
    // SAFETY: the argument is ignored.
    unsafe { ioctl(root, FITHAW, &mut 0) }
}

/// Reseeds the kernel's random generator, so that two restores of one checkpoint get different random numbers.
pub(crate) fn reseed(random: &File, seed: &[u8; 32]) -> io::Result<()> {
    #[repr(C)]
    struct PoolInfo {
        entropy_bits: libc::c_int,
        length: libc::c_int,
        bytes: [u8; 32],
    }
    // SAFETY: `PoolInfo` is `struct rand_pool_info` followed by `length` bytes.
    unsafe { ioctl(random, RNDADDENTROPY, &mut PoolInfo { entropy_bits: 256, length: 32, bytes: *seed }) }?;
    // SAFETY: the argument is ignored.
    unsafe { ioctl(random, RNDRESEEDCRNG, &mut 0) }
}

pub(crate) fn is_readable(file: &File) -> bool {
    let mut watched = [PollFd::new(file, PollFlags::IN)];
    poll(&mut watched, Some(&Timespec::default())) == Ok(1) && !watched[0].revents().contains(PollFlags::ERR)
}

pub(crate) fn set_clock(now: WallClock) -> io::Result<()> {
    let time = Timespec::try_from(Duration::from_nanos(now.0)).map_err(io::Error::other)?;
    Ok(clock_settime(ClockId::Realtime, time)?)
}

/// Sets the clock to `now` if it is over 100 ms behind. The clock stops while a machine is paused, and the threshold
/// avoids stepping it at every checkpoint.
pub(crate) fn catch_up_clock(now: WallClock) -> io::Result<()> {
    let host = SystemTime::UNIX_EPOCH + Duration::from_nanos(now.0);
    match host.duration_since(SystemTime::now()) {
        Ok(behind) if behind > Duration::from_millis(100) => set_clock(now),
        _ => Ok(()),
    }
}
