//! Measures time and memory at ten times the usual size. Each command is run once.

use std::fs;

use belay_base::ids::CheckpointNumber;
use belay_engine::checkpoint::checkpoint;
use belay_history::host::Host;
use belay_tests::World;

use crate::folder::write_files;

const FILES: usize = 800_000;
const CHECKPOINTS: u64 = 100_000;
const ENTRIES: u64 = 1_000_000;

fn row(world: &World, what: &str, line: &str) {
    world.sh(&format!("/usr/bin/time -o ../time -f '%e %M' \"$BELAY\" {line} >/dev/null"));
    let measured = world.read("time");
    let (seconds, kib) = measured.trim().split_once(' ').unwrap();
    println!("| {what} | {seconds} s | {} MiB |", kib.parse::<u64>().unwrap() >> 10);
}

fn many_files() {
    let world = World::new();
    write_files(&world, FILES, 2);
    row(&world, "800,000 files: first checkpoint", "sandbox create app --folder .");
    world.sh("echo changed > src/1/1/file_1025.rs");
    row(&world, "one changed, unwatched", "checkpoint app");
    world.sh("rm -r src/1?");
    row(&world, "rewind of 10,000 that were deleted", "rewind app -y");
    row(&world, "`check`", "check");
}

fn large_file() {
    let world = World::new();
    world.sh("openssl enc -aes-128-ctr -pbkdf2 -k 1 < /dev/zero 2>/dev/null | head -c 10G > data");
    row(&world, "A 10 GiB file of noise: first checkpoint", "sandbox create app --folder .");
    world.sh("echo changed 1<> data");
    row(&world, "a few bytes changed", "checkpoint app");
    world.sh("rm data");
    row(&world, "rewind after it was deleted", "rewind app -y");
    row(&world, "`check`", "check");
}

/// Measures commands on a long history. The history is written through the library to a store in memory, which is then
/// copied to the disk.
fn long_history() {
    let (world, memory) = (World::new(), tempfile::tempdir_in("/dev/shm").unwrap());
    let in_memory = |line: &str| world.sh(&format!("BELAY_HOME={} $BELAY {line}", memory.path().display()));
    in_memory("sandbox create app --folder .");
    in_memory("sandbox retain app --last 1000000");
    let engine = belay_engine::wiring::open(
        Host::new(memory.path().to_owned(), world.program().to_owned()),
        belay_agents::RULES,
    )
    .unwrap();
    let sandbox = engine.sandbox("app").unwrap();
    for number in 1..CHECKPOINTS {
        fs::write(world.path("project/file"), number.to_string()).unwrap();
        checkpoint(&sandbox, None).unwrap();
    }
    (CHECKPOINTS..ENTRIES)
        .for_each(|number| drop(sandbox.label(CheckpointNumber(1), &format!("l{number}")).unwrap()));
    drop((sandbox, engine));
    world.sh(&format!("cp -a {} ../store; echo changed > file", memory.path().display()));
    row(&world, "100,000 checkpoints and a million log entries: checkpoint", "checkpoint app");
    row(&world, "rewind", "rewind app --to 50000 -y");
    row(&world, "`checkpoint ls`", "checkpoint ls app");
    row(&world, "`history` of a file that changed in each", "history app file");
    row(&world, "`log --last 20`", "log app --last 20");
    row(&world, "`log`, whole", "log app");
    row(&world, "`log verify`", "log verify app");
    row(&world, "`check`", "check");
    world.run("sandbox retain app --all-hours 0 --last 100");
    row(&world, "`prune`, down to the last 100", "prune -y");
}

pub(crate) fn run() {
    println!("| | Time | Peak memory |\n|---|---|---|");
    many_files();
    large_file();
    long_history();
}
