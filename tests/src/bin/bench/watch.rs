//! Measures whether a hook gets slower as a watched folder grows, and what an idle watcher costs.

use std::time::Duration;

use belay_tests::World;

use crate::folder::write_files;
use crate::hook::hook;
use crate::median;

const SIZES: [usize; 2] = [5000, 500_000];
const RUNS: usize = 100;
const IDLE: Duration = Duration::from_secs(30);

/// The processor time used by all threads of the process `pid`.
fn busy(pid: u32) -> Duration {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    let nanoseconds = |thread: std::fs::DirEntry| {
        std::fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<u64>().ok()
    };
    Duration::from_nanos(threads.flatten().filter_map(nanoseconds).sum())
}

pub(crate) fn run() {
    let worlds = SIZES.map(|files| {
        let world = World::new();
        write_files(&world, files, 1);
        world.track();
        world.run("watch --detach");
        world.sh("sync");
        hook(&world, "UserPromptSubmit", 0);
        world
    });
    let step = |world: &World, id: usize| {
        let before = hook(world, "PreToolUse", id);
        world.write("project/src/1/1/file_1025.rs", id.to_string());
        [before, hook(world, "PostToolUse", id)]
    };
    let samples: Vec<_> = (0..RUNS).map(|id| worlds.each_ref().map(|world| step(world, id))).collect();
    println!("| Watched | {} files | {} files | Ratio |\n|---|---|---|---|", SIZES[0], SIZES[1]);
    for (column, what) in
        ["hook, with nothing changed", "hook, with one file changed"].into_iter().enumerate()
    {
        let [few, many] =
            [0, 1].map(|size| median(RUNS, |run| samples[run][size][column]).as_secs_f64() * 1e3);
        println!("| {what} | {few:.1} ms | {many:.1} ms | {:.2} |", many / few);
    }

    let watchers = worlds.each_ref().map(|world| world.holder_of("watcher.lock").unwrap());
    let before = watchers.map(busy);
    std::thread::sleep(IDLE);
    let [few, many] = [0, 1].map(|size| (busy(watchers[size]) - before[size]).div_duration_f64(IDLE) * 100.0);
    println!("| idle watcher, share of a core | {few:.2}% | {many:.2}% | |");
    let [few, many] = watchers.map(|pid| {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        status.split("VmRSS:").nth(1).unwrap().split_whitespace().next().unwrap().parse::<u64>().unwrap()
            >> 10
    });
    println!("| its resident memory | {few} MiB | {many} MiB | |");
}
