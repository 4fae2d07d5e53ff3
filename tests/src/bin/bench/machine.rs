//! A machine with Redis holding 100 MB, and one small command between checkpoints.

use std::time::Duration;

use belay_tests::World;

use crate::{median, percentile, time};

const RUNS: usize = 9;

pub(crate) fn run() {
    let world = World::with_image();
    let create = |name: &str| world.json(&format!("sandbox create {name} --memory 1G"));
    let is_emulated = create("web")["emulated"] == true;
    let row = |what: &str, took: Duration| println!("| {what} | {} ms |", took.as_millis());
    println!("| {} | Median of {RUNS} |\n|---|---|", if is_emulated { "Emulated" } else { "On KVM" });
    let creation = median(RUNS, |_| {
        let took = time(|| create("other"));
        world.run("sandbox rm other -y");
        took
    });
    row("`sandbox create`", creation);

    world.inside("web", "redis-server --daemonize yes --save '' --enable-debug-command yes; until redis-cli debug populate 100000 key 1000; do sleep 1; done");
    world.run("checkpoint web");
    let change = |run: usize| world.inside("web", &format!("echo {run} > /root/note"));
    let mut saved = Vec::new();
    let checkpoint = |run| {
        change(run);
        time(|| saved.push(world.json("checkpoint web")))
    };
    row("`checkpoint`", median(RUNS, checkpoint));
    let mut values = |field: &str| {
        saved.sort_by_key(|checkpoint| checkpoint[field].as_u64());
        saved[RUNS / 2][field].as_u64().unwrap()
    };
    row("of that, programs frozen", Duration::from_millis(values("pause_ms")));
    println!("| stored for each checkpoint | {} KiB |", values("stored_bytes") >> 10);
    let rewind = |run| {
        change(run);
        let rewound = time(|| world.run("rewind web -y"));
        (rewound, rewound + time(|| world.run("exec web --no-checkpoint -- true")))
    };
    let (rewinds, answers) = (0..RUNS).map(rewind).unzip();
    row("`rewind`", percentile(rewinds, 50));
    row("`rewind`, until a command has answered", percentile(answers, 50));
    row(
        "`diff` of two checkpoints",
        median(RUNS, |run| time(|| world.run(&format!("diff web {} {}", run + 1, run + 2)))),
    );
}
