//! The benchmarks. Each prints a Markdown table, and measures its peer in the same run.
//!
//! Arguments choose among `machine`, `sharing`, `folder`, `hook` and `dashboard`. Without any, all run.

mod dashboard;
mod folder;
mod hook;
mod machine;
mod sharing;

use std::time::{Duration, Instant};

fn main() {
    let wanted: Vec<String> = std::env::args().skip(1).collect();
    let all: [(&str, fn()); 5] = [
        ("machine", machine::run),
        ("sharing", sharing::run),
        ("folder", folder::run),
        ("hook", hook::run),
        ("dashboard", dashboard::run),
    ];
    assert!(
        wanted.iter().all(|name| all.iter().any(|(known, _)| known == name)),
        "choose among machine, sharing, folder, hook and dashboard"
    );
    for (name, run) in
        all.into_iter().filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|wanted| wanted == name))
    {
        println!("\n## {name}\n");
        run();
    }
}

fn time<T>(work: impl FnOnce() -> T) -> Duration {
    let started = Instant::now();
    work();
    started.elapsed()
}

fn percentile(mut samples: Vec<Duration>, percent: usize) -> Duration {
    samples.sort();
    samples[(samples.len() * percent / 100).min(samples.len() - 1)]
}

fn median(runs: usize, sample: impl FnMut(usize) -> Duration) -> Duration {
    percentile((0..runs).map(sample).collect(), 50)
}

/// A table's row: belay's time, the peer's, and the ratio.
fn compare(what: &str, ours: Duration, theirs: Duration) {
    println!(
        "| {what} | {} ms | {} ms | {:.2} |",
        ours.as_millis(),
        theirs.as_millis(),
        ours.as_secs_f64() / theirs.as_secs_f64()
    );
}
