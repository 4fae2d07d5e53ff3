//! Tells that something below a directory has been written, from FSEvents.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use notify::{RecommendedWatcher, RecursiveMode, Watcher};

/// It may ring late, or for nothing. So it says when to scan, and never what a scan may skip.
pub struct Alarm {
    has_rung: Arc<AtomicBool>,
    _watcher: RecommendedWatcher,
}

impl Alarm {
    pub fn new(root: &Path) -> io::Result<Self> {
        let has_rung = Arc::new(AtomicBool::new(false));
        let bell = Arc::clone(&has_rung);
        let mut watcher = notify::recommended_watcher(move |_| bell.store(true, Ordering::Relaxed))
            .map_err(io::Error::other)?;
        watcher.watch(root, RecursiveMode::Recursive).map_err(io::Error::other)?;
        Ok(Self { has_rung, _watcher: watcher })
    }

    /// Whether it has rung since the last call.
    pub fn has_rung(&self) -> bool {
        self.has_rung.swap(false, Ordering::Relaxed)
    }
}
