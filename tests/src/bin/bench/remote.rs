//! Measures pushes and pulls of the Linux source tree beside restic, with the same MinIO, and what a trial transfers.

use belay_tests::{Minio, World};
use serde_json::Value;

use crate::time;

const RESTIC: &str = "RESTIC_PASSWORD=bench restic -q --repo s3:http://127.0.0.1:9000/history/restic";

/// The bytes that MinIO holds below a prefix.
fn stored(world: &World, prefix: &str) -> u64 {
    world.sh(&format!("du -sb ../minio/history/{prefix} | cut -f 1")).trim().parse().unwrap()
}

fn transferred(result: &Value) -> String {
    format!("{} KiB in {} requests", result["bytes"].as_u64().unwrap() >> 10, result["requests"])
}

pub(crate) fn run() {
    let mut world = World::with_image().isolated();
    let _minio = Minio::start(&mut world);
    world.sh(&format!("tar -x --strip-components 1 -f $(ls /usr/src/linux-source-*.tar.xz | tail -n 1); {RESTIC} init; $BELAY remote add team s3://history/belay; sync; sleep 2"));
    let mut other = world.neighbour();
    other.set("BELAY_REMOTE_KEY", &world.run("remote key"));
    other.run("remote add team s3://history/belay");
    println!("| | belay | restic |\n|---|---|---|");
    let saving = time(|| world.track());
    for what in ["first push", "push of a one-line change"] {
        let (before, mut result) = (stored(&world, "restic"), Value::Null);
        let (ours, theirs) =
            (time(|| result = world.json("push app")), time(|| world.sh(&format!("{RESTIC} backup ."))));
        let added = (stored(&world, "restic") - before) >> 10;
        println!(
            "| {what} | {} ms ({:.2}), {} | {} ms, {added} KiB |",
            ours.as_millis(),
            ours.div_duration_f64(theirs),
            transferred(&result),
            theirs.as_millis()
        );
        if what == "first push" {
            println!(
                "| the same with the first checkpoint | {} ms ({:.2}) | |",
                (ours + saving).as_millis(),
                (ours + saving).div_duration_f64(theirs)
            );
        }
        let took = time(|| result = other.json("pull app"));
        println!("| its pull | {} ms, {} | |", took.as_millis(), transferred(&result));
        world.sh("echo one more line >> kernel/sched/core.c");
    }

    // What a pod does: it pulls the task's machine without memory, boots a fork of it, and pushes that.
    world.sh("$BELAY sandbox create task; $BELAY sandbox stop task; $BELAY push task --no-memory");
    let pulled = other.json("pull task");
    other.run("fork task trial");
    (0..20)
        .for_each(|step| _ = other.run(&format!("exec trial -- sh -c 'seq {step}000 > /root/file{step}'")));
    println!(
        "\n| A trial of 20 steps in the default image with Redis | |\n|---|---|\n| pull | {} |",
        transferred(&pulled)
    );
    println!("| push | {} |", transferred(&other.json("push trial --no-memory")));
    println!("| push with memory, after that | {} |", transferred(&other.json("push trial")));
}
