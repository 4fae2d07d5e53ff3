//! Real agents from npm against a scripted model, in a network with no route out.
//!
//! `BELAY_UPDATE_FIXTURES=1` keeps what they send to their hooks in `fixtures/hooks`.

use std::path::Path;

use belay_tests::{Background, Outcome, Terminal, World, started};
use serde_json::{Value, json};

use crate::{assert_has, fields};

pub(crate) const MODEL: &str = "http://127.0.0.1:8701";
pub(crate) const KEY: &str = "sk-only-for-the-scripted-model-0123456789";

pub(crate) fn world() -> World {
    let mut world = World::new().with_agents().isolated();
    world.sh("mkdir data old; echo kept > data/a; echo kept > old/b; echo mine > notes.txt");
    ["ANTHROPIC_API_KEY", "GEMINI_API_KEY"].into_iter().for_each(|name| world.set(name, KEY));
    ["ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL"].into_iter().for_each(|name| world.set(name, MODEL));
    world.set("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1");
    world
}

/// Serves `steps` at [`MODEL`].
pub(crate) fn model(world: &World, steps: &Value) -> Background {
    world.write("steps.json", steps.to_string());
    let script = ["-c", include_str!("scripts/model.py"), "8701", "../steps.json", "../heard.jsonl"];
    Background(started(world.command("python3").args(script)))
}

/// Settings with a hook of the user's own, which keeps each event.
fn listening(events: &[&str]) -> Value {
    let group = json!([{"hooks": [{"type": "command", "command": "{ cat; echo; } >> ~/events.jsonl"}]}]);
    json!({"hooks": events.iter().map(|event| (event.to_string(), group.clone())).collect::<serde_json::Map<_, _>>()})
}

/// The agent edits a file, gets a comment on it, and deletes a directory. That is undone with a note, and it tries again.
fn works_under_belay(world: &World, agent: &str, command: &str) {
    // Unattended, Codex itself refuses `rm -f`.
    let [old, data] =
        ["old", "data"].map(|name| format!("rm -r{} {name}", if agent == "codex" { "" } else { "f" }));
    let steps = json!([
        {"write": [world.path("project/app.py"), "print('new')\n"]},
        {"run": format!("{} comment app.py:1 'say hello instead'", world.program().display())},
        {"run": old},
        {"run": format!("{} undo -y --note 'old is still needed'", world.program().display())},
        {"run": old},
        {"run": data},
    ]);
    let _model = model(world, &steps);
    let said = Outcome::of(world.command("timeout").args(["200", "sh", "-c", command])).succeeded(command);
    assert_has(&said, "All done.");
    assert_has(&world.read("heard.jsonl"), "old is still needed");
    assert_has(&world.read("heard.jsonl.last"), r"app.py:1\n| print('new')\nsay hello instead");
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

    // opencode has no hooks, and Copilot CLI's events cannot be replayed without its transcript.
    if std::env::var_os("BELAY_UPDATE_FIXTURES").is_some() && !["opencode", "copilot"].contains(&agent) {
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
    assert_eq!(
        fields(&world.json("init -y")["hooks"], &["agent"]),
        ["claude", "codex", "copilot", "gemini", "opencode", "qwen"]
    );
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

#[test]
fn copilot_cli_is_saved_before_each_step_told_of_an_undo_and_undone() {
    let mut world = world();
    world.set("COPILOT_PROVIDER_BASE_URL", &format!("{MODEL}/v1"));
    [("COPILOT_MODEL", "own"), ("COPILOT_OFFLINE", "true")]
        .iter()
        .for_each(|(name, value)| world.set(name, value));

    // It runs these too, so each event arrives twice.
    world.run("hook install claude --project .");
    let command = "\"$BELAY\" agent run --folder . -- copilot --allow-all --trust-folder -p 'tidy up'";
    works_under_belay(&world, "copilot", command);
    assert_has(&world.read("heard.jsonl.last"), "belay-sandbox_rewind");
}

#[test]
fn qwen_code_is_saved_before_each_step_told_of_an_undo_and_undone() {
    let mut world = world();
    world.set("OPENAI_BASE_URL", &format!("{MODEL}/v1"));
    [("OPENAI_MODEL", "own"), ("OPENAI_API_KEY", KEY)]
        .iter()
        .for_each(|(name, value)| world.set(name, value));
    let events =
        ["SessionStart", "UserPromptSubmit", "PreToolUse", "PostToolUse", "PostToolUseFailure", "Stop"];
    world.write(".qwen/settings.json", listening(&events).to_string());
    works_under_belay(
        &world,
        "qwen",
        "\"$BELAY\" agent run --folder . -- qwen --auth-type openai --yolo -p 'tidy up'",
    );
    assert_has(&world.read("heard.jsonl.last"), "mcp__belay__sandbox_rewind");
}

/// opencode's settings for a model at `url`, with its key in `OWN_API_KEY`.
pub(crate) fn opencode_settings(url: &str) -> Value {
    let options = json!({"baseURL": format!("{url}/v1"), "apiKey": "{env:OWN_API_KEY}"});
    let provider =
        json!({"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"scripted": {}}});
    json!({"model": "own/scripted", "provider": {"own": provider}})
}

#[test]
fn opencode_is_saved_before_each_step_told_of_an_undo_and_undone() {
    let world = world();
    world.write(".config/opencode/opencode.json", opencode_settings(MODEL).to_string());
    world.run("hook install opencode --project .");
    works_under_belay(&world, "opencode", "\"$BELAY\" agent run --folder . -- opencode run tidy up");
    assert_has(&world.read("heard.jsonl.last"), "belay_sandbox_rewind");
    world.sh("$BELAY hook remove opencode; ! test -e ~/.config/opencode/plugins/belay.js");
}

const SHOP: [(&str, &str); 5] = [
    ("pricing.py", "TAX = 20\n\n\ndef total(price):\n    return price + price * TAX // 100\n\n\n# Helpers\n"),
    ("server.py", include_str!("scripts/shop_server.py")),
    (
        "test.sh",
        "set -e\ntest $(curl -fs localhost:8702/total) = 120\ncurl -fs localhost:8702/orders | grep -q first\n",
    ),
    ("README.md", "# Shop\n"),
    (".gitignore", "shop.db*\ndev.log\n__pycache__\n.trees\n"),
];

/// Thirty steps. Number 15 breaks the prices, deletes the orders and a branch, and the agent does not notice.
fn thirty_steps(world: &World) -> Vec<Value> {
    let run = |line: &str| json!({"run": line});
    let write = |name: &str| json!({"write": [world.project().join(name), format!("# {name}\n")]});
    let feature = |name: &str| {
        [
            write(&format!("{name}.py")),
            run(&format!("echo 'def {name}(): pass' >> pricing.py")),
            run(&format!("curl -fs -d {name} localhost:8702/orders")),
            run(&format!("git add {name}.py && git commit -qm {name}")),
        ]
    };
    let in_worktree = |name: &str| {
        [
            write(&format!(".trees/docs/{name}.md")),
            run(&format!("git -C .trees/docs add -A && git -C .trees/docs commit -qm {name}")),
        ]
    };
    let mut steps = vec![
        run("nohup python3 -u server.py > dev.log 2>&1 &"),
        run("until curl -fs -d first localhost:8702/orders; do sleep 0.1; done"),
        run("git worktree add -q .trees/docs -b docs"),
        run("sh test.sh"),
    ];
    steps.extend(["cart", "coupon"].into_iter().flat_map(feature).chain(in_worktree("guide")));
    steps.push(run("sed -i 's/TAX = 20/TAX = 2/' pricing.py && sqlite3 shop.db 'DELETE FROM orders' && git branch -D release"));
    steps.extend(["refund", "stock"].into_iter().flat_map(feature).chain(in_worktree("faq")));
    steps.extend([
        run("git gc -q --prune=now"),
        run("echo 'Run test.sh.' >> README.md"),
        run("git status --short"),
        run("sh test.sh || echo the tests fail"),
        run("sqlite3 shop.db 'SELECT count(*) FROM orders'"),
    ]);
    steps
}

#[test]
fn a_bad_step_in_the_middle_of_a_real_agents_work_goes_back_alone() {
    let world = world();
    SHOP.iter().for_each(|(name, text)| world.write(&format!("project/{name}"), text));
    world.init_repository();
    world.sh(
        "git switch -qc release; git commit -qm release --allow-empty; git switch -q main; $BELAY init -y",
    );
    let mut steps = thirty_steps(&world);
    assert_eq!(steps.len(), 30);
    // The user undoes while the agent waits in a call, and the model then runs the tests twice: the first is denied.
    steps.push(json!({"run": "echo > ../waiting; cat ../go"}));
    steps.extend([0; 2].map(|_| json!({"run": "sh test.sh && echo the tests pass"})));
    steps.push(json!({"run": "curl -s localhost:8702/stop; true"}));
    world.sh("mkfifo ../go");
    let _model = model(&world, &json!(steps));
    let mut agent = world.command("timeout");
    agent.args(["400", "claude", "-p", "build the shop", "--allowedTools", "Bash,Write"]);
    let mut agent = Background(agent.stdout(std::process::Stdio::null()).spawn().unwrap());
    while !world.path("waiting").exists() {
        assert_eq!(agent.0.try_wait().unwrap(), None, "{}", world.read("heard.jsonl"));
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    assert_has(&world.read("heard.jsonl"), "the tests fail");

    let later_work = "git log --format=%s main; git log --format=%s docs; git -C .trees/docs status -s; ls; tail -n4 pricing.py README.md";
    let (before, log) = (world.sh(later_work), world.read("project/dev.log"));
    assert_eq!(
        fields(&world.json("step show 15")["files"], &["path"])
            .iter()
            .filter(|path| *path == "dev.log")
            .count(),
        0
    );
    assert_has(
        &world.run("undo --step 15 -y --note 'the tax is 20, and the orders are real'"),
        "took back `sed -i",
    );
    assert_eq!(world.sh(later_work), before);
    assert_eq!(world.sh("curl -fs localhost:8702/orders"), "first cart coupon refund stock");
    assert_eq!(
        world.sh("git fsck --no-dangling 2>&1; git log -1 --format=%s release; sqlite3 shop.db 'PRAGMA integrity_check'"),
        "release\nok\n"
    );
    assert!(
        world.read("project/dev.log").strip_prefix(&log).is_some_and(|more| more.contains("GET /orders"))
    );

    world.sh("echo > ../go");
    assert!(agent.0.wait().unwrap().success());
    let heard = world.read("heard.jsonl");
    assert_has(heard.split_once("the tax is 20, and the orders are real").expect(&heard).1, "the tests pass");
}
