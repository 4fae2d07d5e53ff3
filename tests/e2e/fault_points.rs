//! Kills belay at each durable step, and fails each with ENOSPC and EIO. It needs a debug build.
//!
//! A step that is passed many times is failed at its first pass, and killed at its first and last. With
//! `BELAY_ROUNDS`, every pass gets all three.

use std::collections::BTreeMap;
use std::fs;

use belay_tests::{Application, Outcome, World};

use crate::inventory::{Inventory, Times, inventory};
use crate::{assert_has, fields, numbers, rounds};

const ACTIONS: [&str; 3] = ["kill", "ENOSPC", "EIO"];
/// Each is the way to one checkpoint, and the last is left unsaved.
const EDITS: [&str; 4] = [
    "mkdir d; echo 0 | tee a d/kept d/gone mode",
    "echo 1 > a; rm d/gone; seq 30000 > big",
    "echo 2 > a; rm big; mkdir new; echo 2 > new/file; chmod 600 mode",
    "echo 3 > a; echo 3 > d/unsaved",
];

/// Runs `line` with `armed`, and returns how often each point was passed.
pub(crate) fn run_armed(world: &World, line: &str, armed: &str) -> (Outcome, BTreeMap<String, usize>) {
    world.write("store/faults/armed", armed);
    world.write("store/faults/trace", "");
    fs::set_permissions(
        world.path("store/faults/trace"),
        std::os::unix::fs::PermissionsExt::from_mode(0o666),
    )
    .unwrap();
    let (outcome, mut passes) = (world.try_run(line), BTreeMap::new());
    world
        .read("store/faults/trace")
        .lines()
        .for_each(|point| *passes.entry(point.to_owned()).or_default() += 1);
    fs::remove_file(world.path("store/faults/trace")).unwrap();
    assert!(!outcome.stderr.contains("panicked"), "{armed}: {}", outcome.stderr);
    (outcome, passes)
}

pub(crate) fn cases(passes: &BTreeMap<String, usize>) -> Vec<String> {
    assert!(passes.contains_key("catalog.commit"), "this belay has no fault points");
    let mut cases = Vec::new();
    for (point, &count) in passes {
        let actions = if point == "catalog.committed" { &ACTIONS[..1] } else { &ACTIONS };
        for pass in 1..=count {
            let is_tried =
                |action: &&&str| rounds(0) > 0 || pass == 1 || (pass == count && **action == "kill");
            cases.extend(actions.iter().filter(is_tried).map(|action| format!("{point} {pass} {action}")));
        }
    }
    cases
}

fn live(world: &World) -> Inventory {
    inventory(&world.project(), Times::Without)
}

fn history(preparation: &str) -> (World, Vec<Inventory>) {
    let mut world = World::new();
    // So that each run passes the points in one order.
    world.set("RAYON_NUM_THREADS", "1");
    let states = (0..).zip(EDITS).map(|(number, edit)| {
        world.sh(edit);
        match number {
            0 => world.track(),
            3 => {}
            _ => _ = world.run("checkpoint app"),
        }
        live(&world)
    });
    let states = states.collect();
    world.sh(preparation);
    (world, states)
}

/// `line` may remove the checkpoints that are `doomed`.
fn try_everywhere(preparation: &str, line: &str, doomed: &[u64]) {
    let (world, _) = history(preparation);
    let (outcome, passes) = run_armed(&world, line, "");
    outcome.succeeded(line);
    let (new, cases) = (live(&world), cases(&passes));
    println!("{line}: {} cases at {:?}", cases.len(), passes.keys());
    for case in cases {
        let (world, states) = history(preparation);
        let (outcome, _) = run_armed(&world, line, &case);
        let context = format!("{line}, {case}: {}{}", outcome.stdout, outcome.stderr);
        assert_eq!(outcome.code == -1, case.ends_with("kill"), "{context}");
        if outcome.code > 0 {
            assert_has(
                &outcome.stderr,
                if case.ends_with("EIO") { "Input/output error" } else { "No space left" },
            );
        }

        let listed = numbers(&world, "app");
        let now = live(&world);
        assert!(now == new || (now == states[3] && outcome.code != 0), "{context}{now:#?}");
        assert!((0..3).all(|number| listed.contains(&number) || doomed.contains(&number)), "{context}");
        assert!(outcome.code != 0 || !line.starts_with("checkpoint") || listed.contains(&3), "{context}");
        assert!(now == states[3] || listed.contains(&3), "{context}");
        for number in listed.into_iter().filter(|&number| number < 4).rev() {
            world.run(&format!("rewind app --to {number} -y"));
            assert_eq!(live(&world), states[number as usize], "{number} after {context}");
        }
        assert_nothing_is_left_over(&world, &context);
        if world.path("copy").exists() {
            let [copy, source] = ["copy", "source"].map(|name| inventory(&world.path(name), Times::Without));
            assert_eq!(copy, source, "{context}");
        }
    }
}

fn assert_nothing_is_left_over(world: &World, context: &str) {
    world.run("prune -y");
    let (audit, sandboxes) = (world.json("check"), fields(&world.json("sandbox ls"), &["name"]));
    let count = |name: &str| fs::read_dir(world.store().join(name)).map_or(0, Iterator::count);
    assert_eq!((&audit["packs"], count("claims")), (&count("packs").into(), 0), "{context}");
    assert!(count("sandboxes") <= sandboxes.len(), "{context}");
    assert_eq!(world.path("copy").exists(), sandboxes.contains(&"copy".to_owned()), "{context}");
    assert_eq!(world.sh("find .. -name '.belay-*'"), "", "{context}");
}

#[test]
fn in_a_checkpoint() {
    try_everywhere("", "checkpoint app", &[]);
}

#[test]
fn in_a_rewind() {
    try_everywhere("", "rewind app --to 1 -y", &[]);
}

#[test]
fn in_a_restore() {
    try_everywhere("", "restore app d big --from 1 -y", &[]);
}

/// One step has changed a file, refs, the index, the stash and rows. Others have worked since, and git has pruned.
fn step_with_later_work() -> (World, Application) {
    let mut world = World::new();
    world.set("RAYON_NUM_THREADS", "1");
    world.set("GIT_AUTHOR_DATE", "@0 +0000");
    world.set("GIT_COMMITTER_DATE", "@0 +0000");
    world.sh("seq 9 > a; echo 'app.db*' > .gitignore");
    world.init_repository();
    world.sh("git branch old; sed -i s/2/two/ a; git commit -qam second; echo stashed >> a; git stash -q");
    let mut application = Application::start(&world, "app.db");
    application
        .sql("PRAGMA journal_mode = wal;; CREATE TABLE t (n INTEGER PRIMARY KEY);; INSERT INTO t VALUES (1)");
    world.track();
    world.run("exec -- sh -c 'git reset -q --hard HEAD~1; git branch -D old; git stash drop; sqlite3 app.db \"DELETE FROM t\"'");
    world.sh(
        "sed -i s/8/later/ a; git branch mine; git reflog expire --expire=now --all; git gc -q --prune=now",
    );
    application.sql("INSERT INTO t VALUES (2)");
    (world, application)
}

#[test]
fn in_an_undo_that_writes_to_git_and_sqlite() {
    let look = |world: &World, application: &mut Application| {
        let git =
            world.sh("cat a; git for-each-ref; git stash list; git ls-files -s; find .git -name '*.lock'");
        git + &application.sql("SELECT * FROM t")
    };
    let (world, mut application) = step_with_later_work();
    let old = look(&world, &mut application);
    let (outcome, passes) = run_armed(&world, "undo -y", "");
    outcome.succeeded("undo");
    let (new, cases) = (look(&world, &mut application), cases(&passes));
    assert!(
        ["git.lock", "database.write", "database.commit"].iter().all(|point| passes.contains_key(*point))
    );
    println!("undo: {} cases at {:?}", cases.len(), passes.keys());
    for case in cases {
        let (world, mut application) = step_with_later_work();
        let (outcome, _) = run_armed(&world, "undo -y", &case);
        let context = format!("{case}: {}{}", outcome.stdout, outcome.stderr);
        assert_eq!(outcome.code == -1, case.ends_with("kill"), "{context}");
        // Both are sound even before belay has run again.
        let fsck = world.sh("git fsck --full --no-dangling 2>&1 || echo failed");
        assert_eq!([fsck, application.sql("PRAGMA integrity_check")], ["", "ok"], "{context}");

        let is_undone = world.json("step ls")[0]["undone"] == true;
        assert!(is_undone || outcome.code != 0, "{context}");
        if !is_undone {
            assert_eq!(look(&world, &mut application), old, "{context}");
            world.run("undo -y");
        }
        assert_eq!(look(&world, &mut application), new, "{context}");
        // Only the checkpoint before the undo has what this needs.
        world.run("redo -y");
        assert_eq!(look(&world, &mut application), old, "the redo after {context}");
        assert_nothing_is_left_over(&world, &context);
    }
}

#[test]
fn in_a_prune() {
    try_everywhere(
        "$BELAY sandbox retain app --all-hours 0 --hourly-days 0 --daily-days 0 --last 1",
        "prune -y",
        &[1],
    );
}

#[test]
fn in_an_import() {
    let export = "mkdir ../source; cd ../source; seq 9 > a; mkdir d; seq 99 > d/b; export BELAY_HOME=../other
        $BELAY sandbox create app --folder .; $BELAY export app ../file";
    try_everywhere(export, "import ../file --name copy --folder ../copy", &[]);
}

#[test]
fn in_a_log_append() {
    try_everywhere("", "sandbox retain app --last 50", &[]);
}

#[test]
fn in_a_repair() {
    let damaged = || {
        let (world, states) = history("truncate -s -100 $(ls -S ../store/packs/* | head -n 1)");
        let catalog = rusqlite::Connection::open(world.store().join("catalog.db")).unwrap();
        catalog.execute("DELETE FROM packs WHERE bytes = (SELECT min(bytes) FROM packs)", []).unwrap();
        (world, states)
    };
    let (outcome, passes) = run_armed(&damaged().0, "check --repair", "");
    assert_eq!(outcome.succeeded("a repair").matches("salvaged a pack").count(), 2);
    let cases = cases(&passes);
    println!("check --repair: {} cases at {:?}", cases.len(), passes.keys());
    // The second commit names what was saved of the first pack, and the third of the other.
    for case in cases.iter().map(String::as_str).chain(["catalog.commit 2 kill", "catalog.commit 3 kill"]) {
        let (world, states) = damaged();
        run_armed(&world, "check --repair", case);
        world.run("check --repair");
        for number in (0..3).rev() {
            world.run(&format!("rewind app --to {number} -y"));
            assert_eq!(live(&world), states[number], "{number} after {case}");
        }
        assert_nothing_is_left_over(&world, case);
    }
}

/// A case takes seconds here, so without `BELAY_ROUNDS` only every fifth is tried.
#[test]
fn in_a_machines_checkpoint_and_rewind() {
    let world = World::with_image();
    world.write("store/faults/armed", "");
    world.run("sandbox create web --mount .:/work");
    world.run("watch --stop web");
    let mark = |text: &str| {
        world.inside("web", &format!("echo '{text}' | tee /dev/shm/mark /root/mark > /work/mark"))
    };
    let marks = || world.inside("web", "cat /dev/shm/mark /root/mark /work/mark");
    mark("first");
    world.run("checkpoint web --label first");
    for line in ["checkpoint web", "rewind web --to first -y"] {
        mark(line);
        let (outcome, passes) = run_armed(&world, line, "");
        outcome.succeeded(line);
        let cases = Vec::from_iter(cases(&passes).into_iter().step_by(if rounds(0) > 0 { 1 } else { 5 }));
        println!("{line}: {} cases at {:?}", cases.len(), passes.keys());
        for case in cases {
            mark("saved");
            world.run("checkpoint web");
            mark(&case);
            let (outcome, _) = run_armed(&world, line, &case);
            let [old, first, crashed] =
                [[&*case; 3], ["first"; 3], ["saved", "saved", &case]].map(|marks| marks.join("\n"));
            let new = if line.starts_with("rewind") { &first } else { &old };
            // A machine whose supervisor is killed resumes from its last checkpoint, and its mounts stay as they are.
            let now = marks();
            let is_right = now == *new
                || (outcome.code != 0 && now == old)
                || (case.ends_with("kill") && now == crashed);
            assert!(is_right, "{line}, {case}: {now}\n{}", outcome.stderr);
            // What a failed checkpoint had copied must be in the next.
            if case.ends_with("ENOSPC") && line.starts_with("checkpoint") {
                world.run("sandbox stop web");
                assert_eq!(marks(), now, "{case}");
            }
        }
    }
    world.run("rewind web --to first -y");
    assert_eq!(marks(), "first\nfirst\nfirst");
    assert_nothing_is_left_over(&world, "the machine");
}

#[test]
fn what_a_killed_fork_left_stays_once_it_is_someones() {
    let (world, states) = history("");
    let fork = |name: &str, armed| run_armed(&world, &format!("fork app {name} --from 2"), armed).0.code;
    assert_eq!(fork("whole", "catalog.committed 1 kill"), -1);
    world.run("sandbox rm whole -y");
    assert_eq!(inventory(&world.path("whole"), Times::Without), states[2]);

    assert_eq!(fork("half", "file.write 2 kill"), -1);
    world.sh("echo mine > ../half/notes");
    assert_eq!(fork("edited", "folder.sync 1 kill"), -1);
    world.sh("echo 7 > ../edited/a");
    assert_has(&world.try_run("prune -y").stderr, "may hold other work");
    assert_eq!(world.sh("cat ../half/notes ../edited/a"), "mine\n7\n");

    // A tree that is just the same takes its place, as when a disk is mounted there.
    world.sh("cp -a ../whole ../real");
    assert_eq!(fork("taken", "file.write 2 kill"), -1);
    world.sh("mv ../taken ../aside; mv ../real ../taken; $BELAY prune -y");
    assert_eq!(inventory(&world.path("taken"), Times::Without), states[2]);
}
