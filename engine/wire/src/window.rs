//! Flow control: limits how much data each stream has in flight on the channel.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

/// The most bytes that one direction of a stream has in flight.
pub const WINDOW: usize = 1 << 20;
/// The most data in one message.
pub const CHUNK: usize = 64 << 10;

/// How much `data` counts against a window. The fixed overhead also limits the number of tiny messages.
pub fn weight(data: &[u8]) -> usize {
    data.len() + 64
}

/// How many more bytes a sender may send. With a window for each stream, a slow reader stalls only its own stream and
/// never the channel.
#[derive(Debug)]
pub struct Window {
    /// `None` while the window is closed, because the stream has no reader.
    credit: Mutex<Option<usize>>,
    changed: Condvar,
}

impl Default for Window {
    fn default() -> Self {
        Self { credit: Mutex::new(Some(WINDOW)), changed: Condvar::new() }
    }
}

impl Window {
    /// Waits until `bytes` of credit are available, and uses them. Returns false if the window is closed.
    pub fn take(&self, bytes: usize) -> bool {
        let waited = self.changed.wait_while(self.lock(), |credit| credit.is_some_and(|c| c < bytes));
        waited.unwrap_or_else(PoisonError::into_inner).as_mut().map(|credit| *credit -= bytes).is_some()
    }

    pub fn grant(&self, bytes: u32) {
        self.update(|credit| credit.map(|c| (c + bytes as usize).min(WINDOW)));
    }

    pub fn close(&self) {
        self.update(|_| None);
    }

    pub fn reopen(&self) {
        self.update(|_| Some(WINDOW));
    }

    pub fn is_open(&self) -> bool {
        self.lock().is_some()
    }

    fn update(&self, change: impl FnOnce(Option<usize>) -> Option<usize>) {
        let mut credit = self.lock();
        *credit = change(*credit);
        self.changed.notify_all();
    }

    fn lock(&self) -> MutexGuard<'_, Option<usize>> {
        self.credit.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
