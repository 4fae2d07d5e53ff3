//! The benchmarks. Each prints a Markdown table, and measures the tool that it compares belay with in the same run.
//!
//! The arguments name the benchmarks to run, from [`ALL`]. With no arguments, all of them run.

mod busy;
mod container;
mod dashboard;
mod folder;
mod growth;
mod hook;
mod machine;
mod mounts;
mod receiver;
mod remote;
mod safeguards;
mod savevm;
mod scale;
mod secrets;
mod sharing;
mod undo;
mod watch;

use std::time::{Duration, Instant};

const ALL: [(&str, fn()); 17] = [
    ("machine", machine::run),
    ("growth", growth::run),
    ("sharing", sharing::run),
    ("mounts", mounts::run),
    ("folder", folder::run),
    ("container", container::run),
    ("home", container::homes),
    ("secrets", secrets::run),
    ("hook", hook::run),
    ("busy", busy::run),
    ("undo", undo::run),
    ("watch", watch::run),
    ("dashboard", dashboard::run),
    ("receiver", receiver::run),
    ("remote", remote::run),
    ("scale", scale::run),
    ("safeguards", safeguards::run),
];

fn main() {
    let wanted: Vec<String> = std::env::args().skip(1).collect();
    if wanted == [machine::ONE_DRIVER] {
        return machine::print_one_driver();
    }
    let names = ALL.map(|(name, _)| name);
    assert!(wanted.iter().all(|name| names.contains(&name.as_str())), "choose among {}", names.join(", "));
    for (name, run) in
        ALL.into_iter().filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|wanted| wanted == name))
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

fn percentile<T: Copy + Ord>(mut samples: Vec<T>, percent: usize) -> T {
    samples.sort();
    samples[(samples.len() * percent / 100).min(samples.len() - 1)]
}

fn median<T: Copy + Ord>(runs: usize, sample: impl FnMut(usize) -> T) -> T {
    percentile((0..runs).map(sample).collect(), 50)
}
