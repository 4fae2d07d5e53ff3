//! What belay says after an undo, to the user and to the agent.

use std::process::Stdio;

use belay_tests::{Background, World, started};
use serde_json::{Value, json};

use super::{contents, undo_step};
use crate::{assert_has, fields};

#[test]
fn what_was_not_put_back_is_said_first_with_exit_code_3_and_the_agent_hears_the_same() {
    let world = World::new();
    world.sh("echo secrets > .belayignore; echo 1 | tee a secrets");
    world.track();
    let agent = world.conversation("one");
    agent.run("rm a secrets");
    assert_has(&world.run("undo --dry-run"), "cannot put back secrets");
    let outcome = world.try_run("undo -y");
    assert_eq!(outcome.code, 3);
    assert!(outcome.stderr.starts_with("not put back: secrets (not saved"), "{}", outcome.stderr);
    assert_has(&outcome.stdout, "took back only part of `rm a secrets`");
    assert_eq!(world.sh("ls"), "a\n");
    assert_has(&agent.news(), "secrets (not saved");

    world.run("redo -y");
    let outcome = world.try_run("run reject app-run-1 -y --json");
    let result: Value = serde_json::from_str(&outcome.stdout).unwrap();
    assert_eq!((outcome.code, &result["complete"]), (3, &json!(false)));
    assert_eq!(fields(&result["kept"], &["path"]), ["secrets"]);
}

#[test]
fn a_file_that_a_program_is_writing_is_never_replaced_behind_its_back() {
    for (redirect, code, why) in [(">>", 3, "not put back: out"), ("<>", 1, "has out open for writing")] {
        let world = World::new();
        world.sh("echo old > out");
        world.track();
        let holder = format!("exec 3{redirect} out; echo ready; exec cat >&3");
        let holder = Background(started(world.command("sh").args(["-c", &holder]).stdin(Stdio::piped())));
        world.conversation("one").run("echo new > out");
        let (inode, outcome) = (world.sh("stat -c %i out"), world.try_run("undo -y"));
        assert_eq!(outcome.code, code, "{outcome:?}");
        assert_has(&outcome.stderr, why);
        assert_eq!([world.sh("stat -c %i out"), contents(&world)], [inode, "out:new".to_owned()]);
        drop(holder);
        world.run("undo --step 1 -y");
        assert_eq!(contents(&world), "out:old");
    }
}

#[test]
fn a_program_that_goes_on_writing_to_a_deleted_file_is_named_when_that_comes_back() {
    let world = World::new();
    world.sh("echo old > out");
    world.track();
    let holder = ["-c", "exec 3>> out; echo ready; exec cat >&3"];
    let _holder = Background(started(world.command("sh").args(holder).stdin(Stdio::piped())));
    world.conversation("one").run("rm out");
    assert_has(&undo_step(&world, "rm out", ""), "still writes to the out that was deleted");
    assert_eq!(contents(&world), "out:old");
}

#[test]
fn an_agent_hears_once_of_each_way_in_which_its_files_are_changed() {
    for (change, words) in [
        ("undo -y --note 'the totals are wrong'", "the totals are wrong"),
        ("undo -y --only a.js", "a.js"),
        ("run reject app-run-1 -y --keep b.js --note 'half of it'", "half of it"),
        ("restore a.js --from 0 -y", "a.js"),
        ("rewind --to 0 -y", "app-ckpt-0"),
    ] {
        let world = World::new();
        world.sh("echo 1 | tee a.js b.js");
        world.track();
        let agent = world.conversation("one");
        agent.run("sed -i s/1/2/ a.js b.js");
        agent.stop();
        world.run(change);
        assert_has(&agent.news(), words);
        assert_eq!(agent.news(), "", "{change}");
        world.run("redo -y");
        assert_ne!(agent.news(), "", "the redo of {change}");
    }
}

#[test]
fn an_agent_hears_of_an_undo_in_a_file_that_it_edited_later_and_a_bystander_hears_nothing() {
    let world = World::new();
    world.sh("seq 9 > a");
    world.track();
    let [first, later, bystander] = ["first", "later", "bystander"].map(|name| world.conversation(name));
    first.run("sed -i s/2/bad/ a");
    later.run("sed -i s/8/good/ a");
    bystander.write("b", "1");
    undo_step(&world, "bad", "");
    assert_has(&later.news(), "s/2/bad/");
    assert_eq!(bystander.news(), "");
}

#[test]
fn a_restore_names_the_later_steps_whose_edits_it_removes() {
    let world = World::new();
    world.sh("seq 9 > a");
    world.track();
    world.work("edit", &["sed -i s/2/two/ a", "touch b"], "Done.");
    let named = "this removes the edits of step 1 (`sed -i s/2/two/ a`)";
    assert_has(&world.run("restore a --from 0 --dry-run"), named);
    assert_has(&world.try_run("restore a --from 0 -y").stderr, named);
}

#[test]
fn steps_are_listed_and_shown_by_one_number_across_runs() {
    let world = World::new();
    world.track();
    world.work("first", &["touch a"], "Done.");
    world.run("exec -- touch b");
    world.work("second", &["echo seen; touch c; exit 4"], "Done.");
    assert_eq!(
        fields(
            &world.json("step ls"),
            &["step", "run", "actor", "state", "exit_code", "before", "after", "undone"]
        ),
        [
            "1 app-run-1 claude ended 0 0 1 false",
            "2 null human ended 0 1 2 false",
            "3 app-run-2 claude ended 4 2 3 false"
        ]
    );
    assert_eq!(fields(&world.json("step ls --run app-run-2"), &["step"]), ["3"]);
    assert_eq!(fields(&world.json("run show app-run-2")["steps"], &["step"]), ["3"]);
    let shown = world.json("step show 3");
    assert_has(shown["output"].as_str().unwrap(), "seen");
    assert_eq!(fields(&shown["files"], &["path", "change"]), ["c added"]);
    assert_eq!(world.json("diff --step 3")["files"], shown["files"]);
}

#[test]
fn status_says_whether_work_here_is_protected_and_why_not() {
    let world = World::new();
    assert_has(&world.run("status"), "not protected: no sandbox holds");
    world.track();
    assert_has(&world.run("status"), "no agent is hooked and nothing is watched");
    world.run("hook install claude");
    world.conversation("one").run("touch a");
    let status = world.json("status");
    assert_eq!((&status["protected"], &status["problems"]), (&json!(true), &json!([])));
    assert_eq!(fields(&status["sessions"], &["session", "steps"]), ["one 1"]);
    assert_eq!(fields(&status["steps"], &["line"]), ["touch a"]);
    world.sh(
        "jq '.disableAllHooks = true' ~/.claude/settings.json > ../off; mv ../off ~/.claude/settings.json",
    );
    assert_has(&world.run("status"), "has its hooks turned off");
}

#[test]
fn an_agent_that_wrote_to_one_of_many_paths_hears_of_their_undo() {
    let world = World::new();
    world.track();
    let [one, two] = ["one", "two"].map(|name| world.conversation(name));
    two.write("z", "mine\n");
    one.run("touch {1..300}; echo more >> z");
    world.run("undo -y");
    assert_has(&two.news(), "Undone");
}

#[test]
fn a_later_step_that_changed_nothing_is_not_undone_along_with_another() {
    let world = World::new();
    world.sh("touch a");
    world.init_repository();
    world.track();
    for line in ["git branch topic", "git stash push -q", "ls"] {
        world.run(&format!("exec -- {line}"));
    }
    let undone = || crate::fields(&world.json("step ls"), &["undone"]).join(" ");
    world.run("undo --step 1 -y");
    assert_eq!(undone(), "true false false");
    world.run("redo -y");
    assert_eq!(undone(), "false false false");
    crate::assert_refused(&world, "undo --step 2 -y", "changed no file here");
    world.run("rewind --to 1 -y");
    world.run("rewind --to 0 -y");
    assert_eq!(undone(), "true true true");
}
