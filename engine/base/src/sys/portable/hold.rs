//! Holds processes still for a moment, with signals.

use rustix::process::Signal;

use crate::sys::processes::{Process, descendants};

/// The processes go on when this is dropped.
pub struct Held(Vec<Process>);

pub fn hold_descendants(ancestor: u32) -> Held {
    let all = Vec::from_iter(descendants(ancestor).into_iter().filter_map(Process::find));
    all.iter().for_each(|process| process.signal(Signal::STOP));
    Held(all)
}

impl Drop for Held {
    fn drop(&mut self) {
        self.0.iter().for_each(|process| process.signal(Signal::CONT));
    }
}
