//! Real agents from npm against a scripted model, in a network with no route out.
//!
//! `BELAY_UPDATE_FIXTURES=1` keeps what they send to their hooks in `fixtures/hooks`.

use std::path::Path;

use belay_tests::{Background, Outcome, Terminal, World, started};
use serde_json::{Value, json};

use crate::{assert_has, fields};

const MODEL: &str = "http://127.0.0.1:8701";
const KEY: &str = "sk-only-for-the-scripted-model-0123456789";

fn world() -> World {
    let mut world = World::new().with_agents().isolated();
    world.sh("mkdir data old; echo kept > data/a; echo kept > old/b; echo mine > notes.txt");
    ["ANTHROPIC_API_KEY", "GEMINI_API_KEY"].into_iter().for_each(|name| world.set(name, KEY));
    ["ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL"].into_iter().for_each(|name| world.set(name, MODEL));
    world.set("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1");
    world
}

/// Settings with a hook of the user's own, which keeps each event.
fn listening(events: &[&str]) -> Value {
    let group = json!([{"hooks": [{"type": "command", "command": "{ cat; echo; } >> ~/events.jsonl"}]}]);
    json!({"hooks": events.iter().map(|event| (event.to_string(), group.clone())).collect::<serde_json::Map<_, _>>()})
}

/// The agent edits a file and deletes a directory. That is undone with a note, and it tries again.
fn works_under_belay(world: &World, agent: &str, command: &str) {
    // Unattended, Codex itself refuses `rm -f`.
    let [old, data] =
        ["old", "data"].map(|name| format!("rm -r{} {name}", if agent == "codex" { "" } else { "f" }));
    let steps = json!([
        {"write": [world.path("project/app.py"), "print('new')\n"]},
        {"run": old},
        {"run": format!("{} undo -y --note 'old is still needed'", world.program().display())},
        {"run": old},
        {"run": data},
    ]);
    world.write("steps.json", steps.to_string());
    let script = ["-c", include_str!("scripts/model.py"), "8701", "../steps.json", "../heard.jsonl"];
    let _model = Background(started(world.command("python3").args(script)));
    let said = Outcome::of(world.command("timeout").args(["200", "sh", "-c", command])).succeeded(command);
    assert_has(&said, "All done.");
    assert_has(&world.read("heard.jsonl"), "old is still needed");
    assert_eq!(world.sh("ls"), "app.py\nnotes.txt\nold\n", "{}", world.read("heard.jsonl"));

    let run = world.json("run show project-run-1");
    assert_eq!(
        fields(&json!([run]), &["actor", "prompt", "last_message"]),
        [format!("{agent} tidy up All done.")]
    );
    assert_eq!(
        fields(&run["steps"], &["line", "destructive", "unanswered"]),
        ["Write app.py false false".to_owned(), format!("{old} true false"), format!("{data} true false")]
    );
    let mut dashboard = Terminal::open(world, &[], (140, 30));
    dashboard.see(&["▾", agent, "tidy up"]).see(&["@", &data, "−1"]);
    dashboard.press("/Write\r").see(&["+ print('new')"]).press("q");
    assert_eq!(dashboard.finish(), Some(0));

    world.sh("echo more >> notes.txt");
    assert_eq!(world.json("undo -y")["command"], data);
    assert_eq!(world.sh("cat data/a old/b notes.txt app.py"), "kept\nkept\nmine\nmore\nprint('new')\n");
    assert_eq!(world.json("log verify")["ok"], true);
    world.sh(&format!("! grep -ra {KEY} ../store"));

    if std::env::var_os("BELAY_UPDATE_FIXTURES").is_some() {
        let home = world.path("").display().to_string();
        let scratch = Path::new(&home).file_name().unwrap().to_str().unwrap();
        let events = world.read("events.jsonl").replace(world.program().to_str().unwrap(), "belay");
        let events = events.replace(&home, "/home/user/").replace(scratch, "user").replace("\n\n", "\n");
        std::fs::write(
            Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("fixtures/hooks/{agent}.jsonl")),
            events,
        )
        .unwrap();
    }
}

#[test]
fn codex_is_saved_before_each_step_told_of_an_undo_and_undone() {
    let world = world();
    let provider = format!("{{ name = 'scripted', base_url = '{MODEL}/v1' }}");
    world.write(
        ".codex/config.toml",
        format!("model = 'gpt-5.5'\nmodel_provider = 'own'\nmodel_providers.own = {provider}\n"),
    );
    let events = ["SessionStart", "UserPromptSubmit", "PreToolUse", "PostToolUse", "Stop"];
    world.write(".codex/hooks.json", listening(&events).to_string());
    let flags =
        "--skip-git-repo-check --dangerously-bypass-hook-trust --dangerously-bypass-approvals-and-sandbox";
    works_under_belay(
        &world,
        "codex",
        &format!("\"$BELAY\" agent run --folder . -- codex exec {flags} 'tidy up'"),
    );
}

#[test]
fn gemini_cli_is_saved_before_each_step_told_of_an_undo_and_undone() {
    let world = world();
    let mut settings = listening(&["SessionStart", "BeforeAgent", "BeforeTool", "AfterTool", "AfterAgent"]);
    settings["security"] = json!({"auth": {"selectedType": "gemini-api-key"}});
    world.write(".gemini/settings.json", settings.to_string());
    assert_eq!(fields(&world.json("init -y")["hooks"], &["agent"]), ["claude", "codex", "gemini"]);
    works_under_belay(&world, "gemini", "gemini -m gemini-2.5-flash --yolo --skip-trust -p 'tidy up'");
}

#[test]
fn claude_code_is_saved_before_each_step_told_of_an_undo_and_undone() {
    let world = world();
    let events =
        ["SessionStart", "UserPromptSubmit", "PreToolUse", "PostToolUse", "PostToolUseFailure", "Stop"];
    world.write(".claude/settings.json", listening(&events).to_string());
    works_under_belay(
        &world,
        "claude",
        "\"$BELAY\" agent run --folder . -- claude -p 'tidy up' --allowedTools Bash,Write",
    );
}
