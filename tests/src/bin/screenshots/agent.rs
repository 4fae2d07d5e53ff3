//! Takes a screenshot of the real Codex in the terminal pane, talking to a scripted model.

use std::path::Path;

use belay_tests::{Background, Terminal, World, started};
use serde_json::json;

use crate::picture::Painter;
use crate::{QUIET, SIZE};

const SETTINGS: &str = "model = 'gpt-5.5'
model_provider = 'own'
model_providers.own = { name = 'scripted', base_url = 'http://127.0.0.1:8701/v1' }
check_for_update_on_startup = false
approval_policy = 'never'
sandbox_mode = 'danger-full-access'
";

pub(crate) fn still(theme: &str, directory: &Path) {
    let world = World::new().with_agents().isolated();
    world.configure(&format!("theme = {theme:?}"));
    world.write(
        ".codex/config.toml",
        format!("{SETTINGS}projects.{:?}.trust_level = 'trusted'", world.project()),
    );
    world.sh("mkdir data build; seq 40 | split -l 4 - data/orders-; touch build/old.o");
    let steps = json!([
        {"write": [".gitignore", "build/\n"]},
        {"run": "rm -r build"},
        {"run": "rm -r data"},
        {"say": "I removed build/ and data/, and added a .gitignore."},
        {"run": "ls"},
        {"run": "ls data | wc -l"},
        {"say": "You took back the removal of data/, since it has the only copy of the orders. All 10 files are there."},
    ]);
    world.write("steps.json", steps.to_string());
    let script =
        ["-c", include_str!("../../../e2e/scripts/model.py"), "8701", "../steps.json", "../heard.jsonl"];
    let _model = Background(started(world.command("python3").args(script)));

    let command =
        ["agent", "run", "--name", "shop", "--folder", ".", "--", "codex", "--dangerously-bypass-hook-trust"];
    let terminal = Terminal::open(&world, &command, SIZE);
    let say = |text: &str, answer: &str| {
        _ = terminal.settle(QUIET).press(text).settle(QUIET).press("\r").see(&[answer])
    };
    terminal.see(&["Use existing model"]).settle(QUIET).press("2").see_no("Use existing model");
    say("clean up the generated files", "I removed");
    terminal.press("\x1b[15;2~").see(&["undoes"]).press("the only copy of the orders\r").see(&["took back"]);
    say("go on", "All 10 files");
    Painter::new(12)
        .paint(&terminal.settle(QUIET).screen())
        .write_png(&directory.join(format!("agent-{theme}.png")));
    say("/quit", "it has ended");
}
