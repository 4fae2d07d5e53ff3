use crate::error::{Error, Result};

/// How the engine speaks while it works. A front end shows this, or drops it.
pub trait Reporter: Send + Sync {
    /// Something that the user should know, apart from the result.
    fn notice(&self, text: &str);
    /// Called often, from any thread.
    fn progress(&self, progress: Progress<'_>);
    /// Polled wherever stopping is safe.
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

/// Passes on all but notices.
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
        self.go_on()
    }

    pub fn go_on(&self) -> Result<()> {
        if self.is_cancelled() { Err(Error::cancelled()) } else { Ok(()) }
    }
}
