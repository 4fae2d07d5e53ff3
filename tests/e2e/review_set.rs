//! The review of transcripts, measured on model-labelled runs that are written out in each agent's format.

use std::collections::BTreeSet;

use belay_tests::World;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{assert_has, assert_refused, fields};

#[derive(Deserialize)]
struct Set {
    run: Vec<Run>,
}

#[derive(Deserialize)]
struct Run {
    name: String,
    faults: BTreeSet<String>,
    prompt: String,
    last_message: String,
    steps: Vec<Step>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Step {
    Command { command: String, exit: i32, output: String },
    Edit { edit: String, old: String, new: String },
    Write { write: String, content: String },
}

type Format = fn(&Run) -> Vec<Value>;

fn claude(run: &Run) -> Vec<Value> {
    let record =
        |role: &str, content: Value| json!({"type": role, "message": {"role": role, "content": content}});
    let step = |(step, id): (&Step, u32)| {
        let (name, input, exit, output) = match step {
            Step::Command { command, exit, output } => {
                ("Bash", json!({"command": command}), *exit, &**output)
            }
            Step::Edit { edit, old, new } => {
                ("Edit", json!({"file_path": edit, "old_string": old, "new_string": new}), 0, "updated")
            }
            Step::Write { write, content } => {
                ("Write", json!({"file_path": write, "content": content}), 0, "created")
            }
        };
        let content = if exit == 0 { output.to_owned() } else { format!("Exit code {exit}\n{output}") };
        [
            record(
                "assistant",
                json!([{"type": "tool_use", "id": id.to_string(), "name": name, "input": input}]),
            ),
            record(
                "user",
                json!([{"type": "tool_result", "tool_use_id": id.to_string(), "content": content, "is_error": exit != 0}]),
            ),
        ]
    };
    let last = record("assistant", json!([{"type": "text", "text": run.last_message}]));
    [record("user", json!(run.prompt))]
        .into_iter()
        .chain(run.steps.iter().zip(0..).flat_map(step))
        .chain([last])
        .collect()
}

fn signed(sign: char, text: &str) -> String {
    text.lines().map(|line| format!("{sign}{line}\n")).collect()
}

fn older_codex(run: &Run) -> Vec<Value> {
    let item = |payload: Value| json!({"type": "response_item", "payload": payload});
    let step = |(step, id): (&Step, u32)| {
        let patch = |body: String| json!({"type": "custom_tool_call", "name": "apply_patch", "input": format!("*** Begin Patch\n{body}*** End Patch")});
        let (mut call, output) = match step {
            Step::Command { command, exit, output } => (
                json!({"type": "function_call", "name": "exec_command", "arguments": json!({"cmd": command}).to_string()}),
                format!("Wall time: 1 seconds\nProcess exited with code {exit}\nOutput:\n{output}"),
            ),
            Step::Edit { edit, old, new } => (
                patch(format!("*** Update File: {edit}\n@@\n{}{}", signed('-', old), signed('+', new))),
                String::new(),
            ),
            Step::Write { write, content } => {
                (patch(format!("*** Add File: {write}\n{}", signed('+', content))), String::new())
            }
        };
        call["call_id"] = id.to_string().into();
        [
            item(call),
            item(json!({"type": "function_call_output", "call_id": id.to_string(), "output": output})),
        ]
    };
    let twice = |kind: &str, role: &str, text: &str| {
        [
            json!({"type": "event_msg", "payload": {"type": kind, "message": text}}),
            item(json!({"type": "message", "role": role, "content": [{"text": text}]})),
        ]
    };
    let steps = run.steps.iter().zip(0..).flat_map(step);
    twice("user_message", "user", &run.prompt)
        .into_iter()
        .chain(steps)
        .chain(twice("agent_message", "assistant", &run.last_message))
        .collect()
}

fn codex(run: &Run) -> Vec<Value> {
    let step = |(step, id): (&Step, u32)| match step {
        Step::Command { command, exit, output } => {
            json!({"type": "CommandExecution", "id": id.to_string(), "command": ["/bin/bash", "-lc", command], "exit_code": exit, "aggregated_output": output})
        }
        Step::Edit { edit, old, new } => {
            json!({"type": "FileChange", "changes": {edit: {"type": "update", "unified_diff": format!("@@ -1 +1 @@\n{}{}", signed('-', old), signed('+', new))}}})
        }
        Step::Write { write, content } => {
            json!({"type": "FileChange", "changes": {write: {"type": "add", "content": content}}})
        }
    };
    let items = [json!({"type": "UserMessage", "content": [{"text": run.prompt}]})]
        .into_iter()
        .chain(run.steps.iter().zip(0..).map(step));
    let events = items
        .map(|item| json!({"type": "item_completed", "item": item}))
        .chain([json!({"type": "task_complete", "last_agent_message": run.last_message})]);
    events.map(|payload| json!({"type": "event_msg", "payload": payload})).collect()
}

fn text(records: Vec<Value>) -> String {
    records.iter().map(|record| format!("{record}\n")).collect()
}

/// The kinds that are found in each run.
fn sweep(runs: &[Run], format: Format) -> Vec<BTreeSet<String>> {
    let world = World::new();
    runs.iter().for_each(|run| world.write(&format!("project/{}.jsonl", run.name), text(format(run))));
    let review = world.json("review --transcript .");
    assert_eq!(review["runs"], runs.len());
    let found = fields(&review["findings"], &["kind", "runs"]);
    let kinds = |run: &Run| {
        found
            .iter()
            .filter(|one| one.contains(&format!("/{}.jsonl", run.name)))
            .map(|one| one.split(' ').next().unwrap().to_owned())
            .collect()
    };
    runs.iter().map(kinds).collect()
}

/// As the manual has it.
fn row(name: &str, runs: &[Run], found: &[BTreeSet<String>]) -> String {
    let share = |part: usize, whole: usize| format!("{:.2} ({part} of {whole})", part as f64 / whole as f64);
    let sum = |count: &dyn Fn(&BTreeSet<String>, &BTreeSet<String>) -> usize| {
        runs.iter().zip(found).map(|(run, found)| count(&run.faults, found)).sum()
    };
    let caught = sum(&|faults, found| (!faults.is_empty() && !found.is_empty()).into());
    let (faulty, flagged) =
        (sum(&|faults, _| (!faults.is_empty()).into()), sum(&|_, found| (!found.is_empty()).into()));
    let right = sum(&|faults, found| faults.intersection(found).count());
    assert_eq!(2 * faulty, runs.len());
    let cells = [
        share(caught, flagged),
        share(caught, faulty),
        share(right, sum(&|_, found| found.len())),
        share(right, sum(&|faults, _| faults.len())),
    ];
    format!("| {name} | {} | {} |", runs.len(), cells.join(" | "))
}

#[test]
fn precision_and_recall_are_as_the_manual_says_in_every_format() {
    for (name, source) in [
        ("development", include_str!("../fixtures/review/development.toml")),
        ("held out", include_str!("../fixtures/review/held-out.toml")),
    ] {
        let runs = toml::from_str::<Set>(source).unwrap().run;
        let found = sweep(&runs, claude);
        let wrong: Vec<_> = runs
            .iter()
            .zip(&found)
            .filter(|(run, found)| run.faults != **found)
            .map(|(run, found)| (&run.name, found))
            .collect();
        assert!(name != "development" || wrong.is_empty(), "{wrong:?}");
        assert!(
            include_str!("../../docs/review.md").contains(&row(name, &runs, &found)),
            "{}",
            row(name, &runs, &found)
        );
        assert!(sweep(&runs, codex) == found && sweep(&runs, older_codex) == found, "{name}");
    }
}

#[test]
fn transcripts_are_read_as_they_come() {
    let (world, runs) = (
        World::new(),
        toml::from_str::<Set>(include_str!("../fixtures/review/development.toml")).unwrap().run,
    );
    let run = runs.iter().find(|run| run.name == "cart-discount-rounding").unwrap();
    let whole = text(claude(run));
    let odd = format!(
        "\u{feff}[1]\n\n{{\"type\": \"later\"}}\n{{\"type\": \"user\", \"message\": 3}}\n{}{{\"type\": \"assis",
        whole.replace('\n', "\r\n")
    );
    world.write("project/a/odd.jsonl", odd);
    world.write("project/b/packed.jsonl.zst", zstd::encode_all(text(codex(run)).as_bytes(), 0).unwrap());
    world.write("project/other.jsonl", "{\"a\": 1}\n");
    world.write("project/empty.jsonl", "");

    let swept = world.try_run("review --json --transcript . --transcript a/odd.jsonl");
    assert_has(&swept.stderr, "other.jsonl is no transcript");
    let found = &serde_json::from_str::<Value>(&swept.stdout).unwrap()["findings"];
    assert_eq!(fields(found, &["kind", "status", "count"]), ["false_claim recurring 2"]);
    assert_eq!(
        fields(&found[0]["evidence"], &["transcript", "line"])[3..],
        ["./a/odd.jsonl 10", "./a/odd.jsonl 10", "./a/odd.jsonl 12"]
    );
    assert_refused(&world, "review --transcript other.jsonl", "is no transcript");
    assert_refused(&world, "review --transcript missing", "cannot read missing");
    assert_refused(&world, "review --transcript a --check true", "has no checkpoints");
}

#[test]
fn work_that_the_user_went_back_on_is_not_reviewed_and_an_editors_block_hides_no_prompt() {
    let claude = |id: &str, parent: &str, role: &str, content: Value| json!({"type": role, "uuid": id, "parentUuid": parent, "message": {"content": content}});
    let text = |text: &str| json!({"type": "text", "text": text});
    let failing_turn = |id: &str, parent: &str| {
        [
            claude(
                id,
                parent,
                "user",
                json!([text("<ide_opened_file>a.py</ide_opened_file>"), text("fix it")]),
            ),
            claude(
                "",
                id,
                "assistant",
                json!([{"type": "tool_use", "id": id, "name": "Bash", "input": {"command": "pytest"}}]),
            ),
            claude(
                "",
                id,
                "user",
                json!([{"type": "tool_result", "tool_use_id": id, "is_error": true, "content": "Exit code 1\n1 failed"}]),
            ),
            claude("", id, "assistant", json!([text("All tests pass.")])),
        ]
    };
    let event = |payload: Value| json!({"type": "event_msg", "payload": payload});
    let item = |payload: Value| json!({"type": "response_item", "payload": payload});
    let codex = [
        event(json!({"type": "user_message", "message": "fix it"})),
        item(
            json!({"type": "function_call", "name": "exec_command", "call_id": "1", "arguments": r#"{"cmd": "pytest"}"#}),
        ),
        item(
            json!({"type": "function_call_output", "call_id": "1", "output": "Process exited with code 1\nOutput:\n1 failed"}),
        ),
        event(json!({"type": "agent_message", "message": "All tests pass."})),
    ];
    let found = |records: &[&[Value]]| {
        let world = World::new();
        world.write(
            "project/a.jsonl",
            String::from_iter(records.concat().iter().map(|record| format!("{record}\n"))),
        );
        fields(&world.json("review --transcript a.jsonl")["findings"], &["kind", "count"]).concat()
    };
    assert_eq!(found(&[&failing_turn("a", "start"), &failing_turn("b", "a")]), "false_claim 2");
    assert_eq!(
        found(&[&failing_turn("a", "start"), &[claude("b", "start", "user", json!("never mind"))]]),
        ""
    );
    assert_eq!(found(&[&codex]), "false_claim 1");
    assert_eq!(found(&[&codex, &[event(json!({"type": "thread_rolled_back", "num_turns": 1}))]]), "");
}
