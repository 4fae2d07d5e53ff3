//! Real agents in a terminal, whose commands go to the background, run out of time and are interrupted.

use belay_tests::{Terminal, World, eventually};
use serde_json::{Value, json};

use crate::fields;
use crate::real_agents::{KEY, MODEL, model, world};

/// `background` and `short` are the arguments that make the agent's shell tool behave so. `states` are the steps' then.
fn cut_short(world: &World, command: &str, [background, short]: [Value; 2], states: [&str; 3]) {
    let steps = json!([
        {"run": "cat ../go > late", "with": background},
        {"run": "touch slow; sleep 30", "with": short},
        {"run": "rm -r data; sleep 30", "with": {}},
    ]);
    world.sh("mkfifo ../go; $BELAY init -y");
    let _model = model(world, &steps);
    // Codex cannot name a directory that was entered before its mount namespace was.
    let line = format!("cd ~/project; exec {command}");
    let terminal = Terminal::run(world.command("sh").args(["-c", &line]), (140, 40), true);
    let listed = || fields(&world.json("step ls"), &["state", "exit_code"]);
    let describe = || format!("other steps than {:?} on\n{}", listed(), terminal.text());
    eventually(describe, || (!world.path("project/data").exists()).then_some(()));
    terminal.press("\x1b");
    let fits = |(found, wanted): (&String, &str)| {
        wanted.split(" or ").any(|state| *found == format!("{state} null"))
    };
    eventually(describe, || listed().iter().zip(states).all(fits).then_some(()));

    world.sh("echo more >> notes.txt");
    assert_eq!(world.json("undo -y")["command"], steps[2]["run"]);
    assert_eq!(world.sh("cat data/a notes.txt"), "kept\nmine\nmore\n");
    world.sh("echo result > ../go; until [ -s late ]; do sleep 0.05; done");
    world.run("undo --step 2 -y");
    assert_eq!(world.sh("ls; cat late"), "data\nlate\nnotes.txt\nold\nresult\n");
}

#[test]
fn claude_code() {
    let world = world();
    let state = json!({
        "hasCompletedOnboarding": true,
        "customApiKeyResponses": {"approved": [KEY[KEY.len() - 20..]]},
        "projects": {world.project().to_str().unwrap(): {"hasTrustDialogAccepted": true}},
    });
    world.write(".claude.json", state.to_string());
    let arguments = [json!({"run_in_background": true}), json!({"timeout": 1000})];
    cut_short(
        &world,
        "claude work --permission-mode default --allowedTools Bash",
        arguments,
        ["background", "background", "interrupted"],
    );
}

#[test]
fn codex() {
    let world = world();
    let config = format!(
        "model = 'scripted'\nmodel_provider = 'own'\nmodel_providers.own = {{ name = 'scripted', base_url = '{MODEL}/v1' }}
        projects.{:?}.trust_level = 'trusted'",
        world.project()
    );
    world.write(".codex/config.toml", config);
    // Esc ends a command that has only just begun, and leaves an older one running.
    let command = "codex --dangerously-bypass-hook-trust --dangerously-bypass-approvals-and-sandbox work";
    cut_short(
        &world,
        command,
        [0; 2].map(|_| json!({"yield_time_ms": 250})),
        ["background", "background", "background or interrupted"],
    );
}

#[test]
fn gemini_cli() {
    let world = world();
    let settings = json!({"security": {"auth": {"selectedType": "gemini-api-key"}}, "tools": {"shell": {"inactivityTimeout": 5}}});
    world.write(".gemini/settings.json", settings.to_string());
    let command = "gemini -m gemini-2.5-flash --yolo --skip-trust -i work";
    cut_short(
        &world,
        command,
        [json!({"is_background": true}), json!({})],
        ["background", "interrupted", "interrupted"],
    );
}
