//! Drives the real `belay` binary, for the end-to-end tests, the benchmarks and the screenshots.
//!
//! A [`World`] is a scratch home with its own store. A [`Terminal`] is a real pty whose output is parsed into a screen.

mod agent;
mod application;
mod conversation;
mod installed;
mod lab;
mod minio;
mod terminal;
mod volatile;
mod world;

use std::time::{Duration, Instant};

pub use agent::{AGENT, script};
pub use application::Application;
pub use conversation::{Call, Conversation};
pub use lab::KvmHost;
pub use minio::{Minio, servers};
pub use terminal::Terminal;
pub use volatile::VolatileDisk;
pub use world::{Background, Outcome, World, is_alive, processes_under, started};

/// How long [`eventually`] waits. It is generous, because it only affects how long a failing test takes.
const PATIENCE: Duration = Duration::from_secs(120);

/// Polls until `found` returns a value. On a timeout, panics with the text from `describe`.
pub fn eventually<T>(describe: impl Fn() -> String, mut found: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = found() {
            return value;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting for {}", describe());
        std::thread::sleep(
            (started.elapsed() / 20).clamp(Duration::from_micros(200), Duration::from_millis(50)),
        );
    }
}
