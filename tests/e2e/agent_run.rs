//! `belay agent run`, and an agent that is rewound with its machine.

use belay_tests::{Terminal, World};

use crate::{assert_has, fields};

const KEY: &str = "key-that-must-stay-off-the-disk";
const CHECKPOINT: &str = "\x1b[15~";
const UNDO: &str = "\x1b[15;2~";
/// So that nothing that the agent prints is wrapped.
const WIDE: (u16, u16) = (600, 40);
const LOGIN: &str = "/run/belay/agents/claude/.credentials.json";

/// The scripted agent in the machine `project-agent`, and the name that it drew when it started.
fn start() -> (World, Terminal, String) {
    let mut world = World::with_image();
    world.write("project/claude", include_str!("scripts/agent.py"));
    world.write(".claude/.credentials.json", "first-token");
    world.write(".claude/settings.json", r#"{"model": "opus", "hooks": {"Stop": []}}"#);
    world.sh("chmod +x claude; mkdir data; echo kept > data/a");
    world.set("ANTHROPIC_API_KEY", KEY);
    let world = world.unprivileged();
    let terminal = Terminal::open(&world, &["agent", "run", "--machine", "--", "./claude"], WIDE);
    terminal.see(&["Let it install packages"]).press("n\r");
    terminal
        .see(&["a format that belay does not know"])
        .see(&["Let the real credential in?"])
        .press("y\r")
        .see(&["born as", "with 10 tools"]);
    let life = terminal.text().split("born as ").nth(1).unwrap()[..8].to_owned();
    (world, terminal, life)
}

#[test]
fn one_key_takes_back_a_machine_and_its_mount_and_the_same_agent_is_told_why() {
    let (world, mut terminal, life) = start();
    terminal.press("redis-server --daemonize yes --save '' >/dev/null\r").see(&["turn 1 ran"]);
    let mistake = format!(
        "rm -rf data /etc/hostname; pkill -9 redis-server; printf second-token > {LOGIN}; echo DAM$((1))GE"
    );
    terminal.press(&format!("{mistake}\r")).see(&["turn 2 ran"]).see(&["@ #3 rm -rf data", "−2 −1proc"]);
    assert!(!world.path("project/data").exists());

    terminal
        .press(UNDO)
        .see(&["take back step 3, rm -rf data"])
        .see(&["undoes 1 step"])
        .press("the orders are in there\r");
    terminal.see(&[&format!("{life} turn 2 denied"), "Undone: `rm -rf data", "the orders are in there"]);
    assert!(
        !terminal.text().contains("DAM1GE") && terminal.text().contains("turn 1 ran"),
        "{}",
        terminal.text()
    );
    terminal
        .press("redis-cli ping; cat /etc/hostname\r")
        .see(&["PONG"])
        .see(&[&format!("{life} turn 3 ran")]);
    assert_eq!(world.read("project/data/a"), "kept\n");
    let log = fields(&world.json("log project-agent"), &["kind", "actor", "command"]);
    let about: Vec<&str> = log.iter().filter_map(|entry| Some(entry.split_once(" rm -rf data")?.0)).collect();
    assert_eq!(about, ["start claude", "command claude", "undo human", "denied claude"]);

    terminal.press(&format!("cat {LOGIN} $CLAUDE_CONFIG_DIR/settings.json; echo; echo $ANTHROPIC_API_KEY\r"));
    terminal.see(&[r#"second-token{"model": "opus"}"#]).see_no(KEY).see(&["turn 4 ran"]);
    world.sh(&format!("! cat ../store/*.db* | grep -aF -e {KEY} -e first-token"));
    world.inside(
        "project-agent",
        &format!("! grep -rsF -e {KEY} -e first-token /etc /root /home /tmp /var/tmp /work /usr/local"),
    );
    assert_has(&world.run("sandbox show project-agent"), "api.anthropic.com:443");

    terminal.press(CHECKPOINT).see(&["saved in"]).press("\x11").see(&["Files"]).press("q");
    assert_eq!(terminal.finish(), Some(0));
    world.write(".claude/settings.json", r#"{"model": "other"}"#);
    let again = Terminal::open(&world, &["agent", "run", "--", "./claude"], WIDE);
    again.see(&["turn 4 ran"]).press(&format!("cat {LOGIN} $CLAUDE_CONFIG_DIR/settings.json\r"));
    again.see(&[r#"second-token{"model": "other"}"#]).see(&[&format!("{life} turn 5 ran")]);
}

#[test]
fn an_agent_inside_can_rewind_itself_and_reaches_no_other_sandbox() {
    let (world, terminal, life) = start();
    world.run("sandbox create other --folder .");
    terminal.press("sandbox_checkpoint {\"label\": \"safe\"}\r").see(&["turn 1", r#""rewound":false"#]);
    terminal.press("sandbox_exec {\"command\": \"rm -r data\"}\r").see(&["turn 2", r#""exit_code":0"#]);
    terminal.press("sandbox_diff {\"sandbox\": \"other\"}\r").see(&["turn 3", "reaches no sandbox"]);
    terminal
        .press("belay sandbox ls; belay checkpoint other\r")
        .see(&["inside a sandbox, belay has"])
        .see(&["turn 4 ran"]);
    terminal.press("sandbox_rewind {\"note\": \"data is needed\"}\r");
    terminal.see(&[&format!("{life} turn 1"), r#""rewound":true"#, "data is needed"]).see_no("turn 4");
    terminal.press("cat data/a\r").see(&["kept"]).see(&["turn 2 ran"]);

    // It waits for no hook at this checkpoint, and is told at its next one.
    world.run("checkpoint project-agent");
    terminal.press("touch later\r").see(&["turn 3 ran"]);
    world.run("rewind project-agent -y --note 'not yet'");
    // A denial for another reason does not count as telling it.
    world.configure("[store]\nmax_size = \"1M\"");
    assert_has(&world.try_run("checkpoint project-agent").stderr, "over its limit");
    terminal.see_no("turn 3").press("rm -r data\r").see(&["turn 3 denied", "over its limit"]);
    world.configure("");
    world.run("checkpoint project-agent");
    terminal.press("touch later\r").see(&["turn 4 denied", "not yet"]);
    assert_eq!(world.sh("ls"), "claude\ndata\n");
}

#[test]
fn a_line_in_a_machines_shell_is_recorded_and_does_not_run_again_after_its_undo() {
    let world = World::with_image();
    world.run("sandbox create web");
    let terminal = Terminal::open(&world, &["shell", "web"], (160, 30));
    terminal
        .see(&["root@web"])
        .press("kept=yes; touch a\r")
        .press("rm a; echo gone $((1))\r")
        .see(&["gone 1"]);
    let commands = || fields(&world.json("log web"), &["kind", "actor", "command"]);
    belay_tests::eventually(
        || "its end".to_owned(),
        || commands().contains(&"command human rm a; echo gone $((1))".to_owned()).then_some(()),
    );
    assert_eq!(world.json("diff web @~1 @")["processes"], serde_json::json!([]));
    world.run("undo web -y");
    terminal.see(&["does not run again"]).press("\recho $kept $(ls)\r").see(&["yes a"]);
    assert_eq!(terminal.text().matches("gone 1").count(), 1);
}

#[test]
fn an_agent_that_streams_from_a_machine_is_heard_through_an_undo() {
    let world = World::with_image();
    world.sh("touch kept");
    world.track();
    let event = |name: &str| {
        format!(
            r#"echo '{{"hook_event_name": "{name}", "tool_name": "Bash", "tool_input": {{"command": "rm kept"}}}}' | belay hook claude"#
        )
    };
    let script = format!(
        "{} | grep deny && exit 7; rm kept; {}; echo ready; sleep 600",
        event("PreToolUse"),
        event("PostToolUse")
    );
    let agent = belay_tests::started(
        world
            .belay(["agent", "run", "--machine", "--", "sh", "-c", &script])
            .stderr(std::process::Stdio::null()),
    );
    assert_has(&world.try_run("undo -y").stderr, "`belay undo project-agent`");
    world.run("undo project-agent -y --note 'it is needed'");
    let ended = agent.wait_with_output().unwrap();
    assert_has(&String::from_utf8_lossy(&ended.stdout), "it is needed");
    assert_eq!((ended.status.code(), world.sh("ls")), (Some(7), "kept\n".to_owned()));
}

#[test]
fn without_a_terminal_the_output_streams_and_nothing_is_chosen_unasked() {
    let world = World::new();
    let ran = world
        .try_run("agent run --folder . --env WHO=me -- sh -c 'echo $WHO in $BELAY_SANDBOX; touch a; exit 4'");
    assert_eq!((ran.code, &*ran.stdout), (4, "me in project\n"));
    assert_eq!(world.json("undo -y")["command"], "sh -c 'echo $WHO in $BELAY_SANDBOX; touch a; exit 4'");
    world.run("agent run --folder . -- true");
    assert_has(
        &world.try_run("agent run --name project --machine -- true").stderr,
        "project is already a folder",
    );
    assert_eq!(world.try_run("agent run --folder . --memory 1G -- true").code, 2);
    assert_eq!(fields(&world.json("sandbox ls"), &["name"]), ["project"]);
}

#[test]
fn codex_in_a_machine_gets_the_key_and_the_address_in_the_forms_that_it_reads() {
    let mut world = World::with_image();
    world.write(
        "project/codex",
        "#!/bin/sh\ntest $CODEX_API_KEY = $OPENAI_API_KEY && echo ${#CODEX_API_KEY} \"$@\"",
    );
    world.sh("chmod +x codex");
    world.set("OPENAI_API_KEY", KEY);
    world.set("OPENAI_BASE_URL", "https://models.test/v1");
    let printed = world.run("agent run --machine -- ./codex exec");
    assert_has(&printed, &format!(r#"{} -c openai_base_url="https://models.test/v1""#, KEY.len()));
    assert_has(&world.run("sandbox show project-agent"), "models.test:443");
}
