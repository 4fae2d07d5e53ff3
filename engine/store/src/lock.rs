//! File locks between processes. The kernel releases a lock when its holder dies, so no lock goes stale.

use std::fs::{File, TryLockError};
use std::path::Path;
use std::time::{Duration, Instant};

use belay_base::error::Result;
use belay_base::progress::Reporter;

use crate::at;

#[derive(Clone, Copy)]
pub enum Access {
    Shared,
    Exclusive,
}

#[must_use]
pub struct Lock(File);

impl Lock {
    pub fn try_take(path: &Path, access: Access) -> Result<Option<Self>> {
        let file = File::options().append(true).read(true).create(true).open(path).map_err(at(path))?;
        let taken = match access {
            Access::Shared => file.try_lock_shared(),
            Access::Exclusive => file.try_lock(),
        };
        match taken {
            Ok(()) => Ok(Some(Self(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(at(path)(error)),
        }
    }

    /// Tries to take an exclusive lock, and retries briefly. Use it for a lock that other processes take for a moment
    /// to test whether it is held.
    pub fn claim(path: &Path) -> Result<Option<Self>> {
        for _ in 0..20 {
            if let Some(lock) = Self::try_take(path, Access::Exclusive)? {
                return Ok(Some(lock));
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(None)
    }

    /// Waits for the lock. `reporter` shows the wait to the user, who can cancel it.
    pub fn take(path: &Path, access: Access, reporter: &dyn Reporter) -> Result<Self> {
        let started = Instant::now();
        loop {
            if let Some(lock) = Self::try_take(path, access)? {
                return Ok(lock);
            }
            reporter.step("waiting for another belay command", 0, None)?;
            std::thread::sleep(
                (started.elapsed() / 10).clamp(Duration::from_millis(1), Duration::from_millis(50)),
            );
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing alone is not enough: a child between fork and exec shares the descriptor.
        let _ = self.0.unlock();
    }
}
