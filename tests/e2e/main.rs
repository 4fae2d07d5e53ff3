//! End-to-end tests of the real binary.

mod added_packages;
mod agent_events;
mod agent_run;
mod archive;
mod bisect;
mod blame;
mod check;
mod cli;
mod comments;
mod containers;
mod dashboard;
mod demo;
mod detached;
mod diff;
mod diff_drivers;
mod eval;
mod explore;
mod fault_points;
mod filesystems;
mod folder;
mod folder_faults;
mod forks;
mod format;
mod full_store;
mod guest_faults;
mod harbor;
mod hook_settings;
mod hooks;
mod hosts;
mod images;
mod inventory;
mod kubernetes;
mod lab;
mod limits;
mod log;
mod machine;
mod machine_faults;
mod machine_random;
mod mcp;
mod merge_forks;
mod mounts;
mod network;
mod otlp;
mod output;
mod package;
mod packages;
mod past;
mod patch;
mod placeholders;
mod power;
mod random_history;
mod readme;
mod real_agents;
mod real_interrupts;
mod remote_faults;
mod remotes;
mod reports;
mod restore;
mod retention;
mod review;
mod review_set;
mod reviewing;
mod rights;
mod secrets;
mod shell_recorder;
mod sign_in;
mod stress;
mod structure;
mod systems;
mod terminal;
mod terminal_pane;
mod text;
mod traces;
mod undo;
mod watch;
mod workloads;

use serde_json::Value;

/// For each element of a JSON array, the given fields joined by blanks.
fn fields(array: &Value, names: &[&str]) -> Vec<String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    array
        .as_array()
        .unwrap()
        .iter()
        .map(|item| names.iter().map(|name| text(&item[name])).collect::<Vec<_>>().join(" "))
        .collect()
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

/// The same cases in every run, unless `PROPTEST_RNG_SEED` says otherwise.
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    let given = Config::default();
    let rng_seed = if given.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { given.rng_seed };
    Config { cases, rng_seed, failure_persistence: None, max_shrink_iters: 200, ..given }
}

/// How often a test repeats itself: `few` times, unless `BELAY_ROUNDS` asks for a soak.
fn rounds(few: usize) -> usize {
    std::env::var("BELAY_ROUNDS").map_or(few, |rounds| rounds.parse().unwrap())
}

/// The numbers of a sandbox's checkpoints, oldest first.
fn numbers(world: &belay_tests::World, sandbox: &str) -> Vec<u64> {
    let ids = fields(&world.json(&format!("checkpoint ls {sandbox}")), &["id"]);
    ids.iter().map(|id| id.rsplit('-').next().unwrap().parse().unwrap()).collect()
}

/// The command must fail, and say `why`.
#[track_caller]
fn assert_refused(world: &belay_tests::World, line: &str, why: &str) {
    let outcome = world.try_run(line);
    assert_ne!(outcome.code, 0, "{line}");
    assert_has(&outcome.stderr, why);
}
