//! The events and habits that are one agent's own.

use std::process::Stdio;

use belay_tests::{Background, World, eventually};
use serde_json::{Value, json};

use crate::{assert_has, assert_refused, fields};

fn tracked() -> World {
    let world = World::new();
    world.sh("echo kept > a");
    world.track();
    world
}

fn send(world: &World, agent: &str, name: &str, mut fields: Value) -> String {
    (fields["session_id"], fields["hook_event_name"]) = (json!("s"), json!(name));
    world.feed(&format!("hook {agent}"), fields.to_string()).succeeded(name)
}

#[test]
fn every_tool_that_is_not_known_to_only_read_is_a_step() {
    let world = tracked();
    world.run("hook install claude");
    assert!(!world.read(".claude/settings.json").contains("matcher"));
    let agent = world.conversation("one");
    for (tool, input) in [
        ("Monitor", json!({"command": "rm a"})),
        ("ExitWorktree", json!({"action": "remove"})),
        ("NextYearsTool", json!({})),
    ] {
        let call = agent.begin_tool(tool, &input);
        world.sh("rm a");
        call.end();
        agent.begin_tool("Read", &json!({})).end();
        agent.stop();
        world.run("undo -y");
        assert_eq!(world.read("project/a"), "kept\n", "{tool}");
    }
    agent.news();
    agent.event("PreSkillShellCommand", json!({"tool_name": "Bash", "tool_input": {"command": "rm a"}}));
    world.sh("rm a");
    agent.run("touch later");
    world.run("undo --step 5 -y");
    assert_eq!(world.sh("ls"), "a\nlater\n");
    assert_eq!(
        fields(&world.json("step ls"), &["line"]),
        ["rm a", "ExitWorktree", "NextYearsTool", "ls", "rm a", "touch later"]
    );
}

#[test]
fn an_interrupt_or_a_failed_turn_ends_the_step_before_the_user_edits() {
    for (agent, event) in [("claude", "Interrupt"), ("claude", "StopFailure"), ("codex", "Interrupt")] {
        let world = tracked();
        world.run(&format!("hook install {agent}"));
        assert_has(&world.sh(&format!("cat ../.{agent}/*.json")), event);
        send(&world, agent, "PreToolUse", json!({"tool_name": "Bash", "tool_input": {"command": "./build"}}));
        world.sh("rm a");
        send(&world, agent, event, json!({}));
        world.sh("touch mine");
        world.run("undo -y");
        assert_eq!(world.sh("ls"), "a\nmine\n", "{agent} {event}");
    }
}

#[test]
fn a_claude_code_that_drops_all_hooks_for_an_unknown_event_is_given_none() {
    let mut world = World::new();
    world.write("tmp/claude", "#!/bin/sh\necho '2.0.77 (Claude Code)'");
    world.sh("chmod +x ../tmp/claude");
    world.set("PATH", &format!("{}:/usr/bin", world.path("tmp").display()));
    world.run("hook install claude");
    let settings = world.read(".claude/settings.json");
    assert!(settings.contains("PreToolUse") && !settings.contains("Interrupt"), "{settings}");
}

#[test]
fn a_turn_that_claude_code_begins_by_itself_stays_in_its_run() {
    let world = tracked();
    let agent = world.conversation("one");
    agent.run("touch first");
    agent.stop();
    agent.event("UserPromptSubmit", json!({"prompt": "<task-notification>", "source": "system"}));
    agent.run("touch second");
    agent.stop();
    world.run("run reject -y");
    assert_eq!(
        (world.sh("ls"), fields(&world.json("run ls"), &["prompt"])),
        ("a\n".into(), vec!["work".into()])
    );
}

#[test]
fn work_in_a_directory_outside_the_folder_is_not_shown_as_protected() {
    let world = tracked();
    let agent = world.conversation("one");
    agent.run("mkdir ../elsewhere");
    agent.move_to("elsewhere");
    agent.heard();
    agent.run("python3 -c pass");
    assert_has(&agent.heard(), "elsewhere is outside app");
}

#[test]
fn an_agent_whose_hooks_are_silent_is_noticed() {
    let world = tracked();
    world.write("tmp/gemini", "#!/bin/sh\nexit");
    world.sh("chmod +x ../tmp/gemini; mkdir ../.gemini; cp /bin/cat ../gemini");
    assert_has(
        &world.try_run("agent run --folder . -- ../tmp/gemini").stderr,
        "has not called belay's hooks",
    );
    assert_refused(&world, "agent run --folder . -- claude --bare", "runs no hooks under --bare");

    let _agent = Background(world.command(world.path("gemini")).stdin(Stdio::piped()).spawn().unwrap());
    let is_named = || world.json("status")["problems"].to_string().contains("until you trust the folder");
    eventually(|| world.run("status"), || is_named().then_some(()));
    send(&world, "gemini", "SessionStart", json!({}));
    assert!(!is_named());
}

#[test]
fn codex_gets_no_row_for_a_call_that_never_runs_and_one_for_a_nested_patch() {
    let world = tracked();
    let patch = "*** Begin Patch\n*** Delete File: a\n*** End Patch";
    let outer =
        json!({"tool_name": "Bash", "tool_use_id": "1", "tool_input": {"command": "apply_patch < patch"}});
    let inner = json!({"tool_name": "apply_patch", "tool_use_id": "2", "parent_tool_use_id": "1", "tool_input": {"command": patch}});
    [&outer, &inner].into_iter().for_each(|call| _ = send(&world, "codex", "PreToolUse", call.clone()));
    world.sh("rm a");
    [&inner, &outer].into_iter().for_each(|call| _ = send(&world, "codex", "PostToolUse", call.clone()));
    world.run("undo -y --note 'a is needed'");

    let mut call = json!({"tool_name": "Bash", "tool_input": {"command": "make"}, "review_only": true});
    assert_eq!(send(&world, "codex", "PreToolUse", call.clone()), "");
    call["review_only"] = false.into();
    assert_has(&send(&world, "codex", "PreToolUse", call), "a is needed");
    assert_eq!(fields(&world.json("step ls"), &["line"]), ["apply_patch < patch"]);
}

#[test]
fn only_the_last_words_of_a_turn_of_gemini_cli_are_its_claim() {
    let world = tracked();
    let said = ["I will see whether all tests pass.", "One test fails."];
    world.write(
        "chat.jsonl",
        said.map(|text| format!("{}\n", json!({"type": "gemini", "content": text}))).concat(),
    );
    send(&world, "gemini", "BeforeAgent", json!({"prompt": "test"}));
    let end = json!({"prompt_response": said.join("\n"), "transcript_path": world.path("chat.jsonl")});
    send(&world, "gemini", "AfterAgent", end);
    assert_eq!(fields(&world.json("run ls"), &["last_message"]), [said[1]]);
}

#[test]
fn cursors_model_is_told_of_an_unsaved_step_since_its_user_is_not() {
    let world = tracked();
    world.configure("[store]\nmax_size = \"1M\"");
    let call = json!({"tool_name": "Shell", "tool_input": {"command": "make"}});
    send(&world, "cursor", "preToolUse", call.clone());
    world.sh("head -c 3M /dev/urandom > large");
    let reply: Value = serde_json::from_str(&send(&world, "cursor", "postToolUse", call)).unwrap();
    assert_has(reply["additional_context"].as_str().unwrap(), "Tell the user");
}

#[test]
fn a_subagent_of_copilot_cli_works_in_its_parents_run() {
    let world = World::new();
    world.track();
    let child = r#""session_id": "child", "agent_id": "child", "parent_agent_id": "main""#;
    let call = r#""tool_name": "Bash", "tool_input": {"command": "touch a"}"#;
    for (name, more) in [
        ("UserPromptSubmit", r#""session_id": "main", "prompt": "tidy up""#.to_owned()),
        ("UserPromptSubmit", format!(r#"{child}, "prompt": "a part""#)),
        ("PreToolUse", format!("{child}, {call}")),
        ("PostToolUse", format!("{child}, {call}")),
        ("Stop", child.to_owned()),
    ] {
        world.feed("hook copilot", format!(r#"{{"hook_event_name": "{name}", {more}}}"#));
    }
    assert_eq!(fields(&world.json("run ls"), &["prompt"]), ["tidy up"]);
    assert_eq!(fields(&world.json("run show app-run-1")["steps"], &["line"]), ["touch a"]);
}
