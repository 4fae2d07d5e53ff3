//! `init`, `hook install` and `hook remove`, on settings as people keep them.

use belay_tests::{Outcome, Terminal, World};
use serde_json::{Value, json};

use crate::{assert_has, fields};

const FILES: [(&str, &str); 4] = [
    ("claude", ".claude/settings.json"),
    ("codex", ".codex/hooks.json"),
    ("cursor", ".cursor/hooks.json"),
    ("gemini", ".gemini/settings.json"),
];
const USERS: &str = r#"{
    "zeta": 1.50,
    "hooks": {
        "PreToolUse": [
            {"matcher": "Bash", "hooks": [{"type": "command", "command": "audit hook claude"}]}
        ]
    },
    "version": 1
}
"#;

#[test]
fn installing_keeps_all_else_is_idempotent_and_is_undone_by_removing() {
    let commented = USERS.replace("\"zeta\"", "// why\n    \"zeta\"");
    for (agent, file) in FILES {
        let world = World::new();
        for text in [
            USERS,
            &commented,
            &USERS.replace("    ", "\t"),
            &format!("\u{feff}{}", USERS.replace('\n', "\r\n")),
        ] {
            world.write(file, text);
            assert_eq!(world.json(&format!("hook install {agent}"))["changed"], true);
            let installed = world.read(file);
            assert_has(&installed, "audit hook claude");
            assert_has(&installed, &format!("{} hook {agent}", world.program().display()));
            assert_eq!(world.json(&format!("hook install {agent}"))["changed"], false);
            assert_eq!(world.read(file), installed);
            world.run(&format!("hook remove {agent}"));
            assert_eq!(world.read(file), text);
            assert_eq!(world.json(&format!("hook remove {agent}"))["changed"], false);
        }
        world.run(&format!("hook install {agent} --project ."));
        assert!(
            serde_json::from_str::<Value>(&world.read(&format!("project/{file}"))).unwrap()["hooks"]
                .is_object()
        );
        world.run(&format!("hook remove {agent} --project ."));
        assert_eq!(world.sh("ls -A"), "");
    }
}

#[test]
fn a_link_and_a_mode_are_kept_and_settings_that_cannot_be_read_are_left_alone() {
    let mut world = World::new();
    world.set("CLAUDE_CONFIG_DIR", world.path("moved").to_str().unwrap());
    world.sh("mkdir ../moved; echo '{}' > ../real.json; chmod 600 ../real.json; ln -s ../real.json ../moved/settings.json");
    world.run("hook install claude");
    assert_has(&world.read("real.json"), "hook claude");
    world.run("hook remove claude");
    assert_eq!(
        world.sh("stat -c '%F' ../moved/settings.json; stat -c %a ../real.json; cat ../real.json"),
        "symbolic link\n600\n{}\n"
    );
    for text in ["{\"a\": ", "[]", "{\"hooks\": []}", "{\"hooks\": {\"Stop\": 1}}"] {
        world.write("real.json", text);
        assert_has(&world.try_run("hook install claude").stderr, "it was left as it is");
        assert_eq!(world.read("real.json"), text);
    }
}

#[test]
fn a_hook_whose_program_has_moved_blocks_nothing_and_is_replaced() {
    let world = World::new();
    world.sh("mkdir \"../it's here\"; cp \"$BELAY\" \"../it's here/belay\"; \"../it's here/belay\" hook install cursor; rm -r ../it*");
    let entries = || {
        serde_json::from_str::<Value>(&world.read(".cursor/hooks.json")).unwrap()["hooks"]["preToolUse"]
            .clone()
    };
    let printed = Outcome::of(world.command("sh").args(["-c", entries()[0]["command"].as_str().unwrap()]))
        .succeeded("the hook");
    assert_eq!(serde_json::from_str::<Value>(&printed).unwrap(), json!({"permission": "allow"}));
    world.run("hook install cursor");
    assert_eq!(fields(&entries(), &["timeout"]), ["300"]);
}

#[test]
fn a_rewind_to_before_the_hooks_were_installed_keeps_them() {
    let world = World::new();
    world.write("project/.claude/settings.json", USERS);
    world.write("project/dotfiles/gemini-settings.json", "{}");
    world.track();
    world.sh("touch later; mkdir ../.gemini; ln -s ../project/dotfiles/gemini-settings.json ../.gemini/settings.json");
    world.run("hook install gemini");
    FILES.iter().for_each(|(agent, _)| _ = world.run(&format!("hook install {agent} --project .")));
    assert_has(&world.try_run("rewind -y").stderr, "it has belay's hooks");
    assert_eq!(world.sh("ls; grep -rl 'belay.* hook' . | wc -l"), "dotfiles\n5\n");
}

#[test]
fn init_asks_then_tracks_the_folder_says_what_it_holds_and_hooks_the_agents_that_it_finds() {
    let world = World::new();
    world.sh("mkdir ../.gemini target; echo 'Signature: 8a477f597d28d172789f06886806bc55' > target/CACHEDIR.TAG; seq 1000 > a; touch .env");
    let run = |line: &[&str]| Outcome::of(world.belay(line).env("PATH", "/nowhere"));
    assert_eq!(run(&["init"]).code, 1);
    assert!(!world.path(".gemini/settings.json").exists());

    let mut terminal = Terminal::run(world.belay(["init"]).env("PATH", "/nowhere"), (200, 24), true);
    terminal.see(&["hooks Gemini CLI"]).see(&["[y/N]"]).press("y\r");
    assert_eq!(terminal.finish(), Some(0));
    terminal
        .see(&["project tracks", "2 files, 3.8 KiB"])
        .see(&["left out", "target", "cache"])
        .see(&["Gemini CLI now has"]);
    let again: Value = serde_json::from_str(&run(&["init", "-y", "--json"]).stdout).unwrap();
    assert_eq!(again["name"], "project");
    assert_eq!(fields(&again["hooks"], &["agent", "changed"]), ["gemini false"]);
}

#[test]
fn settings_that_switch_hooks_off_are_pointed_out() {
    let world = World::new();
    world.write(".claude/settings.json", r#"{"disableAllHooks": true}"#);
    world.write(".gemini/settings.json", r#"{"hooksConfig": {"enabled": false}}"#);
    world.write(".codex/config.toml", "[features]\nhooks = false");
    for agent in ["claude", "gemini", "codex"] {
        assert_has(&world.run(&format!("hook install {agent}")), "runs no hooks");
    }
}
