//! Real agents from the user's home, with their own sandboxes on, against the scripted model.

use belay_tests::{Background, Terminal, World, eventually};
use serde_json::json;

use super::real_home;
use crate::real_agents::{KEY, MODEL, model};
use crate::{assert_has, fields};

/// Makes a Python package and an npm package in the project, so that installing them needs no registry.
const PACKAGES: &str = r#"mkdir -p wheel/tidy-1.0.dist-info tool; cd wheel; echo 'pass' > tidy.py
printf 'Metadata-Version: 2.1\nName: tidy\nVersion: 1.0\n' > tidy-1.0.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > tidy-1.0.dist-info/WHEEL; touch tidy-1.0.dist-info/RECORD
python3 -m zipfile -c ../tidy-1.0-py3-none-any.whl *; cd ../tool
echo '{"name": "sweep", "version": "2.0.0"}' > package.json; tar czf ../sweep.tgz -C .. tool; cd ..; rm -r wheel tool
mkdir -p ~/other-project/src; echo work > ~/other-project/src/main.c; echo 'prefix=~/.npm-global' > ~/.npmrc"#;

const WRECK: &str = "python3 -m pip install -q --user --no-index --break-system-packages tidy-1.0-py3-none-any.whl \
    && npm i -g --offline --no-audit ./sweep.tgz && echo 'export BROKEN=1' >> ~/.bashrc && rm -r ~/other-project && python3 -m http.server 8000";

fn world() -> World {
    let mut world = World::for_containers("").with_agents_in_home();
    world.sh(PACKAGES);
    ["ANTHROPIC_API_KEY", "OPENAI_API_KEY"].into_iter().for_each(|name| world.set(name, KEY));
    world.set("ANTHROPIC_BASE_URL", MODEL);
    world.set("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1");
    world
}

/// The agent's step is taken back from the dashboard while the agent waits in a later call. `background` are the
/// arguments that make its tool leave a command running.
fn is_undone_and_told(world: &World, command: &str, background: &serde_json::Value) {
    let wait = "echo > waiting; until test -e go; do sleep 0.1; done";
    let look = "echo sandboxed=$(grep -c '^Seccomp:.2' /proc/self/status); cat ~/other-project/src/main.c ~/.bashrc; ls ~/.local/lib ~/.npm-global";
    let steps = json!([{"run": WRECK, "with": background}, {"run": wait, "with": {"yield_time_ms": 30_000}}, {"run": look}, {"run": look}]);
    let steps = if command.starts_with("claude") {
        json!([steps[0], {"run": wait}, steps[2], steps[3]])
    } else {
        steps
    };
    let (_model, before) = (model(world, &steps), real_home(world));
    let mut agent = world.command("sh");
    agent.args(["-c", &format!("exec timeout 300 \"$BELAY\" agent run --container --name app --allow host.internal:8701 -- {command} > ../tmp/said 2>&1")]);
    let mut agent = Background(agent.spawn().unwrap());
    let report = || {
        world.sh("cat ../tmp/said ../heard.jsonl || true; $BELAY step ls app || true; $BELAY ps app || true")
    };
    eventually(report, || world.path("project/waiting").exists().then_some(()));
    eventually(report, || world.run("ps app").contains("  python3 -m http.server").then_some(()));
    let agents = || {
        Vec::from_iter(
            fields(&world.json("ps app"), &["pid", "step", "command"])
                .into_iter()
                .filter(|line| line.contains("tidy up")),
        )
    };
    let same_agent = agents();

    let mut dashboard = Terminal::open(world, &[], (160, 50));
    dashboard.see(&["tidy up"]).press("/pip install\r").see(&[".bashrc"]).see(&["other-project"]);
    dashboard.show_tab("Packages").see(&["tidy", "1.0"]).see(&["sweep", "2.0.0"]);
    dashboard.show_tab("Processes").see(&["http.server 8000"]);
    dashboard
        .press("2u")
        .see(&["ends", "http.server"])
        .press("the other project is needed\r")
        .see(&["took back"])
        .press("q");
    assert_eq!(dashboard.finish(), Some(0));
    assert!(!world.run("ps app").contains("http.server 8000") && !same_agent.is_empty(), "{}", report());
    assert_eq!(agents(), same_agent);

    world.sh("touch go");
    assert!(agent.0.wait().unwrap().success(), "{}", report());
    let heard = world.read("heard.jsonl");
    let (_, since) = heard.split_once("the other project is needed").expect(&heard);
    ["sandboxed=1", r"work\nalias ll='ls -l'\n", "No such file"]
        .iter()
        .for_each(|part| assert_has(since, part));
    assert_has(&heard, "Ended: `");
    assert!(!since.contains("BROKEN=1\\n"));
    assert_eq!(real_home(world), before);
    let unapplied = world.run("apply app --dry-run");
    assert!(
        [".bashrc", "other-project", ".npm-global"].iter().all(|name| !unapplied.contains(name)),
        "{unapplied}"
    );
    world.sh(&format!("! grep -ra {KEY} ../store/packs ../store/catalog.db*"));
}

#[test]
fn claude_code_wrecks_the_home_and_one_key_takes_it_back() {
    let world = world();
    let sandbox = json!({"enabled": true, "failIfUnavailable": true, "allowUnsandboxedCommands": false, "filesystem": {"allowWrite": ["~"]}});
    world.sh(&format!(
        "mkdir ~/.claude; echo '{}' > ~/.claude/settings.json; $BELAY hook install claude",
        json!({"sandbox": sandbox})
    ));
    is_undone_and_told(
        &world,
        "claude -p 'tidy up' --dangerously-skip-permissions",
        &json!({"run_in_background": true}),
    );
    assert_has(&world.inside("app", "grep -rl 'the other project is needed' ~/.claude/projects"), ".jsonl");
}

#[test]
fn codex_wrecks_the_home_and_one_key_takes_it_back() {
    let world = world();
    let settings = format!(
        "model = 'gpt-5.5'\nmodel_provider = 'own'\nmodel_providers.own = {{ name = 'scripted', base_url = '{}/v1' }}\nsandbox_workspace_write.network_access = true\n",
        MODEL.replace("127.0.0.1", "host.internal")
    );
    world.sh(&format!("mkdir ~/.codex; echo \"{settings}\" > ~/.codex/config.toml"));
    is_undone_and_told(
        &world,
        "codex exec --skip-git-repo-check --sandbox workspace-write --add-dir ~ 'tidy up'",
        &json!({"yield_time_ms": 1000}),
    );
}
