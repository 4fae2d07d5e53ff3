//! Large folders, full disks, and the limit on paths.

use std::time::Duration;

use belay_tests::{Outcome, Terminal, World, eventually};
use rustix::process::Signal;

use crate::{assert_has, assert_refused, rounds};

#[test]
fn a_folder_with_too_many_paths_is_refused_with_the_way_out() {
    let world = World::new();
    world.configure("[store]\nmax_paths = 50");
    world.track();
    world.sh("mkdir many; touch many/{1..60}");
    assert_refused(&world, "checkpoint app", "more than 50 paths to save; the count ran out in many");
    world.sh("echo many > .belayignore");
    assert_eq!(world.json("checkpoint app")["id"], "app-ckpt-1");
}

/// `BELAY_ROUNDS` is the number of files.
#[test]
fn a_large_folder_shows_progress_obeys_ctrl_c_and_is_read_only_once() {
    let world = World::new();
    world.sh(&format!("seq {} | split -l 1 -a 5; sleep 0.1", rounds(20_000)));
    let has_pack = || std::fs::read_dir(world.store().join("packs")).ok()?.next().map(drop);
    world.sh("for n in {1..20}; do head -c 100000 /dev/urandom > a$n; done; sleep 0.1");
    let halfway = || {
        let terminal = Terminal::open(&world, &["sandbox", "create", "app", "--folder", "."], (100, 20));
        eventually(|| "a pack".to_owned(), has_pack);
        terminal.signal(Signal::STOP);
        terminal
    };

    let mut cancelled = halfway();
    cancelled.signal(Signal::INT);
    cancelled.signal(Signal::CONT);
    assert_eq!(
        (cancelled.see(&["cancelled"]).text().contains("created"), cancelled.finish()),
        (false, Some(1))
    );
    assert_eq!((has_pack(), world.run("sandbox ls --json").trim()), (None, "[]"));

    let mut slow = halfway();
    std::thread::sleep(Duration::from_secs(1));
    slow.signal(Signal::CONT);
    assert_eq!(slow.finish(), Some(0));
    assert_has(&String::from_utf8_lossy(&slow.output()), "reading files");

    let spans = world.json(&format!("trace show {}", world.json("checkpoint app")["trace_id"]));
    let scan = spans.as_array().unwrap().iter().find(|span| span["name"] == "scan").unwrap();
    assert_eq!(scan["attributes"]["belay.files_read"], 0);
}

#[test]
fn a_prune_on_a_nearly_full_disk_finishes_and_frees_space() {
    let world = World::new();
    world.configure("[store]\nmin_free = 0");
    let script = r#"mkdir ../store; mount -t tmpfs -o size=12M disk ../store
        free() { df --output=avail ../store | tail -n 1; }
        "$BELAY" sandbox create app --folder .
        for n in 1 2 3 4; do head -c 1500000 /dev/urandom > data; echo $n > kept$n; "$BELAY" checkpoint app; done
        "$BELAY" sandbox retain app --all-hours 0 --hourly-days 0 --daily-days 0 --last 1
        head -c $(($(free) - 200))K /dev/zero > ../store/other
        "$BELAY" prune -y; "$BELAY" check; (($(free) > 4000))"#;
    let printed =
        Outcome::of(world.command("unshare").args(["-Urm", "bash", "-ec", script])).succeeded(script);
    assert_has(&printed, "removed 3 checkpoints");
}

#[test]
fn a_step_that_makes_too_many_paths_can_be_taken_back() {
    let world = World::new();
    world.configure("[store]\nmax_paths = 50");
    world.sh("echo kept > a");
    world.track();
    let agent = world.conversation("one");
    for way_back in ["undo -y", "rewind --to 0 -y", "rewind --to 0 --discard many -y"] {
        agent.run("mkdir many; touch many/{1..60}; echo more >> a");
        world.run(way_back);
        assert_eq!(world.sh("ls; cat a"), "a\nkept\n", "{way_back}");
    }
}
