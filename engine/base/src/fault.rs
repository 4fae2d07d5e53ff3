//! Fault injection: named points at each durable write, where a test can make the write fail or kill the process.
//!
//! Release builds have no fault points. A debug build is controlled by the directory `faults` in its store,
//! because helper processes inherit no environment. Each time a point is reached, its name is appended to
//! `faults/trace`. If `faults/armed` holds `NAME N ACTION`, then ACTION (`kill`, `ENOSPC` or `EIO`) happens the
//! Nth time that NAME is reached.

#[cfg(not(debug_assertions))]
pub use absent::*;
#[cfg(debug_assertions)]
pub use present::*;

#[cfg(not(debug_assertions))]
mod absent {
    #[inline(always)]
    pub fn enable_for_store(_: &std::path::Path) {}

    #[inline(always)]
    pub fn point(_: &str) -> std::io::Result<()> {
        Ok(())
    }
}

#[cfg(debug_assertions)]
mod present {
    use std::fs::{self, File};
    use std::io::{self, Write};
    use std::path::{Path, PathBuf};
    use std::sync::OnceLock;

    use rustix::io::Errno;
    use rustix::process::{Signal, getpid, kill_process};

    static DIRECTORY: OnceLock<PathBuf> = OnceLock::new();

    pub fn enable_for_store(store: &Path) {
        if store.join("faults").exists() {
            DIRECTORY.get_or_init(|| store.join("faults"));
        }
    }

    pub fn point(name: &str) -> io::Result<()> {
        match DIRECTORY.get().and_then(|directory| action(directory, name)).as_deref() {
            Some("kill") => {
                kill_process(getpid(), Signal::KILL)?;
                loop {
                    std::thread::park();
                }
            }
            Some("ENOSPC") => Err(Errno::NOSPC.into()),
            Some("EIO") => Err(Errno::IO.into()),
            _ => Ok(()),
        }
    }

    fn action(directory: &Path, name: &str) -> Option<String> {
        let mut trace = File::options().append(true).open(directory.join("trace")).ok()?;
        trace.lock().and_then(|()| trace.write_all(format!("{name}\n").as_bytes())).ok()?;
        let [passed, armed] = ["trace", "armed"].map(|file| fs::read_to_string(directory.join(file)).ok());
        let passes = passed?.lines().filter(|line| *line == name).count();
        armed?.strip_prefix(&format!("{name} {passes} ")).map(str::to_owned)
    }
}
