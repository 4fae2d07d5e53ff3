//! The hash-chained log: what it holds, and what verification catches.

use std::process::Stdio;

use belay_tests::{Outcome, Terminal, World};
use serde_json::{Value, json};

use crate::{assert_has, fields};

/// With nine entries.
fn history() -> World {
    let world = World::new();
    world.track();
    world.try_run("exec app -- sh -c 'echo é > a; exit 3'");
    world.run("checkpoint label app 1 'tab\there \u{1b} \"é\" \u{7f}'");
    world.run("undo app -y --note 'not that'");
    world.run("redo app -y");
    world.run("checkpoint app");
    world
}

fn alter(world: &World, sql: &str) {
    rusqlite::Connection::open(world.store().join("catalog.db")).unwrap().execute_batch(sql).unwrap();
}

fn verify(world: &World, flags: &str) -> Value {
    let outcome = world.try_run(&format!("--json log verify app {flags}"));
    let verdict: Value = serde_json::from_str(&outcome.stdout).unwrap();
    assert_eq!(outcome.code, i32::from(verdict["ok"] != true));
    verdict
}

#[test]
fn every_event_is_logged_and_an_export_verifies_from_the_documented_format() {
    let world = history();
    let line = "sh -c 'echo é > a; exit 3'";
    assert_eq!(
        fields(&world.json("log app"), &["seq", "actor", "kind", "checkpoint", "exit_code", "command"]),
        [
            "1 human checkpoint app-ckpt-0 null null".to_owned(),
            format!("2 human start app-ckpt-0 null {line}"),
            "3 human checkpoint app-ckpt-1 null null".to_owned(),
            format!("4 human command app-ckpt-0 3 {line}"),
            "5 human label app-ckpt-1 null null".to_owned(),
            format!("6 human undo app-ckpt-0 null {line}"),
            "7 human checkpoint app-ckpt-2 null null".to_owned(),
            "8 human redo app-ckpt-1 null null".to_owned(),
            "9 human checkpoint app-ckpt-3 null null".to_owned(),
        ]
    );
    let shown = world.run("log");
    assert!(
        shown.contains("destructive") && shown.contains("not that") && !shown.contains('\u{1b}'),
        "{shown}"
    );
    assert_eq!(fields(&world.json("log app --last 2"), &["seq"]), ["8", "9"]);

    world.sh("\"$BELAY\" log export app > ../log.jsonl");
    let mut python = world.command("python3");
    python
        .args(["-c", include_str!("scripts/verify_log.py")])
        .stdin(std::fs::File::open(world.path("log.jsonl")).unwrap());
    let head = Outcome::of(&mut python).succeeded("verify").trim().to_owned();
    assert_eq!(
        verify(&world, ""),
        json!({"ok": true, "entries": 9, "head": head, "first_bad": null, "problem": null})
    );
}

#[test]
fn verification_names_the_first_entry_that_was_edited_removed_moved_or_cut_off() {
    let swap = "UPDATE log SET seq = -seq WHERE seq IN (3, 4); UPDATE log SET seq = 7 + seq WHERE seq < 0";
    let hide_cut = "DELETE FROM log WHERE seq > 6; UPDATE sandboxes SET log_length = 6, log_hash = (SELECT hash FROM log WHERE seq = 6)";
    for (sql, first_bad, problem) in [
        (
            "UPDATE log SET body = replace(body, '\"exit_code\":3', '\"exit_code\":0')",
            json!(4),
            "entry 4 was changed",
        ),
        ("UPDATE log SET body = x'ff' WHERE seq = 2", json!(2), "entry 2 was changed"),
        ("DELETE FROM log WHERE seq = 5", json!(5), "entry 5 is missing"),
        (swap, json!(3), "entry 3 is out of its place"),
        ("DELETE FROM log WHERE seq > 6", json!(7), "entry 7 is missing"),
        ("DELETE FROM log", json!(1), "entry 1 is missing"),
        (hide_cut, json!(null), "the end was cut off"),
    ] {
        let world = history();
        alter(&world, sql);
        // Later entries do not cover it up.
        for _ in 0..2 {
            let verdict = verify(&world, "");
            assert_eq!((&verdict["ok"], &verdict["first_bad"]), (&json!(false), &first_bad), "{sql}");
            assert_has(verdict["problem"].as_str().unwrap(), problem);
            world.run("checkpoint app");
        }
    }
}

#[test]
fn a_head_kept_elsewhere_catches_a_store_that_was_put_back_whole() {
    let world = history();
    let head = |world: &World| format!("--head {}", verify(world, "")["head"]);
    let earlier = head(&world);
    world.sh("cp -a ../store ../copy; \"$BELAY\" exec app -- touch hidden");
    let later = head(&world);
    assert_eq!(verify(&world, &earlier)["ok"], true);
    world.sh("rm -r ../store; mv ../copy ../store");
    assert_eq!([&verify(&world, "")["ok"], &verify(&world, &later)["ok"]], [true, false]);
    assert_eq!(world.try_run("log verify app --head abc").code, 2);
}

#[test]
fn writers_that_run_at_once_and_are_killed_leave_one_valid_chain() {
    let world = World::new();
    world.track();
    let dashboard = Terminal::open(&world, &[], (160, 48));
    dashboard.see(&["0 created"]);
    let mut finished = 0;
    for round in 0..12 {
        dashboard.press("c");
        let start =
            |line: &[&str]| world.belay(line).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let (mut killed, mut other) =
            (start(&["exec", "app", "--", "touch", "a"]), start(&["exec", "app", "--", "true"]));
        std::thread::sleep(std::time::Duration::from_millis(3 * round));
        killed.kill().unwrap();
        world.feed("hook claude", json!({"session_id": "s", "hook_event_name": "PreToolUse", "tool_name": "Bash", "tool_input": {"command": "ls"}}).to_string()).succeeded("a hook");
        killed.wait().unwrap();
        assert_eq!(verify(&world, "")["ok"], true);
        finished += usize::from(other.wait().unwrap().success());
    }
    dashboard.show_tab("Log").see(&["the log is intact"]);
    let ended = fields(&world.json("log app"), &["kind", "command"])
        .into_iter()
        .filter(|entry| entry == "command true");
    assert_eq!((finished, ended.count(), &verify(&world, "")["ok"]), (12, 12, &json!(true)));
}

#[test]
fn a_credential_in_a_command_line_reaches_neither_the_log_nor_the_spans() {
    let world = World::new();
    world.track();
    assert_eq!(world.run("exec app -- env API_TOKEN=hunter2 printenv API_TOKEN"), "hunter2\n");
    world.run("rewind app -y --note 'it printed PASSWORD=hunter2'");
    assert_has(&world.run("log app"), "env 'API_TOKEN=***' printenv");
    assert_eq!(world.sh("grep -rl hunter2 ../store | wc -l"), "0\n");
}
