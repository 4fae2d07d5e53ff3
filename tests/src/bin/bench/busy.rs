//! Measures whether a hook or a checkpoint gets slower with what else there is: processes, hard links, a large log and
//! a long history.

use std::process::Command;
use std::time::Duration;

use belay_tests::{Background, World};

use crate::folder::write_files;
use crate::hook::hook;
use crate::{percentile, time};

const RUNS: usize = 60;

fn watched(files: usize, script: &str) -> World {
    let world = World::new();
    write_files(&world, files, 1);
    world.sh(script);
    world.track();
    world.sh("$BELAY watch --detach; sync");
    hook(&world, "UserPromptSubmit", 0);
    world
}

fn step(world: &World, id: usize, line: &str) -> Duration {
    hook(world, "PreToolUse", id);
    world.sh(line);
    hook(world, "PostToolUse", id)
}

fn row(what: &str, beside: &str, samples: impl Iterator<Item = (Duration, Duration)>) {
    let (ours, theirs): (Vec<_>, Vec<_>) = samples.unzip();
    let [ours, theirs] = [ours, theirs].map(|times| percentile(times, 50).as_secs_f64() * 1e3);
    println!("| {what} | {ours:.1} ms | {beside} | {theirs:.1} ms | {:.2} |", ours / theirs);
}

pub(crate) fn run() {
    println!("| | Time | Beside | Time | Ratio |\n|---|---|---|---|---|");
    let edit = "echo $RANDOM > edited";
    let plain = watched(50_000, "");
    let with_processes = |round: usize| {
        let steps = |first: usize| Vec::from_iter((first..first + 10).map(|id| step(&plain, id, edit)));
        let alone = steps(round * 20);
        let _others =
            Vec::from_iter((0..500).map(|_| Background(Command::new("sleep").arg("600").spawn().unwrap())));
        steps(round * 20 + 10).into_iter().zip(alone)
    };
    row("hook with 500 more processes", "the hook alone", (0..RUNS / 10).flat_map(with_processes));

    let linked = watched(50_000, "cp -al src ../links");
    row(
        "hook with 50,000 hard links",
        "50,000 plain files",
        (1000..1000 + RUNS).map(|id| (step(&linked, id, edit), step(&plain, id, edit))),
    );

    let log = watched(1, "head -c 1536M /dev/urandom | base64 > server.log");
    let sum = || time(|| log.sh("cksum server.log"));
    row(
        "hook after `>>` to 2 GiB",
        "`cksum`",
        (0..5).map(|id| (step(&log, id, "echo more >> server.log"), sum())),
    );
    log.sh("mkfifo ../lines");
    let _server =
        Background(log.command("sh").args(["-c", "exec cat <> ../lines >> server.log"]).spawn().unwrap());
    row(
        "hook while a server appends to it",
        "`cksum`",
        (5..14).map(|id| (step(&log, id, "echo more > ../lines; sleep 0.05"), sum())),
    );

    let [long, short] = [100_000, 100].map(with_checkpoints);
    let checkpoint = |world: &World| {
        world.sh(edit);
        time(|| world.run("checkpoint app"))
    };
    row("checkpoint among 100,000", "among 100", (0..RUNS).map(|_| (checkpoint(&long), checkpoint(&short))));
}

/// A folder whose first checkpoint's row is copied to make `count`. `scale` has a history that was really made.
fn with_checkpoints(count: usize) -> World {
    let world = World::new();
    world.track();
    world.run("sandbox retain app --last 1000000");
    let same =
        "sandbox, cause, actor, created_at, duration_ms, pause_ms, stored_bytes, warnings, is_forced, state";
    world.sh(&format!(
        "sqlite3 ../store/catalog.db 'WITH RECURSIVE all_(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM all_ WHERE n < {count})
         INSERT INTO checkpoints (number, parent, {same}) SELECT n, n - 1, {same} FROM all_, checkpoints WHERE number = 0;
         UPDATE sandboxes SET head = {count}, next_number = {count} + 1'"
    ));
    world
}
