//! Reads and writes model-specific registers.

use kvm_bindings::{Msrs, kvm_msr_entry};
use kvm_ioctls::VcpuFd;

use crate::{Context, Error, Result};

pub(crate) const TIME_STAMP: u32 = 0x10;

/// Reads a model-specific register. Returns `None` if this processor has no such register.
pub(crate) fn read_msr(handle: &VcpuFd, index: u32) -> Option<u64> {
    let mut one = Msrs::from_entries(&[kvm_msr_entry { index, ..Default::default() }]).ok()?;
    (handle.get_msrs(&mut one) == Ok(1)).then(|| one.as_slice()[0].data)
}

pub(crate) fn write_msr(handle: &VcpuFd, index: u32, data: u64) -> Result<()> {
    let one =
        Msrs::from_entries(&[kvm_msr_entry { index, data, ..Default::default() }]).doing("set a register")?;
    // A failed write is harmless if the register is read-only and already has the value, or if this host lacks the
    // register and the guest never used it.
    if handle.set_msrs(&one) == Ok(1) || read_msr(handle, index).unwrap_or(0) == data {
        return Ok(());
    }
    Err(Error::Incompatible(format!("this processor does not take {data:#x} in its register {index:#x}")))
}
