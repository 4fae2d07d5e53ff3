//! How a device interrupts the guest.

use std::sync::Arc;

use kvm_ioctls::VmFd;

/// An interrupt line. `pulse` raises the interrupt before it returns, so none is in flight when a machine is saved.
#[derive(Clone)]
pub(crate) struct Line(pub(crate) Arc<VmFd>, pub(crate) u32);

impl Line {
    pub(crate) fn pulse(&self) {
        // This fails only if the machine has no interrupt controller.
        let _ = self.0.set_irq_line(self.1, true).and_then(|()| self.0.set_irq_line(self.1, false));
    }
}
