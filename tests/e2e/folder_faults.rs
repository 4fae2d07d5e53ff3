//! A folder's checkpoints and rewinds while things go wrong around them.

use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Stdio};
use std::time::Duration;

use belay_tests::{World, eventually};
use rustix::process::{Pid, Signal, kill_process};

use crate::inventory::{Times, inventory};
use crate::{assert_has, fields};

fn packs(world: &World) -> Vec<std::path::PathBuf> {
    fs::read_dir(world.store().join("packs")).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn store_bytes(world: &World) -> u64 {
    packs(world).iter().map(|pack| pack.metadata().unwrap().len()).sum()
}

/// A project whose rewind has thousands of files to write, stopped by SIGSTOP while it stages them.
fn stalled_rewind(world: &World) -> (Child, crate::inventory::Inventory) {
    world.sh("mkdir many; (cd many; seq 12000 | split -l 1 -a 4); echo first > notes");
    let target = inventory(&world.project(), Times::Without);
    world.track();
    world.sh("rm -r many; echo second > notes");
    let child = world
        .belay(["--json", "rewind", "app", "-y"])
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let is_staging = || {
        fs::read_dir(world.project())
            .unwrap()
            .any(|entry| entry.unwrap().file_name().to_string_lossy().starts_with(".belay-"))
    };
    while !is_staging() {
        assert!(belay_tests::is_alive(child.id()), "the rewind was over before it could be stopped");
    }
    kill_process(Pid::from_child(&child), Signal::STOP).unwrap();
    (child, target)
}

#[test]
fn a_file_saved_in_the_middle_of_a_rewind_is_kept() {
    let world = World::new();
    let (child, target) = stalled_rewind(&world);
    world.sh("grep -q second notes; echo typed just now > notes");
    kill_process(Pid::from_child(&child), Signal::CONT).unwrap();
    assert_has(
        &String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap(),
        "notes changed during the rewind",
    );
    assert_eq!(inventory(&world.project(), Times::Without), target);
    world.run("redo app -y");
    assert_eq!(world.sh("cat notes"), "typed just now\n");
}

#[test]
fn a_killed_rewind_is_completed_by_the_next_command() {
    let world = World::new();
    let (mut child, target) = stalled_rewind(&world);
    child.kill().unwrap();
    child.wait().unwrap();
    world.sh("echo meanwhile > extra");
    assert_has(&world.try_run("diff app").stderr, "was interrupted, and is now complete");
    assert_eq!(inventory(&world.project(), Times::Without), target);
    assert_eq!(world.run("cat app extra --at 2"), "meanwhile\n");
    world.run("redo app -y");
    assert_eq!(world.sh("ls -A; cat notes"), "notes\nsecond\n");
}

#[test]
fn a_cancelled_rewind_leaves_the_old_state() {
    let world = World::new();
    let (child, _) = stalled_rewind(&world);
    [Signal::INT, Signal::CONT]
        .into_iter()
        .for_each(|signal| kill_process(Pid::from_child(&child), signal).unwrap());
    assert_has(
        &String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap(),
        "nothing was changed: cancelled",
    );
    assert_eq!(world.sh("ls -A; cat notes"), "notes\nsecond\n");
    assert_eq!(world.try_run("diff app").stderr, "");
}

#[test]
fn killed_checkpoints_leave_nothing_behind_and_miss_nothing() {
    let world = World::new();
    world.track();
    // Each is killed once it has begun to write its pack. One that ends before the signal arrives does not count.
    for _ in 0..4 {
        let kill_one = || {
            world.sh("head -c 6000000 /dev/urandom > data");
            let before = packs(&world);
            let mut child = world.belay(["checkpoint", "app"]).stdout(Stdio::null()).spawn().unwrap();
            eventually(
                || "a new pack".to_owned(),
                || packs(&world).into_iter().find(|pack| !before.contains(pack)),
            );
            child.kill().unwrap();
            child.wait().unwrap().signal()
        };
        eventually(|| "a checkpoint that is killed while it writes".to_owned(), kill_one);
    }
    let expected = inventory(&world.project(), Times::Without);
    world.run("checkpoint app");
    let catalog = rusqlite::Connection::open(world.store().join("catalog.db")).unwrap();
    assert_eq!(
        catalog.query_row("SELECT count(*) FROM packs", [], |row| row.get(0)),
        Ok(packs(&world).len())
    );
    world.sh("rm data");
    world.run("rewind app -y");
    assert_eq!(inventory(&world.project(), Times::Without), expected);
}

#[test]
fn a_damaged_or_missing_object_refuses_the_rewind_before_any_change() {
    for damage in [
        "rm $pack",
        "printf damaged | dd of=$pack bs=1 seek=100000 conv=notrunc 2>&1",
        "truncate -s 1000 $pack",
    ] {
        let world = World::new();
        world.sh("head -c 500000 /dev/urandom > data; echo 1 > a");
        world.track();
        world.sh(&format!("pack=$(ls $BELAY_HOME/packs/*); {damage}; rm data; echo 2 > a"));
        let before = inventory(&world.project(), Times::With);
        assert_has(&world.try_run("rewind app -y").stderr, "the store is damaged");
        assert_eq!(inventory(&world.project(), Times::With), before);
    }
}

#[test]
fn a_file_that_a_program_writes_to_is_replaced_only_by_force() {
    let world = World::new();
    world.sh("echo 1 | tee shop.db > server.log");
    world.track();
    world.sh("echo 2 | tee shop.db > server.log");
    let _log = File::options().append(true).open(world.project().join("server.log")).unwrap();
    let _database = File::options().write(true).open(world.project().join("shop.db")).unwrap();
    assert_has(&world.try_run("rewind app -y").stderr, "has shop.db open for writing");
    assert_eq!(world.sh("cat shop.db"), "2\n");
    world.run("rewind app -y --force");
    assert_eq!(world.sh("cat shop.db server.log"), "1\n1\n");
}

#[test]
fn writes_that_change_no_size_or_time_are_saved() {
    let world = World::new();
    world.sh("echo aaaa | tee mapped > disguised; touch -r disguised ../time");
    let file = File::options().read(true).write(true).open(world.project().join("mapped")).unwrap();
    // SAFETY: nothing else changes the file's length.
    let mut mapping = unsafe { memmap2::MmapMut::map_mut(&file) }.unwrap();
    mapping[0] = b'b';
    std::thread::sleep(Duration::from_millis(100));
    world.track();
    mapping[1] = b'b';
    drop(mapping);
    world.sh("echo bbbb > disguised; touch -r ../time disguised");
    world.run("checkpoint app");
    assert_eq!(world.run("cat app mapped --at 1") + &world.run("cat app disguised --at 1"), "bbaa\nbbbb\n");
}

#[test]
fn a_guard_that_does_not_fit_names_what_to_discard() {
    let world = World::new();
    world.configure("[store]\nmax_size = \"2M\"");
    world.sh("echo 1 > a");
    world.track();
    world.sh("mkdir out; head -c 5000000 /dev/urandom > out/dump; echo 2 > a");
    let refused = world.try_run("rewind app -y").stderr;
    assert_has(&refused, "the largest new paths are out (4.8 MiB)");
    assert_has(&refused, "--discard out");
    assert!(store_bytes(&world) < 10_000);
    world.run("rewind app -y --discard out");
    assert_eq!(world.sh("ls; cat a"), "a\n1\n");
    world.run("redo app -y");
    assert_eq!(world.sh("find . -type f; cat a"), "./a\n2\n");
}

#[test]
fn discarding_a_directory_leaves_what_is_unknown_inside_it() {
    let world = World::new();
    world.sh("echo keep.db > .belayignore");
    world.track();
    world.sh("mkdir big; touch big/junk big/keep.db");
    world.run("rewind app -y --discard big");
    assert_eq!(world.sh("ls big"), "keep.db\n");
}

#[test]
fn a_rewind_that_cannot_be_completed_blocks_neither_reading_nor_a_new_rewind() {
    let world = World::new();
    world.sh("echo '.*' > .belayignore");
    let (mut child, target) = stalled_rewind(&world);
    child.kill().unwrap();
    child.wait().unwrap();
    let _open = File::options().write(true).open(world.project().join("notes")).unwrap();
    assert_has(&world.try_run("checkpoint app").stderr, "belay rewind app --to 0");
    assert_eq!(world.run("cat app notes --at 0"), "first\n");
    world.run("rewind app --to 0 --force -y");
    assert_eq!(inventory(&world.project(), Times::Without), target);
}

#[test]
fn edits_to_a_large_file_cost_little_and_removal_returns_the_space() {
    let world = World::new();
    world.configure("[store]\nmax_size = \"24M\"");
    world.sh("mkdir ../other; head -c 8000000 /dev/urandom > data; head -c 300000 data > ../other/part");
    world.track();
    world.run("sandbox create other --folder ../other");
    for round in 0..40 {
        world.sh(&format!("(echo {round}; cat data) > next; mv next data"));
        world.run("checkpoint app");
    }
    eventually(|| "the packs to be merged".to_owned(), || (packs(&world).len() < 30).then_some(()));
    assert!(store_bytes(&world) < 20_000_000, "{}", store_bytes(&world));
    assert_eq!(world.try_run("cat app data --at 0").bytes.len(), 8_000_000);

    world.run("sandbox rm app -y");
    assert!(store_bytes(&world) < 310_000, "{}", store_bytes(&world));
    assert_eq!(world.try_run("cat other part --at 0").bytes, fs::read(world.path("other/part")).unwrap());
}

#[test]
fn many_processes_share_one_new_store() {
    let world = World::new();
    world.sh(r#"for n in 1 2 3 4 5 6; do (mkdir $n; "$BELAY" sandbox create s$n --folder $n
                for round in 1 2 3; do "$BELAY" exec s$n -- sh -c "echo $round > a"; done; "$BELAY" rewind s$n -y --to @~1) & done
                for job in $(jobs -p); do wait $job; done"#);
    assert_eq!(world.sh("cat */a"), "2\n".repeat(6));
    assert_eq!(fields(&world.json("sandbox ls"), &["checkpoints"]), ["4"; 6]);
}

#[test]
fn after_a_reboot_the_stamps_of_recent_files_are_not_trusted() {
    let world = World::new();
    world.sh("seq 9 | split -l 1; sleep 0.1");
    world.track();
    let files_read = |before: &str| {
        let saved = world.sh(&format!("unshare -Urm sh -ec '{before} $BELAY checkpoint app --json'"));
        let trace = serde_json::from_str::<serde_json::Value>(&saved).unwrap()["trace_id"].clone();
        let spans = world.json(&format!("trace show {trace}"));
        spans.as_array().unwrap().iter().find_map(|span| span["attributes"]["belay.files_read"].as_u64())
    };
    let reboot = "echo other > ../boot; mount --bind ../boot /proc/sys/kernel/random/boot_id;";
    assert_eq!(["", reboot, reboot].map(files_read), [0, 9, 0].map(Some));
}
