//! Measures an agent's hook on a folder that has not changed, compared with `git status` in the same folder.

use std::fs::File;
use std::process::Command;
use std::time::Duration;

use belay_tests::{Outcome, World};
use serde_json::json;

use crate::folder::write_files;
use crate::{percentile, time};

const FILES: usize = 5000;
const RUNS: usize = 200;

fn sample(command: &mut Command) -> Duration {
    time(|| Outcome::of(command).succeeded("a sample"))
}

/// Times the hook for the event `name` of the tool call `id`.
pub(crate) fn hook(world: &World, name: &str, id: usize) -> Duration {
    let event = json!({
        "session_id": "s", "hook_event_name": name, "prompt": "make the tests pass", "tool_name": "Bash", "tool_use_id": id.to_string(),
        "tool_input": {"command": "cargo test 2>&1 | tail -n 20"}, "tool_response": {"stdout": "test a_case ... ok\n".repeat(20)},
    });
    world.write("event.json", event.to_string());
    sample(world.belay(["hook", "claude"]).stdin(File::open(world.path("event.json")).unwrap()))
}

pub(crate) fn run() {
    let world = World::new();
    write_files(&world, FILES, 40);
    // `git gc` packs the objects, so that the folder has no more files than git looks at. The sleeps are there because
    // neither git nor belay trusts very recent timestamps.
    world.sh("git init -q; git add -A; git -c user.name=belay -c user.email=belay@localhost commit -qm all; git gc -q");
    world.sh("sync; sleep 2; git status; sleep 2");
    world.track();
    hook(&world, "UserPromptSubmit", 0);
    let samples: Vec<[Duration; 3]> = (0..RUNS)
        .map(|id| {
            [
                sample(world.command("git").arg("status")),
                hook(&world, "PreToolUse", id),
                hook(&world, "PostToolUse", id),
            ]
        })
        .collect();
    assert_eq!(world.json("run show app-run-1")["steps"].as_array().unwrap().len(), RUNS);

    let milliseconds = |column: usize, percent| {
        percentile(samples.iter().map(|row| row[column]).collect(), percent).as_secs_f64() * 1e3
    };
    println!(
        "| {FILES} files, unchanged | belay | 95th percentile | `git status` | Ratio | Difference |\n|---|---|---|---|---|---|"
    );
    for (what, column) in [("hook before a command", 1), ("hook after it", 2)] {
        let (ours, theirs) = (milliseconds(column, 50), milliseconds(0, 50));
        println!(
            "| {what} | {ours:.1} ms | {:.1} ms | {theirs:.1} ms | {:.2} | {:+.1} ms |",
            milliseconds(column, 95),
            ours / theirs,
            ours - theirs
        );
    }
}
