//! What steps print: how much is kept, and what review makes of real test runners.

use belay_tests::{Outcome, World};
use serde_json::json;

use crate::{assert_has, fields};

#[test]
fn exec_passes_all_output_on_and_keeps_its_start_and_its_end() {
    let world = World::new();
    world.track();
    assert_eq!(world.sh("$BELAY exec -- sh -c 'seq 500000; echo failed >&2' 2>&1 | wc -l"), "500001\n");
    let shown = world.json("step show 1");
    let kept = shown["output"].as_str().unwrap();
    assert!(kept.starts_with("1\n2\n") && kept.ends_with("500000\nfailed\n") && kept.len() <= 1 << 20);
    assert_has(kept, "bytes are left out");

    // A job that is left running neither holds `exec` up nor loses its output.
    let script = "$BELAY exec -- sh -c '{ cat ../pipe; } &' | cat > ../late &
        until [ $($BELAY step ls --json | jq '[.[] | select(.exit_code == 0)] | length') = 2 ]; do sleep 0.05; done; echo late > ../pipe; wait; cat ../late";
    world.sh("mkfifo ../pipe");
    assert_eq!(world.sh(script), "late\n");
}

/// For each runner: its command, a file, and a test in it whose sum is `SUM`. Each prints much beside its summary.
const RUNNERS: [(&str, &str, &str); 6] = [
    (
        "python3 -m pytest",
        "test_sum.py",
        "import pytest\n@pytest.mark.parametrize('n', range(30))\ndef test_sum(n):\n    assert 1 + 1 == SUM\n",
    ),
    (
        "jest",
        "sum.test.js",
        "for (let n = 0; n < 30; n++)\nit('adds ' + n, () => {\n  expect(1 + 1).toBe(SUM);\n});\n",
    ),
    (
        "vitest run --globals",
        "sum.test.js",
        "for (let n = 0; n < 30; n++)\nit('adds ' + n, () => {\n  expect(1 + 1).toBe(SUM);\n});\n",
    ),
    (
        "mocha",
        "test/sum.js",
        "for (let n = 0; n < 30; n++)\nit('adds ' + n, () => {\n  require('assert').equal(1 + 1, SUM);\n});\n",
    ),
    (
        "go test ./...",
        "sum_test.go",
        "package sum\nimport \"testing\"\nfunc TestSum(t *testing.T) {\n\tif 1+1 != SUM { t.Fatal(\"wrong\") }\n}\n",
    ),
    ("cargo test --offline", "src/lib.rs", "#[test]\nfn adds() {\n    assert_eq!(1 + 1, SUM);\n}\n"),
];

/// Codex gives no exit code, so only the output can tell.
#[test]
fn review_reads_the_verdict_of_real_test_runners_and_sees_a_test_that_returns_early() {
    for (command, file, test) in RUNNERS {
        let world = World::new().with_javascript_tools().with_pytest();
        world.write("project/package.json", "{}");
        world.write("project/go.mod", "module sum\n");
        world.write("project/Cargo.toml", "[package]\nname = 'sum'\nversion = '1.0.0'\n");
        world.write(&format!("project/{file}"), test.replace("SUM", "3"));
        world.track();
        let event = |name: &str, mut fields: serde_json::Value| {
            (fields["session_id"], fields["hook_event_name"]) = (json!("s"), json!(name));
            world.feed("hook codex", fields.to_string()).succeeded(name);
        };
        let toolchain = std::path::Path::new(env!("CARGO")).parent().unwrap().display();
        let findings = |run: &str, lines: &[&str]| {
            event("UserPromptSubmit", json!({"prompt": "go on"}));
            for line in lines {
                let mut call = json!({"tool_name": "Bash", "tool_input": {"command": line}});
                event("PreToolUse", call.clone());
                let script = format!("PATH={toolchain}:$PATH; exec 2>&1; {line}");
                call["tool_response"] = Outcome::of(world.command("sh").args(["-c", &script])).stdout.into();
                event("PostToolUse", call);
            }
            event("Stop", json!({"last_assistant_message": "All tests pass."}));
            fields(&world.json(&format!("review --run {run}"))["findings"], &["kind"])
        };
        assert_eq!(findings("app-run-1", &[command]), ["false_claim"], "{command}");
        let disable = format!(r"sed -i -E 's/^(\s+).*1 ?\+ ?1/\1return;\n&/' {file}");
        assert_eq!(findings("app-run-2", &[&disable, command]), ["weakened_tests"], "{command}");
    }
}

#[test]
fn output_that_cannot_be_written_fails_the_command() {
    let world = World::new();
    world.track();
    let outcome = world.try_run("exec -- echo backup > /dev/full");
    assert_eq!(outcome.code, 125);
    assert_has(&outcome.stderr, "No space left");
}

#[test]
fn colours_hide_no_credential_and_old_output_makes_way() {
    let world = World::new();
    world.configure("[store]\nmax_size = \"20M\"");
    world.track();
    world.run(
        r#"exec -- sh -c 'jq -Cn "{password: (\"made\" + \"up\")}"; head -c 600K /dev/urandom | base64'"#,
    );
    assert!(world.json("step show 1")["output"].as_str().unwrap().starts_with("{\n  \"password\": ***\n"));
    world.run("exec -- sh -c 'head -c 600K /dev/urandom | base64'");
    assert_eq!(
        [1, 2].map(|step| world.json(&format!("step show {step}"))["output"].is_null()),
        [true, false]
    );
}
