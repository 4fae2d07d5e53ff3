//! Progress reports, notices and cancellation for slow operations.

use crate::error::{Error, Result};

/// Receives notices and progress while the engine works. A front end may show them or ignore them.
pub trait Reporter: Send + Sync {
    /// Tells the user something that is not part of the result.
    fn notice(&self, text: &str);
    /// Reports how far the work has got. Called often, from any thread.
    fn progress(&self, progress: Progress<'_>);
    /// Whether the user has cancelled. The engine asks at each point where it can stop safely.
    fn is_cancelled(&self) -> bool;
}

#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    pub activity: &'a str,
    pub done: u64,
    pub total: Option<u64>,
}

pub struct Silent;

impl Reporter for Silent {
    fn notice(&self, _: &str) {}
    fn progress(&self, _: Progress<'_>) {}
    fn is_cancelled(&self) -> bool {
        false
    }
}

/// A reporter that drops notices, and forwards progress and cancellation.
pub struct Muted(pub std::sync::Arc<dyn Reporter>);

impl Reporter for Muted {
    fn notice(&self, _: &str) {}
    fn progress(&self, progress: Progress<'_>) {
        self.0.progress(progress);
    }
    fn is_cancelled(&self) -> bool {
        self.0.is_cancelled()
    }
}

impl dyn Reporter + '_ {
    /// Reports progress, and fails if the user has cancelled.
    pub fn step(&self, activity: &str, done: u64, total: Option<u64>) -> Result<()> {
        self.progress(Progress { activity, done, total });
        self.check_cancelled()
    }

    pub fn check_cancelled(&self) -> Result<()> {
        if self.is_cancelled() { Err(Error::cancelled()) } else { Ok(()) }
    }
}
