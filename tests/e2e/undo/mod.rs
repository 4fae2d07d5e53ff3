//! Taking steps back. This file has the last step in a folder or a machine, and the modules have the rest.

mod addressing;
mod choices;
mod databases;
mod facts;
mod git;
mod machine;
mod outside;
mod ownership;
mod random;
mod results;
mod sqlite;
mod worktrees;

use belay_tests::{Terminal, World};

use crate::inventory::{Times, inventory};
use crate::{assert_has, fields};

const GIT: &str = "git -c user.name=belay -c user.email=belay@example.com";

/// Each line of each file outside `.git`, as `path:line`.
fn contents(world: &World) -> String {
    world
        .sh("grep -r --exclude-dir=.git --exclude=.git '' | LC_ALL=C sort -st: -k1,1 | xargs")
        .trim()
        .to_owned()
}

/// The number of the last step whose line has `part`.
fn step_with(world: &World, part: &str) -> u64 {
    let steps = world.json("step ls");
    let has_it = |step: &&serde_json::Value| step["line"].as_str().unwrap().contains(part);
    steps.as_array().unwrap().iter().rfind(has_it).unwrap_or_else(|| panic!("{part}: {steps}"))["step"]
        .as_u64()
        .unwrap()
}

/// Takes that step back, and returns all that belay printed.
#[track_caller]
fn undo_step(world: &World, part: &str, flags: &str) -> String {
    let outcome = world.try_run(&format!("undo --step {} -y {flags}", step_with(world, part)));
    outcome.stderr.clone() + &outcome.succeeded(part)
}

/// Undoing that step must stop at a conflict, say `why`, and change no file.
#[track_caller]
fn assert_conflict(world: &World, part: &str, why: &str) {
    let files = || inventory(&world.project(), Times::Without);
    let (before, outcome) = (files(), world.try_run(&format!("undo --step {} -y", step_with(world, part))));
    assert_eq!(outcome.code, 1, "{outcome:?}");
    assert_has(&outcome.stderr, "nothing was changed");
    assert_has(&outcome.stderr, why);
    assert_eq!(files(), before);
}

#[test]
fn in_a_folder_it_puts_back_what_the_command_touched_and_keeps_other_edits() {
    let world = World::new();
    world.sh("mkdir data kept; echo 1 > data/a; echo 1 > kept/b; echo 1 > notes");
    let start = inventory(&world.project(), Times::Without);
    world.track();
    world.run("exec app -- sh -c 'echo 2 > kept/b; mkdir made; touch made/c'");
    world.run("exec app -- rm -rf data");
    world.run("exec app -- ls");
    world.sh("echo mine > notes; echo mine > made/mine");
    let all = || world.sh("grep -r '' . | sort | xargs; find . -empty | sort | xargs");

    assert_eq!(world.try_run("undo app").code, 1);
    let preview = world.run("undo app --dry-run");
    assert!(
        preview.contains("Take back step 2, rm -rf data")
            && !preview.contains("notes")
            && !preview.contains("outside"),
        "{preview}"
    );
    assert_eq!(world.json("undo app -y")["command"], "rm -rf data");
    assert_eq!(all(), "./data/a:1 ./kept/b:2 ./made/mine:mine ./notes:mine\n./made/c\n");
    assert_has(&world.run("undo -y"), "took back `sh -c 'echo 2");
    assert_eq!(all(), "./data/a:1 ./kept/b:1 ./made/mine:mine ./notes:mine\n\n");
    assert_has(&world.try_run("undo app -y").stderr, "no step to take back");

    world.run("redo app -y");
    world.run("redo app -y");
    assert_eq!(all(), "./kept/b:2 ./made/mine:mine ./notes:mine\n./made/c\n");
    world.sh("echo 1 > notes; rm made/mine");
    assert_eq!(
        [&world.json("undo app -y")["to"], &world.json("undo app -y")["to"]],
        ["app-ckpt-1", "app-ckpt-0"]
    );
    assert_eq!(inventory(&world.project(), Times::Without), start);
}

#[test]
fn in_the_dashboard_one_key_undoes_with_a_note_and_one_redoes() {
    let world = World::new();
    world.sh("seq 5 > a");
    world.track();
    world.run("exec app -- sh -c 'sed -i s/1/new/ a; git push || true'");
    world.sh("echo mine >> a");
    let terminal = Terminal::open(&world, &[], (160, 48));
    terminal.see(&["sed -i"]).press("u").see(&["cannot undo what 1 step did elsewhere"]);
    terminal.press("too hasty\r").see(&["took back"]);
    assert_eq!(world.sh("xargs < a"), "1 2 3 4 5 mine\n");
    terminal.press("U").see(&["brought back"]);
    assert_eq!(world.sh("xargs < a"), "new 2 3 4 5 mine\n");
    assert_has(&world.run("log app"), "too hasty");
}

#[test]
fn edits_by_sed_a_here_document_and_a_background_job_are_in_the_diff_and_go_back() {
    let world = World::new();
    world.sh("echo old | tee by-sed by-document by-job");
    world.track();
    let job = "(until [ -e ../go ]; do sleep 0.05; done; echo new > by-job; touch ../done) >/dev/null 2>&1 &";
    world.work("edit", &["sed -i s/old/new/ by-sed", "cat > by-document <<END\nnew\nEND", job], "Done.");
    world.sh("touch ../go; until [ -e ../done ]; do sleep 0.05; done");
    assert_eq!(fields(&world.json("diff app 0")["files"], &["path"]), ["by-document", "by-job", "by-sed"]);
    world.run("rewind -y");
    assert_eq!(world.sh("cat *"), "old\n".repeat(3));
}

#[test]
fn what_stays_done_is_named_also_without_a_preview() {
    let world = World::new();
    world.track();
    // There is no repository to push.
    world.run("exec -- sh -c 'touch a; git push || true'");
    world.try_run("exec -- git push");
    let said = world.try_run("undo -y").stderr;
    assert_has(&said, "`git push` changed no file here");
    assert_has(&said, "not undone: what `sh -c 'touch a; git push || true'` did elsewhere");
    world.run("redo -y");
    let moved = world.json("rewind --to 0 -y");
    assert_eq!(fields(&moved["irreversible"], &["line"]), ["sh -c 'touch a; git push || true'", "git push"]);
}

#[test]
fn commands_that_overlap_move_head_themselves_or_went_unsaved_are_taken_back_rightly() {
    let world = World::new();
    world.sh("touch a b notes");
    world.track();
    let undo = || world.json("undo app -y")["command"].as_str().unwrap().to_owned();
    world.run("exec app -- rm a");
    world.run("exec app -- rm b");
    // This one's own change is to bring `b` back.
    world.run("exec app -- sh -c '\"$0\" undo -y' \"$BELAY\"");
    assert_eq!([undo(), world.sh("ls | xargs")], ["rm a", "a b notes\n"]);

    world.run("exec app -- sh -c 'rm a; \"$BELAY\" exec app -- rm b'");
    assert_eq!([undo(), world.sh("ls | xargs")], ["rm b", "b notes\n"]);
    assert_has(&undo(), "rm a; ");
    world.run("exec app --no-checkpoint -- rm a");
    assert_has(&world.run("undo app --dry-run"), "also undoes outside edits");
    assert_eq!([undo(), world.sh("ls | xargs")], ["rm a", "a b notes\n"]);

    world.run("exec app -- rm notes");
    world.sh("mkdir notes; touch notes/mine");
    assert_conflict(&world, "rm notes", "notes: it was created again since");
}

#[test]
fn an_undo_that_is_killed_is_completed_and_keeps_what_was_edited_meanwhile() {
    let world = World::new();
    world.sh("mkdir many; (cd many; seq 12000 | split -l 1 -a 4); echo first > notes");
    world.track();
    world.run("exec app -- rm -r many");
    let mut undo = world.belay(["undo", "app", "-y"]).spawn().unwrap();
    while std::fs::read_dir(world.project()).unwrap().count() == 1 {
        assert!(belay_tests::is_alive(undo.id()), "the undo was over before it could be killed");
    }
    undo.kill().unwrap();
    undo.wait().unwrap();
    world.sh("echo meanwhile > notes");
    assert_has(&world.try_run("log app").stderr, "was interrupted, and is now complete");
    assert_eq!(world.sh("ls -A; ls many | wc -l; cat notes"), "many\nnotes\n12000\nmeanwhile\n");
    assert_has(&world.try_run("undo app -y").stderr, "no step to take back");
}

#[test]
fn undoing_a_commit_keeps_the_objects_that_later_work_needs() {
    let world = World::new();
    world.sh(&format!("git init -q; {GIT} commit -q --allow-empty -m first"));
    world.track();
    world.run(&format!("exec app -- {GIT} commit -q --allow-empty -m second"));
    world.sh("git branch mine");
    world.run("undo app -y");
    assert_eq!(
        world.sh("git fsck --no-dangling; git log --format=%s; git log --format=%s mine"),
        "first\nsecond\nfirst\n"
    );
}

#[test]
fn in_a_machine_it_rewinds_to_before_the_last_command_that_may_have_changed_something() {
    let world = World::with_image().unprivileged();
    world.run("sandbox create web");
    world.run("exec web -- sh -c 'echo 1 > /dev/shm/n'");
    world.run("exec web -- sh -c 'echo 2 > /dev/shm/n'");
    let read = || world.try_run("exec web -- cat /dev/shm/n").stdout;
    assert_eq!(read(), "2\n");
    world.run("undo web -y");
    assert_eq!(read(), "1\n");
    world.run("undo web -y");
    assert_eq!(read(), "");
    assert_eq!(world.try_run("undo web -y").code, 1);
    world.run("redo web -y");
    world.run("redo web -y");
    assert_eq!(read(), "2\n");
}
