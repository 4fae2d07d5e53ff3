//! Tells a machine's threads whether to run, pause or exit.

use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Condvar, Mutex};

/// The threads run only while the gate is open. A new gate is closed.
#[derive(Default)]
pub(crate) struct Gate {
    is_open: AtomicBool,
    is_over: Mutex<bool>,
    changed: Condvar,
}

impl Gate {
    pub(crate) fn is_open(&self) -> bool {
        self.is_open.load(Ordering::SeqCst)
    }

    pub(crate) fn is_over(&self) -> bool {
        *self.is_over.lock()
    }

    pub(crate) fn set_open(&self, is_open: bool) {
        let is_over = self.is_over.lock();
        self.is_open.store(is_open && !*is_over, Ordering::SeqCst);
        self.changed.notify_all();
    }

    /// Closes the gate permanently.
    pub(crate) fn end(&self) {
        *self.is_over.lock() = true;
        self.set_open(false);
    }

    /// Waits until the gate is open. Returns false if it has been closed permanently.
    pub(crate) fn pass(&self) -> bool {
        let mut is_over = self.is_over.lock();
        self.changed.wait_while(&mut is_over, |is_over| !*is_over && !self.is_open());
        !*is_over
    }
}
