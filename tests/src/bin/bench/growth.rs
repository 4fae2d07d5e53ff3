//! Measures whether small operations get slower with ten times the history, or ten times the files on a machine's disk.

use std::time::Duration;

use belay_tests::World;

use crate::{median, time};

const RUNS: usize = 9;
const HISTORY: usize = 50;

/// Returns the median times of a checkpoint, a diff and a rewind of the sandbox `web`.
fn steps(world: &World) -> [Duration; 3] {
    world.run("checkpoint web");
    ["checkpoint web", "diff web @~1 @", "rewind web -y"].map(|step| {
        median(RUNS, |_| {
            change(world);
            time(|| world.run(step))
        })
    })
}

fn change(world: &World) {
    world.inside("web", "echo $RANDOM$RANDOM > note");
}

fn row(what: &str, before: [Duration; 3], after: [Duration; 3]) {
    let cell = |(before, after): (&Duration, Duration)| {
        format!("{} to {} ms ({:.2})", before.as_millis(), after.as_millis(), after.div_duration_f64(*before))
    };
    println!("| {what} | {} |", before.iter().zip(after).map(cell).collect::<Vec<_>>().join(" | "));
}

fn history(world: &World, what: &str) {
    let [before, after] = [HISTORY, 10 * HISTORY].map(|length| {
        for _ in world.json("sandbox show web")["checkpoints"].as_u64().unwrap() as usize..length {
            change(world);
            world.run("checkpoint web");
        }
        steps(world)
    });
    row(&format!("{what}: {HISTORY} to {} checkpoints", 10 * HISTORY), before, after);
}

pub(crate) fn run() {
    println!("| | Checkpoint | Diff | Rewind |\n|---|---|---|---|");
    let world = World::new();
    crate::folder::write_files(&world, 1000, 20);
    world.run("sandbox create web --folder .");
    history(&world, "folder");

    let world = World::with_image();
    let created = world.json("sandbox create web --memory 1G");
    let kind = format!(
        "{}{}",
        created["driver"].as_str().unwrap(),
        if created["emulated"] == true { ", emulated" } else { "" }
    );
    history(&world, &kind);

    // Reboot before measuring, so that the memory used to create the files does not count.
    let booted = || {
        world.run("sandbox stop web");
        world.run("sandbox start web --boot");
        steps(&world)
    };
    let files: usize = world.inside("web", "df --output=iused / | tail -n 1").parse().unwrap();
    let before = booted();
    let make = format!(
        "import os\nfor n in range({}):\n    n % 50 or os.makedirs(f'/srv/{{n // 50}}')\n    os.mknod(f'/srv/{{n // 50}}/{{n}}')",
        9 * files
    );
    world.inside("web", &format!("python3 -c \"{make}\""));
    row(&format!("{kind}: {files} to {} files", 10 * files), before, booted());
}
