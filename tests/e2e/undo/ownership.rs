//! Whose change is it? Agents side by side, the user, calls in the background or without an end, and logs.

use std::io::Write;
use std::process::Stdio;

use belay_tests::{Background, World, eventually};
use serde_json::json;

use super::{contents, step_with, undo_step};
use crate::{assert_has, fields};

fn tracked(files: &str) -> World {
    let world = World::new();
    world.sh(files);
    world.track();
    world
}

fn files_of(world: &World, part: &str) -> Vec<String> {
    fields(&world.json(&format!("step show {}", step_with(world, part)))["files"], &["path"])
}

#[test]
fn a_step_that_names_its_paths_owns_those_and_nothing_that_the_user_did_meanwhile() {
    for line in [
        "sed -i s/1/2/ a",
        "rm a",
        "mv a src/b",
        "cp mine src",
        "touch new",
        "mkdir -p x/y && echo 1 > x/y/z",
        "cd src && echo 2 >> ../a",
        "cat > 'a' <<END\n2\nEND",
    ] {
        let world = tracked("mkdir src; echo 1 | tee a mine src/kept");
        let agent = world.conversation("one");
        let call = agent.begin(line).perform();
        world.sh("echo 2 > src/kept; echo 2 > added");
        call.end();
        assert_has(&world.run("undo -y"), "left added, src/kept, which others changed");
        assert_eq!(contents(&world) + &world.sh("find . -empty"), "a:1 added:2 mine:1 src/kept:2", "{line}");
    }
}

#[test]
fn a_step_that_may_write_anywhere_owns_all_that_changed_and_the_preview_lists_it() {
    for line in [
        "rm ?",
        "name=a; rm $name",
        "rm $(echo a)",
        "echo a | xargs rm",
        "python3 -c 'import os; os.remove(\"a\")'",
    ] {
        let world = tracked("echo 1 | tee a other");
        let agent = world.conversation("one");
        let call = agent.begin(line).perform();
        world.sh("echo 2 > other");
        call.end();
        assert_has(&world.run("undo --dry-run"), "reverts  other");
        world.run("undo -y --keep other");
        assert_eq!(contents(&world), "a:1 other:2", "{line}");
    }
}

#[test]
fn what_one_agent_writes_during_anothers_tests_is_the_writers_in_every_view() {
    let world = tracked("echo 1 > a.py");
    let (tester, writer) = (world.conversation("tester"), world.conversation("writer"));
    let tests = tester.begin("sh -c 'echo 90% > coverage' pytest");
    writer.write("two.py", "2\n");
    let edit = writer.begin("sed -i s/1/3/ a.py");
    let tests = tests.perform();
    edit.perform().end();
    tests.end();
    [&tester, &writer].iter().for_each(|agent| agent.stop());

    assert_eq!([files_of(&world, "pytest"), files_of(&world, "sed")], [["coverage"], ["a.py"]]);
    assert_eq!(fields(&world.json("diff --run app-run-1")["files"], &["path"]), ["coverage"]);
    assert!(!world.run("run report app-run-1").contains(".py"));
    assert_has(&world.run("history two.py"), "Write two.py");
    world.run("run reject app-run-1 -y");
    assert_eq!(contents(&world), "a.py:3 two.py:2");
    assert_eq!(writer.news(), "");
    world.run("redo -y");
    world.run("run reject app-run-2 -y");
    assert_eq!(contents(&world), "a.py:1 coverage:90%");
}

#[test]
fn a_change_that_two_steps_may_have_made_is_called_shared_and_both_agents_hear_of_its_undo() {
    let world = tracked("echo 1 > a");
    let (one, two) = (world.conversation("one"), world.conversation("two"));
    let (build, format) = (one.begin("make build"), two.begin("sh -c 'echo 2 > $0' a"));
    format.perform().end();
    build.end();
    assert_has(&world.run("undo --dry-run"), "ran at the same time, and may have changed a too");
    assert_has(&undo_step(&world, "echo 2", ""), "ran at the same time");
    assert_eq!(contents(&world), "a:1");
    [one, two].iter().for_each(|agent| assert_has(&agent.news(), "echo 2"));
}

#[test]
fn a_background_call_owns_what_it_does_later_but_not_what_a_later_step_names() {
    let world = tracked("mkdir src; echo 0 > src/a");
    let agent = world.conversation("one");
    let job = agent.begin_tool("Bash", &json!({"command": "./clean", "run_in_background": true}));
    job.end_with(json!({"backgroundTaskId": "b1"}));
    let write = agent.begin_write("feature", "good\n").perform();
    world.sh("rm -r src");
    write.end();
    assert_eq!(fields(&world.json("step ls"), &["state", "exit_code"]), ["background null", "ended 0"]);
    undo_step(&world, "./clean", "");
    assert_eq!(contents(&world), "feature:good src/a:0");
}

#[test]
fn a_job_that_a_line_leaves_running_is_that_steps_until_its_process_ends() {
    let world = tracked("mkdir src; echo 0 > src/a");
    let agent = world.conversation("one");
    agent.run("(until [ -e ../go ]; do sleep 0.05; done; rm -r src; touch ../done) >/dev/null 2>&1 &");
    world.sh("touch ../go; until [ -e ../done ]; do sleep 0.05; done");
    agent.stop();
    world.run("undo -y");
    assert_eq!(contents(&world), "src/a:0");
}

#[test]
fn a_call_that_reports_no_end_has_no_exit_code_and_is_still_taken_back() {
    for (event, state) in [("Stop", "unknown"), ("UserPromptSubmit", "unknown"), ("SessionEnd", "unknown")] {
        let world = tracked("echo 1 | tee a b");
        let agent = world.conversation("one");
        agent.write("b", "2\n");
        let _never_ended = agent.begin("rm ?; echo 2 > b").perform();
        assert_eq!(fields(&world.json("step ls --last 1"), &["state"]), ["running"]);
        agent.event(event, json!({"prompt": "stop that"}));
        world.sh("echo mine > later");
        assert_eq!(
            fields(&world.json("step ls --last 1"), &["state", "exit_code"]),
            [format!("{state} null")]
        );
        assert_has(&world.try_run("undo -y").stderr, "reported no end");
        assert_eq!(contents(&world), "a:1 b:2 later:mine", "{event}");
    }
}

#[test]
fn an_interrupted_call_is_recorded_as_that() {
    let world = tracked("echo 1 > a");
    let agent = world.conversation("one");
    agent.begin("rm ?").perform().end_with(json!({"stdout": "", "interrupted": true}));
    assert_eq!(fields(&world.json("step ls"), &["state", "exit_code"]), ["interrupted null"]);
    world.run("undo -y");
    assert_eq!(contents(&world), "a:1");
}

#[test]
fn a_servers_log_is_nobodys_whether_or_not_it_is_opened_to_append() {
    for redirect in [">", ">>"] {
        let world = tracked("echo good > route");
        let mut server = world.command("sh");
        server.args(["-c", &format!("exec cat {redirect} dev.log")]).stdin(Stdio::piped());
        let mut server = Background(server.spawn().unwrap());
        let mut log = |line: &str| {
            writeln!(server.0.stdin.as_mut().unwrap(), "{line}").unwrap();
            eventually(|| line.to_owned(), || contents(&world).contains(line).then_some(()));
        };
        log("started");
        let agent = world.conversation("one");
        let edit = agent.begin("sh -c 'echo broken > $0' route").perform();
        log("reloaded");
        edit.end();
        let smoke = agent.begin("npm run smoke");
        log("requested");
        smoke.end();

        assert_eq!(files_of(&world, "broken"), ["route"]);
        assert_has(&world.run("undo -y"), "took back `sh -c 'echo broken");
        log("again");
        assert_eq!(
            contents(&world),
            "dev.log:started dev.log:reloaded dev.log:requested dev.log:again route:good"
        );
    }
}

#[test]
fn looking_at_the_damage_does_not_hide_it() {
    let world = tracked("sqlite3 app.db 'CREATE TABLE t (n); INSERT INTO t VALUES (1)'");
    let agent = world.conversation("one");
    agent.run("sqlite3 app.db 'DELETE FROM t'");
    agent.run("sqlite3 app.db 'select count(*) from t'");
    for query in ["psql -c 'select 1'", "redis-cli get a", "curl -s localhost:3000/orders"] {
        agent.begin(query).end();
    }
    let outcome = world.try_run("undo -y");
    assert!(!outcome.stderr.contains("elsewhere"), "{}", outcome.stderr);
    assert_has(&outcome.stdout, "DELETE FROM t");
    assert_eq!(world.sh("sqlite3 app.db 'SELECT * FROM t'"), "1\n");
}

#[test]
fn a_runs_diff_leaves_out_the_lines_that_others_wrote_in_the_same_file() {
    let world = World::new();
    world.sh("seq 30 > a; touch b");
    world.track();
    let (one, two) = (world.conversation("one"), world.conversation("two"));
    one.run("sed -i 2s/$/-one/ a");
    two.run("sed -i 15s/$/-two/ a");
    one.run("sed -i 28s/$/-one/ a");
    world.sh("sed -i 8s/$/-mine/ a");
    one.run("echo x > b");
    assert_eq!(world.sh("$BELAY diff --run app-run-1 --patch | grep '^+[0-9x]'"), "+2-one\n+28-one\n+x\n");
    one.stop();
    world.run("run reject app-run-1 --keep b -y");
    assert_eq!(crate::fields(&world.json("step ls"), &["undone"]), ["true", "false", "true", "false"]);
}
