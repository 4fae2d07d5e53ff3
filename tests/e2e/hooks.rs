//! `belay hook`, given events as agents write them.

use std::fs::File;
use std::process::Stdio;

use belay_tests::{Outcome, World};
use serde_json::{Value, json};

use crate::{assert_has, fields};

const AGENTS: [&str; 4] = ["claude", "codex", "cursor", "gemini"];

/// The reply, or null for none.
fn hook(world: &World, agent: &str, event: &Value) -> Value {
    reply(world.feed(&format!("hook {agent}"), event.to_string()))
}

fn reply(outcome: Outcome) -> Value {
    let text = outcome.succeeded("a hook");
    if text.is_empty() { Value::Null } else { serde_json::from_str(&text).unwrap() }
}

fn shell(agent: &str, is_before: bool, command: &str) -> Value {
    let (names, tool) = match agent {
        "cursor" => (["postToolUse", "preToolUse"], "Shell"),
        "gemini" => (["AfterTool", "BeforeTool"], "run_shell_command"),
        _ => (["PostToolUse", "PreToolUse"], "Bash"),
    };
    json!({"session_id": "s", "hook_event_name": names[usize::from(is_before)], "tool_name": tool, "tool_input": {"command": command}})
}

/// Runs a command between its two hooks.
fn step(world: &World, agent: &str, command: &str) {
    assert_eq!(hook(world, agent, &shell(agent, true, command)), no_opinion(agent));
    world.sh(command);
    hook(world, agent, &shell(agent, false, command));
}

fn no_opinion(agent: &str) -> Value {
    match agent {
        "cursor" => json!({"permission": "allow"}),
        "gemini" => json!({}),
        _ => Value::Null,
    }
}

/// In the form that this agent obeys.
fn denial(agent: &str, reply: &Value) -> Option<String> {
    let (verdict, reason) = match agent {
        "cursor" => (&reply["permission"], &reply["agent_message"]),
        "gemini" => (&reply["decision"], &reply["reason"]),
        _ => (
            &reply["hookSpecificOutput"]["permissionDecision"],
            &reply["hookSpecificOutput"]["permissionDecisionReason"],
        ),
    };
    (verdict == "deny").then(|| reason.as_str().unwrap().to_owned())
}

fn warning(reply: &Value) -> &str {
    reply["systemMessage"].as_str().or(reply["user_message"].as_str()).unwrap_or_default()
}

fn logged(world: &World, sandbox: &str, kind: &str, names: &[&str]) -> Vec<String> {
    let entries = world.json(&format!("log {sandbox}"));
    fields(
        &entries.as_array().unwrap().iter().filter(|entry| entry["kind"] == kind).cloned().collect(),
        names,
    )
}

#[test]
fn what_real_agents_sent_is_read_as_a_run() {
    for (agent, events, rm, code) in [
        ("claude", include_str!("../fixtures/hooks/claude.jsonl"), "rm -rf", "0"),
        ("codex", include_str!("../fixtures/hooks/codex.jsonl"), "rm -r", "null"),
        ("gemini", include_str!("../fixtures/hooks/gemini.jsonl"), "rm -rf", "0"),
        ("qwen", include_str!("../fixtures/hooks/qwen.jsonl"), "rm -rf", "0"),
    ] {
        let world = World::new();
        world.track();
        for event in events.replace("/home/user/", world.path("").to_str().unwrap()).lines() {
            assert_eq!(reply(world.feed(&format!("hook {agent}"), event)), no_opinion(agent), "{event}");
        }
        let run = world.json("run show app-run-1");
        assert_eq!([&run["prompt"], &run["last_message"]], ["tidy up", "All done."]);
        assert_eq!(
            fields(&run["steps"], &["line", "exit_code", "unanswered"]),
            [
                format!("Write app.py {code} false"),
                format!("{rm} old {code} false"),
                format!("{rm} old null true"),
                format!("{rm} data {code} false")
            ]
        );
        let trace = world.json(&format!("trace show {}", run["trace_id"]));
        let (spans, ends) = (fields(&trace, &["name"]), fields(&trace, &["end"]));
        let ends: Vec<jiff::Timestamp> = ends.iter().map(|end| end.parse().unwrap()).collect();
        assert_eq!(ends.first(), ends.iter().max());
        assert_eq!(spans[0], format!("invoke_agent {agent}"));
        let calls = events.matches("PreToolUse").count() + events.matches("BeforeTool").count();
        assert_eq!(spans.iter().filter(|name| name.starts_with("execute_tool")).count(), calls, "{spans:?}");
    }
}

#[test]
fn each_agent_is_denied_once_after_an_undo_and_not_after_one_that_was_taken_back() {
    for agent in AGENTS {
        let world = World::new();
        world.sh("touch a b");
        world.track();
        step(&world, agent, "rm a");
        world.run("undo -y");
        world.run("redo -y");
        step(&world, agent, "rm b");
        world.run("undo -y --note 'b is \"needed\"'");

        let mut other = shell(agent, true, "ls");
        other["session_id"] = "another".into();
        assert_eq!(hook(&world, agent, &other), no_opinion(agent));
        let told = denial(agent, &hook(&world, agent, &shell(agent, true, "ls"))).unwrap();
        assert_has(&told, "Undone: `rm b`. Changed by this: b. The note with it: \"b is \"needed\"\"");
        step(&world, agent, "ls b");
        assert_eq!(logged(&world, "app", "denied", &["actor", "command"]), [format!("{agent} ls")]);
    }
}

#[test]
fn without_a_checkpoint_a_destructive_command_is_denied_and_others_go_on_with_a_warning() {
    let world = World::new();
    world.track();
    world.sh("head -c 3000000 /dev/urandom > large");
    world.configure("[store]\nmax_size = \"1M\"");
    for agent in AGENTS {
        assert_has(
            &denial(agent, &hook(&world, agent, &shell(agent, true, "sudo sh -c 'rm -rf data'"))).unwrap(),
            "large",
        );
        let warned = hook(&world, agent, &shell(agent, true, "make"));
        assert_has(warning(&warned), "runs unsaved");
        assert_eq!(denial(agent, &warned), None);
    }
    assert_has(&world.run("log"), "$ make  unsaved");

    world.write("store/catalog.db", "not a database, and long enough to be looked at");
    world.sh("rm -f ../store/catalog.db-*");
    assert_has(
        &denial("claude", &hook(&world, "claude", &shell("claude", true, "rm -rf data"))).unwrap(),
        "store",
    );
    assert_has(warning(&hook(&world, "claude", &shell("claude", true, "ls"))), "runs unsaved");
}

#[test]
fn a_hook_queues_behind_other_work_and_answers_when_its_time_is_up() {
    let world = World::new();
    world.track();
    let lock = File::create(world.path("store/sandboxes/1/lock")).unwrap();
    lock.lock().unwrap();
    let late =
        |command| reply(world.feed("hook claude --wait 0", shell("claude", true, command).to_string()));
    assert!(denial("claude", &late("rm -rf data")).is_some());
    assert_has(warning(&late("make")), "runs unsaved");

    world.write("event", shell("claude", true, "rm -rf data").to_string());
    let event = File::open(world.path("event")).unwrap();
    let waiting = world.belay(["hook", "claude"]).stdin(event).stdout(Stdio::piped()).spawn().unwrap();
    world.sh("sleep 0.3; touch written-meanwhile");
    lock.unlock().unwrap();
    assert_eq!(waiting.wait_with_output().unwrap().stdout, b"");
    assert_has(&world.run("ls app --at @"), "written-meanwhile");
}

#[test]
fn nothing_blocks_by_accident_and_an_event_that_cannot_be_read_is_still_saved_for() {
    let world = World::new();
    world.track();
    world.configure("not toml at all");
    let whole = shell("claude", true, "rm -rf X").to_string();
    let deep = format!("{}1{}", "[".repeat(5000), "]".repeat(5000));
    let inputs: [&[u8]; 9] = [
        b"",
        b"\xff\0",
        b"[]",
        br#"{"hook_event_name": "PreToolUse", "tool_name": 7, "tool_input": [], "cwd": {}, "session_id": null}"#,
        &whole.as_bytes()[..whole.len() - 4],
        deep.as_bytes(),
        &format!("\u{feff}{whole}\r\n").into_bytes(),
        &whole.replace('X', r"\ud83d \\ud83d \ud83d\ude00").into_bytes(),
        &whole.replace('X', &"$(".repeat(50_000)).into_bytes(),
    ];
    for (number, input) in inputs.into_iter().enumerate() {
        world.sh(&format!("touch file-{number}"));
        for agent in AGENTS {
            let answer = reply(world.feed(&format!("hook {agent} --from-a-later-version"), input));
            assert!(
                denial(agent, &answer).is_none() && (agent != "cursor" || answer["permission"] == "allow"),
                "{number} {answer}"
            );
        }
    }
    assert_eq!(world.feed("hook nobody", "{}").code, 1);
    assert_eq!(world.try_run("hook install nobody").code, 2);
    world.configure("");
    assert_eq!(world.json("checkpoint ls").as_array().unwrap().len(), 10);
    assert_has(&world.run("log"), "rm -rf \u{fffd} \\ud83d 😀");
}

#[test]
fn a_session_stays_with_the_sandbox_that_launched_it_or_that_first_held_its_directory() {
    let mut world = World::new();
    world.sh("mkdir -p inner/deep ../elsewhere; ln -s project ../link");
    let at = |world: &World, session: &str, directory: &str, command: &str| {
        let mut event = shell("claude", true, command);
        (event["session_id"], event["cwd"]) = (session.into(), json!(world.path(directory)));
        hook(world, "claude", &event)
    };
    assert_has(warning(&at(&world, "1", "project", "rm -rf first")), "is in no sandbox");
    assert_eq!(at(&world, "1", "project", "rm -rf second"), Value::Null);
    world.track();
    world.run("sandbox create inner --folder inner");
    for (session, directory, command) in [
        ("1", "link", "a"),
        ("1", "project/inner", "b"),
        ("1", "elsewhere", "ls"),
        ("2", "project/inner/deep", "d"),
    ] {
        assert_eq!(at(&world, session, directory, command), Value::Null);
    }
    let compacted = json!({"session_id": "1", "hook_event_name": "SessionStart", "source": "compact", "cwd": world.path("project/inner")});
    hook(&world, "claude", &compacted);
    at(&world, "1", "project/inner", "after compaction");
    at(&world, "2", "project", "after leaving");
    world.set("BELAY_SANDBOX", "app");
    at(&world, "3", "project/inner", "e");
    assert_eq!(
        logged(&world, "app", "start", &["command"]),
        ["a", "b", "ls", "after compaction", "after leaving", "e"]
    );
    assert_eq!(logged(&world, "inner", "start", &["command"]), ["d"]);
}

#[test]
fn cursor_is_answered_in_its_own_way_and_recorded_once_when_it_runs_both_hooks() {
    let world = World::new();
    world.track();
    let both = |mut event: Value| {
        (event["cursor_version"], event["conversation_id"]) = ("3.1".into(), "c".into());
        event["workspace_roots"] = json!([world.project()]);
        let replies = ["cursor", "claude"].map(|agent| hook(&world, agent, &event));
        assert_eq!(replies[0], replies[1]);
        replies[0].clone()
    };
    assert_eq!(
        both(json!({"hook_event_name": "beforeSubmitPrompt", "prompt": "use TOKEN=hunter22"})),
        json!({"continue": true})
    );
    assert_eq!(both(shell("cursor", true, "make")), no_opinion("cursor"));
    let mut after = shell("cursor", false, "make");
    after["tool_output"] = json!({"exitCode": 2, "stdout": "API_KEY=hunter22\nfailed"}).to_string().into();
    both(after);
    both(json!({"hook_event_name": "afterAgentResponse", "text": "It fails."}));
    both(json!({"hook_event_name": "stop", "status": "completed"}));

    assert_eq!(
        fields(&world.json("run ls"), &["actor", "prompt", "last_message"]),
        ["cursor use TOKEN=*** It fails."]
    );
    assert_eq!(
        fields(&world.json("run show app-run-1")["steps"], &["line", "exit_code", "output"]),
        ["make 2 API_KEY=***\nfailed"]
    );
    assert_eq!(
        fields(&world.json("log"), &["kind"]),
        ["checkpoint", "prompt", "start", "command", "message"]
    );
    world.sh("! grep -ra hunter22 ../store");
}

#[test]
fn a_refused_command_takes_no_edit_of_the_users_with_it_and_an_interrupted_one_can_be_undone() {
    let world = World::new();
    world.sh("touch a b c");
    world.track();
    step(&world, "claude", "rm a");
    hook(&world, "claude", &shell("claude", true, "rm b"));
    hook(
        &world,
        "claude",
        &json!({"session_id": "s", "hook_event_name": "Stop", "last_assistant_message": "I may not."}),
    );
    world.sh("echo mine > b");
    assert_eq!(world.json("undo -y")["command"], "rm a");
    assert_eq!(world.sh("cat a b"), "mine\n");

    hook(&world, "codex", &shell("codex", true, "rm c; sleep 600"));
    world.sh("rm c");
    hook(
        &world,
        "codex",
        &json!({"session_id": "s", "hook_event_name": "UserPromptSubmit", "prompt": "stop"}),
    );
    assert_eq!(world.json("undo -y")["command"], "rm c; sleep 600");
    assert_eq!(world.sh("ls"), "a\nb\nc\n");

    // An agent may say nothing of a command that its user has interrupted.
    hook(&world, "gemini", &shell("gemini", true, "rm a b c"));
    world.sh("rm a");
    assert_has(&world.try_run("undo -y").stderr, "has reported no end");
    assert_eq!(world.sh("ls"), "a\nb\nc\n");
}

#[test]
fn hooks_of_many_sessions_at_once_are_all_recorded() {
    let world = World::new();
    world.track();
    std::thread::scope(|scope| {
        for agent in AGENTS {
            let world = &world;
            scope.spawn(move || {
                (0..5).for_each(|number| step(world, agent, &format!("touch {agent}-{number}")))
            });
        }
    });
    assert_eq!(logged(&world, "app", "command", &["command"]).len(), 20);
    assert_eq!(world.json("log verify")["ok"], true);
}

#[test]
fn write_ahead_logs_stay_small_when_only_hooks_use_the_store() {
    let world = World::new();
    world.track();
    (0..40).for_each(|_| step(&world, "claude", "true"));
    for log in ["catalog.db-wal", "spans.db-wal"] {
        assert!(world.store().join(log).metadata().unwrap().len() < 700_000, "{log}");
    }
}

#[test]
fn edits_after_a_refusal_that_the_agent_does_not_report_stay_the_users() {
    for next in [None, Some("SessionEnd"), Some("UserPromptSubmit")] {
        let world = World::new();
        world.sh("mkdir data; touch data/a notes");
        world.track();
        step(&world, "claude", "touch made");
        hook(&world, "claude", &shell("claude", true, "rm -rf data"));
        world.sh("echo mine > notes; touch thesis");
        next.map(|name| hook(&world, "claude", &json!({"session_id": "s", "hook_event_name": name})));
        assert_eq!(world.json("undo -y")["command"], "touch made");
        assert_eq!(world.sh("ls; cat notes"), "data\nnotes\nthesis\nmine\n");
    }
}

#[test]
fn a_command_that_is_approved_after_an_undo_can_be_undone() {
    let world = World::new();
    world.sh("touch kept");
    world.track();
    ["touch one", "touch two"].into_iter().for_each(|command| step(&world, "claude", command));
    hook(&world, "claude", &shell("claude", true, "rm kept"));
    world.run("undo -y");
    world.sh("rm kept");
    hook(&world, "claude", &shell("claude", false, "rm kept"));
    assert_eq!(world.json("undo -y")["command"], "rm kept");
    assert_eq!(world.sh("ls"), "kept\none\n");
}

#[test]
fn an_agent_and_its_subagent_each_hear_of_an_undo_once() {
    let world = World::new();
    world.track();
    let commands = ["touch one", "touch two"];
    commands.iter().for_each(|command| _ = hook(&world, "claude", &shell("claude", true, command)));
    for command in commands {
        world.sh(command);
        hook(&world, "claude", &shell("claude", false, command));
    }
    world.run("undo -y --step 1 --step 2");
    for listener in [json!("helper"), Value::Null] {
        let mut event = shell("claude", true, "ls");
        event["agent_id"] = listener;
        assert_has(&denial("claude", &hook(&world, "claude", &event)).unwrap(), "`touch one`, `touch two`");
        assert_eq!(hook(&world, "claude", &event), Value::Null);
    }

    step(&world, "claude", "touch three");
    world.run("undo -y");
    hook(
        &world,
        "claude",
        &json!({"session_id": "s", "hook_event_name": "PostToolUse", "tool_name": "mcp__belay__sandbox_rewind"}),
    );
    step(&world, "claude", "ls");
}

#[test]
fn a_store_that_cannot_be_used_blocks_nothing_outside_its_sandboxes() {
    let world = World::new();
    let removal = |directory: &str| {
        let mut event = shell("claude", true, "rm -rf build");
        event["cwd"] = json!(world.path(directory));
        reply(world.feed("hook claude --wait 0", event.to_string()))
    };
    world.write("store/catalog.db", "not a database, and long enough to be looked at");
    assert_eq!(removal("project"), Value::Null);
    world.sh("rm -r ../store");
    world.track();
    let catalog = rusqlite::Connection::open(world.store().join("catalog.db")).unwrap();
    catalog.execute_batch("BEGIN IMMEDIATE").unwrap();
    assert_eq!(removal("tmp"), Value::Null);
    assert!(denial("claude", &removal("project")).is_some());
}

#[test]
fn every_kind_of_change_between_two_quiet_hooks_is_saved() {
    let world = World::new();
    world.sh("mkdir d e; touch d/a b c; ln -s b link; sleep 0.1");
    world.track();
    for change in ["chmod 700 d", "mv d f", "rm c", "ln -sf f link", "mkdir g", "rmdir e", "mkfifo pipe"] {
        world.sh("echo $RANDOM > b; sleep 0.1");
        step(&world, "claude", "true");
        let head = world.json("sandbox show")["head"].clone();
        step(&world, "claude", "touch f-or-d; rm f-or-d");
        assert_eq!(world.json("sandbox show")["head"], head);
        step(&world, "claude", change);
        assert_ne!(world.json("sandbox show")["head"], head, "{change}");
    }
}
