//! Thinning, `prune`, `checkpoint rm` and `forget`.

use std::collections::BTreeMap;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};

use belay_tests::{World, eventually};
use serde_json::json;

use crate::inventory::{Times, inventory};
use crate::{assert_has, assert_refused, fields, numbers};

/// Runs belay with its clock set to `time`. Its helpers keep the real one, and so thin nothing that lies in the future.
fn at(world: &World, time: &str, line: &str) -> String {
    world.sh(&format!("NO_FAKE_STAT=1 faketime --exclude-monotonic '{time}' \"$BELAY\" {line}"))
}

fn store_bytes(world: &World) -> u64 {
    world.sh("cat ../store/packs/* | wc -c").trim().parse().unwrap()
}

#[test]
fn a_month_thins_to_the_schedule_and_every_survivor_restores_exactly() {
    let world = World::new();
    at(&world, "2090-01-01 08:00", "sandbox create app --folder .");
    world.run("sandbox retain --last 2");
    let mut seen = BTreeMap::from([(0, inventory(&world.project(), Times::Without))]);
    let mut expected = vec![0];
    // Day 0 is the last. Every other date has no checkpoint, and does not count.
    for day in (0..33).rev() {
        let date = jiff::civil::date(2090, 4, 1) - jiff::Span::new().days(2 * day);
        for time in ["09:10", "09:50", "15:10", "15:50"] {
            let (number, now) = (seen.len() as u64, format!("{date} {time}"));
            world.sh(&format!("mkdir -p d{}; head -c 9000 /dev/urandom > d{0}/{time}", day % 3));
            let is_special = time == "09:10" && [32, 20, 10, 5].contains(&day);
            let is_labelled = is_special && day == 32;
            at(&world, &now, if is_labelled { "checkpoint --label kept" } else { "checkpoint" });
            seen.insert(number, inventory(&world.project(), Times::Without));
            match day {
                _ if !is_special => {}
                32 | 20 => drop(at(&world, &now, "exec -- rm -rf nothing")),
                _ => {
                    let event = |name: &str| json!({"session_id": "s", "hook_event_name": name, "prompt": now, "tool_name": "Bash", "tool_input": {"command": "make"}});
                    for name in ["UserPromptSubmit", "PreToolUse", "PostToolUse"] {
                        at(&world, &now, &format!("hook claude <<< '{}'", event(name)));
                    }
                }
            }
            // They are judged at noon of the next day that counts.
            let is_kept = (day == 0 && time >= "15")
                || (time.ends_with("50") && (day < 6 || (day == 6 && time >= "15")))
                || (time == "15:50" && day < 30)
                || (is_special && day != 10);
            expected.extend(is_kept.then_some(number));
        }
    }
    world.sh("touch today");
    let now = "2090-04-03 12:00";
    at(&world, now, "checkpoint");
    expected.push(seen.len() as u64);
    seen.insert(seen.len() as u64, inventory(&world.project(), Times::Without));

    let (all, before) = (numbers(&world, "app"), store_bytes(&world));
    assert_has(&at(&world, now, "prune --dry-run"), &format!("would remove {}", all.len() - expected.len()));
    assert_eq!(numbers(&world, "app"), all);
    at(&world, now, "prune app -y");
    assert_eq!(numbers(&world, "app"), expected);
    assert!(store_bytes(&world) < before);
    assert_has(&at(&world, now, "prune --dry-run"), "every checkpoint is kept");
    let chain = expected.iter().map(|number| format!("app-ckpt-{number}"));
    assert!(
        fields(&world.json("checkpoint ls"), &["parent"])[1..]
            .iter()
            .cloned()
            .eq(chain.take(expected.len() - 1))
    );
    assert_eq!(
        fields(&world.json("log"), &["kind"]).iter().filter(|kind| *kind == "checkpoint").count(),
        all.len()
    );
    assert_eq!(world.json("log verify")["ok"], true);
    for number in expected {
        world.run(&format!("rewind --to {number} -y"));
        assert_eq!(inventory(&world.project(), Times::Without), seen[&number], "{number}");
    }
}

#[test]
fn thinning_runs_by_itself_for_age_and_for_room() {
    let world = World::new();
    let thins_to = |wanted: &dyn Fn(&[u64]) -> bool| {
        eventually(
            || format!("fewer than {:?}", numbers(&world, "app")),
            || wanted(&numbers(&world, "app")).then_some(()),
        )
    };
    at(&world, "2001-01-01 08:00", "sandbox create app --folder .");
    for time in ["01 09:00", "01 09:01", "01 09:02", "02 12:00"] {
        at(&world, &format!("2001-01-{time}"), "checkpoint");
    }
    world.run("sandbox retain --last 2");
    world.run("checkpoint");
    thins_to(&|numbers| numbers == [0, 3, 4, 5]);

    world.configure("[store]\nmax_size = \"10M\"");
    for _ in 0..9 {
        world.sh("head -c 1100000 /dev/urandom > large; \"$BELAY\" checkpoint");
    }
    at(&world, "1 minute", "checkpoint");
    thins_to(&|numbers| !numbers.contains(&7) && numbers.ends_with(&[10, 11, 12, 13, 14, 15]));
    eventually(
        || "room".to_owned(),
        || (world.json("sandbox show")["own_bytes"].as_u64() < Some(9 << 20)).then_some(()),
    );
}

#[test]
fn pruning_beside_checkpoints_rewinds_and_a_running_command_loses_nothing() {
    let world = World::new();
    world.sh("echo start > note");
    world.track();
    world.run("watch --detach");
    world.run("sandbox retain --all-hours 0 --hourly-days 0 --daily-days 0 --guard-days 0 --last 0");
    world.sh("echo awaited > note");
    let mut running = belay_tests::started(
        world.belay(["exec", "--", "sh", "-c", "echo ready; cat"]).stdin(Stdio::piped()),
    );
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                world.run("prune -y");
            }
        });
        // The same few contents come and go, so a checkpoint often finds one that is about to be collected.
        let outcome = std::panic::catch_unwind(|| {
            for round in 0..15 {
                world.sh(&format!(
                    "echo {} > note; \"$BELAY\" checkpoint --label safe; echo other > note",
                    round % 3
                ));
                world.run("rewind --to safe -y");
                assert_eq!(world.read("project/note"), format!("{}\n", round % 3));
                world.run("checkpoint label app safe ''");
            }
        });
        is_done.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
    assert_refused(&world, "checkpoint rm app 1 -y", "in use");
    assert_eq!(world.run("cat app note --at 1"), "awaited\n");
    drop(running.stdin.take());
    assert!(running.wait().unwrap().success());
    world.run("prune -y");
    assert_eq!(numbers(&world, "app").len(), 2);
}

#[test]
fn a_removed_checkpoint_frees_its_space_and_leaves_a_timeline_that_works() {
    let world = World::new();
    world.track();
    world.run("exec -- touch a");
    world.run("exec -- sh -c 'head -c 500000 /dev/urandom > large'");
    world.run("exec -- rm large");
    world.run("rewind --to 2 -y");
    world.run("exec -- mv large b");
    world.run("rewind --to 3 -y");
    for (reference, why) in
        [("0 -y", "history begins"), ("@ -y", "is head"), ("9 -y", "no checkpoint"), ("2", "pass -y")]
    {
        assert_refused(&world, &format!("checkpoint rm app {reference}"), why);
    }
    assert!(world.json("sandbox show")["own_bytes"].as_u64() > Some(500_000));
    assert!(world.json("checkpoint rm app 2 -y")["freed_bytes"].as_u64() < Some(5000));
    assert_eq!(
        fields(&world.json("checkpoint ls"), &["parent"]),
        ["null", "app-ckpt-0", "app-ckpt-1", "app-ckpt-1"]
    );
    assert!(world.json("checkpoint rm app 4 -y")["freed_bytes"].as_u64() > Some(500_000));
    assert_eq!(world.json("undo -y")["command"], "touch a");
    assert_has(&world.run("log"), "$ rm large");
}

#[test]
fn a_command_that_has_lost_an_end_is_neither_undone_with_other_edits_nor_taken_for_one() {
    let world = World::new();
    world.track();
    world.run("exec -- touch first");
    world.sh("touch mine");
    world.run("exec -- touch second");
    world.sh("seq 9000 > thesis");
    world.run("checkpoint");
    world.sh("echo 1 > last");
    world.run("checkpoint");
    // Its reader does not read, so it is still at its first hits when a later checkpoint goes.
    let script = r#""$BELAY" search app '^[0-9]' --all | { read -r; "$BELAY" checkpoint; "$BELAY" checkpoint rm app 5 -y & sleep 1; tail -n 1; wait; }"#;
    assert_has(&world.sh(script), "app-ckpt-5:last:1:1");

    world.run("checkpoint rm app 3 -y");
    assert_eq!(fields(&world.json("history app second"), &["actor", "command"]), ["null null"]);
    assert_eq!(world.json("undo -y")["command"], "touch first");
    assert_eq!(world.sh("ls"), "last\nmine\nsecond\nthesis\n");
}

#[test]
fn a_forgotten_file_is_in_no_pack_and_a_rewind_leaves_its_place_alone() {
    let world = World::new();
    // Random bytes are stored as they are, so a search of the packs would find them.
    world.sh("mkdir keys; head -c 400000 /dev/urandom > keys/secret; cp keys/secret ../secret; echo kept > note; seq 200000 | tee x > y; echo longer >> y");
    world.track();
    world.run("watch --detach");
    world.run("exec -- sh -c 'echo more >> keys/secret; echo changed > note'");
    let secret = std::fs::read(world.path("secret")).unwrap();
    let is_stored = || {
        let packs = std::fs::read_dir(world.store().join("packs"))
            .unwrap()
            .map(|pack| std::fs::read(pack.unwrap().path()).unwrap());
        packs.into_iter().any(|pack| {
            pack.windows(32).any(|part| part == &secret[1000..1032] || part == &secret[399_000..399_032])
        })
    };
    assert!(is_stored());
    world.sh("rm -r keys");
    for (line, why) in [("keys", "pass -y"), ("typo keys -y", "has typo"), (". -y", "inside a folder")] {
        assert_refused(&world, &format!("forget app {line}"), why);
    }
    let forgotten = world.json("forget app keys/secret -y");
    assert_eq!(
        (&forgotten["checkpoints"], &forgotten["warnings"], is_stored()),
        (&json!(2), &json!([]), false)
    );
    assert_refused(&world, "cat app keys/secret --at 0", "forgotten");
    assert_has(&world.run("log"), "erased keys/secret");

    world.sh("mkdir keys; cp ../secret keys");
    world.run("rewind --to 0 -y");
    assert_eq!(world.sh("cat note; cmp keys/secret ../secret"), "kept\n");
    world.run("redo -y");
    assert_eq!(world.run("cat app keys/secret --at @ | cmp - ../secret"), "");
    let warnings = world.try_run("forget app x -y").stderr;
    assert_has(&warnings, "x is still there");
    assert_has(&warnings, "the same bytes as app:y");
}

#[test]
fn among_200_sandboxes_that_share_contents_a_rewind_or_a_removal_changes_no_other() {
    const COUNT: usize = 200;
    let world = World::new();
    let look = |number: usize| inventory(&world.path(format!("project/s{number}")), Times::Without);
    for number in 0..COUNT {
        for (name, text) in [("all", 0), ("some", number % 7), ("next", number + 1), ("own", number)] {
            world.write(&format!("project/s{number}/d/{name}"), format!("{text}\n").repeat(100));
        }
        world.run(&format!("sandbox create s{number} --folder s{number}"));
    }
    let (before, listed) = ((0..COUNT).map(look).collect::<Vec<_>>(), world.json("sandbox ls"));
    assert!(world.json("sandbox show s9")["own_bytes"].as_u64() < Some(1000));
    for number in (0..COUNT).step_by(40) {
        world.sh(&format!(
            "rm -r s{number}/d; \"$BELAY\" rewind s{number} -y; \"$BELAY\" sandbox rm s{number} -y"
        ));
    }
    let after = world.json("sandbox ls");
    assert!(after.as_array().unwrap().iter().all(|one| listed.as_array().unwrap().contains(one)));
    assert_eq!((0..COUNT).map(look).collect::<Vec<_>>(), before);
    for number in (0..COUNT).filter(|number| number % 40 != 0) {
        world.sh(&format!("rm -r s{number}/d; \"$BELAY\" cp s{number}:d s{number} --at 0"));
        assert_eq!(look(number), before[number]);
    }
}
