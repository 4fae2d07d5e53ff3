//! A container whose supervisor is killed, and belay killed or failed at each durable step.

use belay_tests::{World, eventually, is_alive, processes_under};

use super::{container, home_of, real_home, step};
use crate::fault_points::{cases, run_armed};
use crate::{assert_has, numbers};

fn family(pid: u32) -> Vec<u32> {
    [pid].into_iter().chain(processes_under(pid).into_iter().flat_map(family)).collect()
}

#[test]
fn a_killed_supervisor_leaves_no_process_or_mount_and_loses_nothing() {
    let world = container("");
    step(&world, "echo saved > ~/a; setsid sleep 1000 &> /dev/null &");
    world.inside("app", "echo unsaved > ~/b");
    let (saved, supervisor) = (numbers(&world, "app"), world.holder_of("supervisor.lock").unwrap());
    let all = family(supervisor);
    assert_eq!(all.len(), 4, "the supervisor, the init's parent, the init and the program");
    world.sh(&format!("kill -9 {supervisor}"));
    eventually(|| format!("{all:?} to end"), || all.iter().all(|pid| !is_alive(*pid)).then_some(()));
    assert_eq!(world.sh(&format!("grep -ls {:?} /proc/[0-9]*/mountinfo || true", world.path("home"))), "");

    assert_eq!(
        (world.json("sandbox ls")[0]["state"].as_str(), numbers(&world, "app")),
        (Some("crashed"), saved)
    );
    let resumed = world.try_run("exec app -- sh -c 'cat ~/a ~/b'");
    assert_has(&resumed.stderr, "its files are kept");
    assert_eq!(resumed.stdout, "saved\nunsaved\n");
    world.run("sandbox stop app");
    assert_eq!(world.run("cat app ~/b"), "unsaved\n");
    world.run("undo app --step 1 -y");
    assert_eq!(
        (world.json("sandbox ls")[0]["state"].as_str(), &*world.inside("app", "ls ~")),
        (Some("stopped"), "b")
    );
}

/// Tries `line` at each fault point. `look` must then find what it found before `line`, or what `line` leads to.
fn try_everywhere(line: &str, look: fn(&World) -> String) {
    let prepared = || {
        let mut world = container("mkdir -p d/e gone; echo 0 | tee d/a d/e/b > gone/c");
        world.set("RAYON_NUM_THREADS", "1");
        world.run("watch --stop app");
        step(&world, "cd; echo 1 >> d/a; rm -r gone d/e; mkdir d/e new; echo 1 > new/f; cd -; echo 1 > p");
        world.sh("mkdir -p ../store/faults");
        world
    };
    let world = prepared();
    let strip = |world: &World| look(world).replace(&world.path("").display().to_string(), "");
    let old = strip(&world);
    let (outcome, passes) = run_armed(&world, line, "");
    outcome.succeeded(line);
    let (new, cases) = (strip(&world), cases(&passes));
    println!("{line}: {} cases at {:?}", cases.len(), passes.keys());
    for case in cases {
        let world = prepared();
        let (outcome, _) = run_armed(&world, line, &case);
        let context = format!("{line}, {case}: {}{}", outcome.stdout, outcome.stderr);
        // Any command completes what was interrupted.
        numbers(&world, "app");
        let now = strip(&world);
        assert!(now == new || (now == old && outcome.code != 0), "{context}\n{now}");
        assert_eq!(world.sh("find .. -name '.belay-*' 2>/dev/null || true"), "", "{context}");
        world.run("rewind app --to 1 -y");
        assert_eq!(
            world.inside("app", "cat ~/d/a ~/new/f p; ls ~ ~/d/e | xargs -n1 basename | xargs"),
            "0\n1\n1\n1\nhome: d new e:",
            "{context}"
        );
        assert_eq!(world.json("check")["ok"], true, "{context}");
    }
}

fn inside(world: &World) -> String {
    home_of(world, "app") + &world.sh("ls")
}

#[test]
fn in_an_undo() {
    try_everywhere("undo app -y", inside);
}

#[test]
fn in_a_rewind() {
    try_everywhere("rewind app --to 0 -y", inside);
}

#[test]
fn in_a_checkpoint() {
    try_everywhere("checkpoint app", inside);
}

#[test]
fn in_an_apply() {
    try_everywhere("apply app -y", real_home);
}
