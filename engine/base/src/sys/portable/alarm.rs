//! Tells that something below a directory has been written, by walking it again and again.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

const MIN_REST: Duration = Duration::from_millis(100);
/// Walking takes at most about `1 / REST_FACTOR` of the time.
const REST_FACTOR: u32 = 20;

/// It may ring late, or for nothing. So it says when to scan, and never what a scan may skip.
pub struct Alarm(Arc<AtomicBool>);

impl Alarm {
    pub fn new(root: &Path) -> io::Result<Self> {
        let (has_rung, root) = (Arc::new(AtomicBool::new(false)), root.to_owned());
        let (bell, mut seen) = (Arc::downgrade(&has_rung), stamps_below(&root));
        let watch = move || {
            while let Some(bell) = bell.upgrade() {
                let (started, now) = (Instant::now(), stamps_below(&root));
                bell.fetch_or(std::mem::replace(&mut seen, now) != now, Ordering::Relaxed);
                std::thread::sleep(MIN_REST.max(started.elapsed() * REST_FACTOR));
            }
        };
        std::thread::Builder::new().spawn(watch).map(|_| Self(has_rung))
    }

    /// Whether it has rung since the last call.
    pub fn has_rung(&self) -> bool {
        self.0.swap(false, Ordering::Relaxed)
    }
}

fn stamps_below(root: &Path) -> u64 {
    let mut hasher = DefaultHasher::new();
    super::open_files::walk(root, &mut |path, found| {
        (path, found.ino(), found.size(), found.ctime(), found.ctime_nsec()).hash(&mut hasher)
    });
    hasher.finish()
}
