//! Restores the processors' time stamp counters (TSC).
//!
//! If a value written to the TSC register is within a second of the current one, KVM treats the write as an attempt to
//! synchronise processors, and leaves the counter unchanged. So the offset from the host's counter is set instead.

use kvm_bindings::{KVM_VCPU_TSC_CTRL, KVM_VCPU_TSC_OFFSET, KVMIO, kvm_device_attr};
use kvm_ioctls::VcpuFd;
use vmm_sys_util::ioctl::ioctl_with_ref;
use vmm_sys_util::ioctl_iow_nr;

use crate::registers::{TIME_STAMP, read_msr};

ioctl_iow_nr!(set_attribute, KVMIO, 0xe1, kvm_device_attr);
ioctl_iow_nr!(get_attribute, KVMIO, 0xe2, kvm_device_attr);

pub(crate) struct Counter {
    wanted: u64,
    /// The offset computed for the first processor. All processors get it, so that their counters agree.
    offset: Option<u64>,
}

impl Counter {
    pub(crate) fn at_latest_of(time_stamps: impl Iterator<Item = u64>) -> Self {
        Self { wanted: time_stamps.max().unwrap_or(0), offset: None }
    }

    /// Sets the counter of `processor`. Returns false on a kernel before 5.16, which has no TSC offset attribute.
    pub(crate) fn set(&mut self, processor: &VcpuFd) -> bool {
        let measure = || Some((exchange(processor, get_attribute(), 0)?, read_msr(processor, TIME_STAMP)?));
        self.offset = self.offset.or_else(|| measure().map(|(offset, now)| moved(offset, now, self.wanted)));
        self.offset.and_then(|offset| exchange(processor, set_attribute(), offset)).is_some()
    }
}

/// Returns the offset that makes the counter read `wanted`, given that it reads `now` with `offset`.
fn moved(offset: u64, now: u64, wanted: u64) -> u64 {
    offset.wrapping_add(wanted.wrapping_sub(now))
}

fn exchange(processor: &VcpuFd, request: libc::c_ulong, mut offset: u64) -> Option<u64> {
    let (group, attr, addr) = (KVM_VCPU_TSC_CTRL, KVM_VCPU_TSC_OFFSET.into(), &raw mut offset as u64);
    // SAFETY: the kernel reads the attribute, and reads or writes the eight bytes that it points to.
    (unsafe { ioctl_with_ref(processor, request, &kvm_device_attr { flags: 0, group, attr, addr }) } == 0)
        .then_some(offset)
}

#[test]
fn the_offset_takes_the_counter_back_however_short_the_way_is() {
    for (host, offset, wanted) in [(5000_u64, 0_u64, 4999), (5000, 1000_u64.wrapping_neg(), 10), (5, 7, 9000)]
    {
        assert_eq!(host.wrapping_add(moved(offset, host.wrapping_add(offset), wanted)), wanted);
    }
}
