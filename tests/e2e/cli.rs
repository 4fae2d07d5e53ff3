//! What scripts rely on: errors, exit codes, references and JSON.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use belay_tests::{Outcome, Terminal, World};
use serde_json::Value;

use crate::inventory::{Times, inventory};
use crate::{assert_has, fields};

#[track_caller]
fn assert_one_message(outcome: &Outcome, message: &str, hint: &str) {
    let [error, advice] = outcome.stderr.lines().collect::<Vec<_>>()[..] else { panic!("{outcome:?}") };
    assert!(error.starts_with("error: ") && error.contains(message), "{error}");
    assert!(advice.starts_with("  hint: ") && advice.contains(hint), "{advice}");
    assert_eq!(outcome.stdout, "");
}

#[test]
fn each_mistake_gives_one_message_with_a_hint_and_changes_nothing() {
    let world = World::new();
    world.sh("echo 1 > a");
    world.track();
    world.sh("echo 2 > a");
    let state = || {
        (
            world.run("sandbox ls --json"),
            world.run("checkpoint ls app --json"),
            inventory(&world.project(), Times::With),
        )
    };
    let before = state();
    for (line, code, kind, message, hint) in [
        ("checkpoint apq", 1, "unknown_sandbox", "no sandbox named \"apq\"", "did you mean app?"),
        ("exec nope -- true", 125, "unknown_sandbox", "no sandbox named", "belay sandbox ls"),
        ("rewind app --to 7 -y", 1, "unknown_ref", "app has no checkpoint \"7\"", "belay checkpoint ls app"),
        ("rewind app --to now -y", 1, "unknown_ref", "no checkpoint \"now\"", "belay checkpoint ls app"),
        ("diff app @~3", 1, "unknown_ref", "no checkpoint \"@~3\"", "belay checkpoint ls app"),
        ("sandbox create app --folder .", 1, "name_taken", "already a sandbox named app", "another name"),
        ("sandbox create app", 1, "name_taken", "already a sandbox named app", "another name"),
        ("sandbox create ls --folder .", 2, "usage", "belay's own words", "other than"),
        ("sandbox create new --folder . --exclude '[z-a]'", 2, "usage", "[z-a]", ".gitignore"),
        ("sandbox create new --memory 2", 2, "usage", "2 B of memory", "unit"),
        ("rewind app", 1, "not_confirmed", "no terminal to ask", "-y"),
        ("sandbox rm app", 1, "not_confirmed", "no terminal to ask", "-y"),
        ("redo app -y", 1, "nothing_to_redo", "no rewind to take back", "--to"),
        ("cat app b", 1, "unknown_path", "b does not exist", "belay ls"),
        ("cat app ../b", 1, "unknown_path", "outside app", "relative"),
        ("trace show abc0123", 1, "unknown_trace", "no trace", "belay trace ls"),
        ("", 2, "usage", "needs a terminal", "--help"),
    ] {
        let outcome = world.try_run(line);
        assert_one_message(&outcome, message, hint);
        let json = world.try_run(&format!("--json {line}"));
        let error = &serde_json::from_str::<Value>(&json.stdout).unwrap()["error"];
        assert_eq!((outcome.code, json.code, &error["kind"]), (code, code, &kind.into()), "{line}");
        assert!(error["message"].is_string() && error["hint"].is_string());
    }
    assert_eq!(state(), before);
    assert_has(&world.try_run("rewind --json --wrong").stdout, "\"kind\": \"usage\"");
}

#[test]
fn without_qemu_no_machine_is_created_and_doctor_gives_the_fix() {
    let world = World::new();
    let without_qemu =
        |arguments: &[&str]| Outcome::of(world.belay(arguments).env("PATH", world.path("tmp")));
    assert_one_message(
        &without_qemu(&["sandbox", "create", "web"]),
        "qemu-system-x86_64 is not installed",
        "belay setup",
    );
    assert_eq!(world.json("sandbox ls"), serde_json::json!([]));
    let report: Value = serde_json::from_str(&without_qemu(&["doctor", "--json"]).stdout).unwrap();
    assert!(
        fields(&report["checks"], &["name", "status"]).contains(&"qemu-system-x86 limited".to_owned()),
        "{report}"
    );
}

#[test]
fn an_unwritable_store_is_one_clear_error() {
    let world = World::new().unprivileged();
    world.sh("mkdir -m 500 ../store; echo 1 > a");
    assert_one_message(&world.try_run("sandbox create app --folder ."), "cannot use the store", "BELAY_HOME");
    assert_eq!(world.try_run("doctor").code, 1);
    fs::set_permissions(world.store(), fs::Permissions::from_mode(0o755)).unwrap();
    world.track();
    assert_eq!(world.store().metadata().unwrap().permissions().mode() & 0o777, 0o700);

    world.sh("echo 2 > a; chmod -R a-w ../store");
    for line in ["checkpoint app", "rewind app -y", "exec app -- rm a"] {
        assert_one_message(&world.try_run(line), "cannot use the store", "BELAY_HOME");
    }
    assert_eq!(world.sh("cat a; chmod -R u+w ../store"), "2\n");
    assert_eq!(world.json("sandbox show app")["checkpoints"], 1);
}

#[test]
fn a_checkpoint_is_found_by_id_number_label_ancestry_and_time() {
    let world = World::new();
    world.track();
    let mut times = Vec::new();
    for label in ["twice", "0", "twice"] {
        world.sh(&format!("echo {} > a; mkdir -p deep/er", times.len() + 1));
        world.run(&format!("checkpoint --label {label}"));
        times.push(jiff::Timestamp::now());
    }
    for (reference, expected) in [
        ("app-ckpt-1", "1"),
        ("2", "2"),
        ("twice", "3"),
        ("@", "3"),
        ("@~2", "1"),
        ("'0s ago'", "3"),
        (&times[1].to_string(), "2"),
    ] {
        assert_eq!(world.run(&format!("cat . a --at {reference}")).trim(), expected, "{reference}");
    }
    assert_eq!(world.json("diff app 0")["from"], "app-ckpt-0", "a number comes before a label");
    world.run("checkpoint label app 3 ''");
    assert_eq!(world.sh("cd deep/er; \"$BELAY\" cat . ../../a --at twice"), "1\n");
}

#[test]
fn results_have_the_documented_fields() {
    let world = World::new();
    let has = |value: &Value, names: &str| {
        names.split(' ').for_each(|name| assert!(value.get(name).is_some(), "{name} is not in {value}"))
    };
    has(&world.json("sandbox create app --folder ."), "name kind state driver head");
    world.sh(r"echo 1 > $'\xff'");
    has(
        &world.json("checkpoint app"),
        "id sandbox parent label cause actor created_at head duration_ms pause_ms stored_bytes trace_id span_id warnings",
    );
    let diff = world.json("diff app 0");
    has(&diff, "from to files packages processes");
    assert_eq!(
        fields(&diff["files"], &["path", "path_base64", "change", "kind", "old_path"]),
        ["\u{fffd} /w== added file null"]
    );
    has(&world.json("rewind app --to 0 -y"), "sandbox to saved duration_ms");
    has(&world.json("redo app -y"), "sandbox to saved duration_ms");
    has(&world.json("trace ls app")[0], "trace_id name start duration_ms spans");
    has(&world.json("ls app")[0], "path path_base64 name kind mode size modified");
    assert_eq!(world.json("exec app -- sh -c 'echo out; echo text > b'")["stdout"], "out\n");
    assert_eq!(world.json("cat app b")["content"], "text\n");
    assert_eq!(world.json("cp app:b ../copy")["from"], "app:b");
    assert_eq!(world.json("sandbox rm app -y")["removed"], true);
}

#[test]
fn exec_passes_input_and_exit_codes_and_a_closed_pipe_is_no_error() {
    let world = World::new();
    world.sh("seq 500000 > long");
    world.track();
    assert_eq!(world.sh("echo in | \"$BELAY\" exec -- cat"), "in\n");
    assert_eq!(
        ["sh -c 'exit 7'", "sh -c 'kill -9 $$'", "absent"]
            .map(|command| world.try_run(&format!("exec app -- {command}")).code),
        [7, 137, 127]
    );
    assert_eq!(world.sh("set -o pipefail; \"$BELAY\" cat app long 2>&1 | head -n 1"), "1\n");
}

#[test]
fn a_rewind_asks_first() {
    let world = World::new();
    world.track();
    for (answer, code, left) in [("n\r", 1, "a\n"), ("y\r", 0, "")] {
        world.run("exec app -- touch a");
        let mut terminal = Terminal::open(&world, &["rewind", "app"], (100, 24));
        terminal
            .see(&["Rewind app to app-ckpt-0"])
            .see(&["undoes", "1 file"])
            .see(&["saved first [y/N]"])
            .press(answer);
        assert_eq!((terminal.finish(), world.sh("ls").as_str()), (Some(code), left));
    }
}

#[test]
fn completions_load_in_their_shells() {
    let world = World::new();
    let complete = r#"eval "$("$BELAY" completions bash)"; COMP_WORDS=(belay rewind --dr); COMP_CWORD=2; set +eu; _belay belay --dr rewind; echo $COMPREPLY"#;
    assert_eq!(world.sh(complete), "--dry-run\n");
    assert!(
        !world.sh("\"$BELAY\" completions zsh > _belay; zsh -fn _belay; cat _belay").contains("__helper")
    );
}

#[test]
fn a_wrong_setting_or_theme_is_named_with_its_file_and_line() {
    let world = World::new();
    world.configure("\u{feff}# mine\r\nTheme = \"Mine\"\r\n");
    assert_has(&world.try_run("doctor").stdout, "config.toml:2: there is no theme \"Mine\"");
    world.sh("mkdir ../.config/belay/themes; printf '[styles]\\r\\nAdded = \"Grean\"' > ../.config/belay/themes/mine.toml");
    assert_has(&world.try_run("doctor").stdout, "mine.toml:2: \"grean\" is not a colour");
    world.sh("sed -i s/Grean/GREEN/ ../.config/belay/themes/mine.toml");
    assert_has(&world.run("doctor"), "with the theme mine");
    world.configure("[store]\nmax_size = 5 GB");
    assert_one_message(&world.try_run("sandbox ls"), "config.toml:2:", "TOML");
}
