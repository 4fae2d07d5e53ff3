//! Named points, at each durable step, where a test can make the step fail or the process die.
//!
//! Release builds have none of this. A debug build obeys the directory `faults` in its store, since helpers inherit
//! no environment. Each point that is passed adds a line to `trace` there. If `armed` holds `NAME N ACTION`, the
//! Nth pass of NAME gets `kill`, `ENOSPC` or `EIO`.

#[cfg(not(debug_assertions))]
pub use absent::*;
#[cfg(debug_assertions)]
pub use present::*;

#[cfg(not(debug_assertions))]
mod absent {
    #[inline(always)]
    pub fn obey(_: &std::path::Path) {}

    #[inline(always)]
    pub fn point(_: &str) -> std::io::Result<()> {
        Ok(())
    }
}

#[cfg(debug_assertions)]
mod present {
    use std::fs::{
        File, {self},
    };
    use std::io::{
        Write, {self},
    };
    use std::path::{Path, PathBuf};
    use std::sync::OnceLock;

    use rustix::io::Errno;
    use rustix::process::{Signal, getpid, kill_process};

    static DIRECTORY: OnceLock<PathBuf> = OnceLock::new();

    pub fn obey(store: &Path) {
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
