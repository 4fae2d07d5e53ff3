//! Types each block of the README into a shell.

use std::time::Duration;

use belay_tests::{AGENT, Terminal, World, eventually, script};

use crate::assert_has;

const README: &str = include_str!("../../README.md");

/// A directory `app`, with what the block takes for granted.
fn prepare(block: &str) -> World {
    let world =
        if block.contains("demo") || block.contains(" web") { World::with_image() } else { World::new() };
    world.write("agent.py", AGENT);
    world.write("run.jsonl", script("Tidy up", &["rm -r data", "touch later"], "Done."));
    world.write("bin/claude", "#!/bin/sh\npython3 ~/agent.py < ~/run.jsonl >/dev/null; touch ~/done\n");
    // Its binary is the one under test.
    world.write("bin/cargo", "#!/bin/sh\nshift 3; exec belay \"$@\"\n");
    world.write("bin/make", "#!/bin/sh\ntest -e data\n");
    world.sh("chmod +x ../bin/*; ln -s $BELAY ../bin/belay; mkdir -p ../app/{data,notes}; cd ../app; echo 1 > data/orders; echo deadline > notes/plan.md");
    if block.contains("belay history") {
        world.sh("cd ../app; faketime -f -20m $BELAY sandbox create app --folder .; echo later > notes/plan.md; $BELAY checkpoint");
    } else if block.contains("belay push") {
        world.sh("$BELAY sandbox create app --folder ../app");
    } else if block.contains("belay explore") {
        world.sh("cd ../app; $BELAY sandbox create web --mount .:/work");
        world.inside("web", "cd /usr/local/bin; echo 'touch fixed' > claude; echo 'test -e fixed' > make; sed -i '1i #!/bin/sh' claude make; chmod +x claude make");
    } else if block.contains("app-run-2") {
        world.write("first.jsonl", script("Look", &["ls"], "Done."));
        world.sh("cd ../app; $BELAY sandbox create app --folder .; python3 ../agent.py < ../first.jsonl; ../bin/claude");
    }
    world
}

/// Says yes to each question, and leaves each dashboard.
fn run(block: &str) -> String {
    let world = prepare(block);
    world.write("rc", "PATH=~/bin:$PATH; cd ~/app; PS1='[\\# gave $?]$ '");
    let shell = Terminal::run(
        world.command("bash").arg("--rcfile").arg(world.path("rc")).env("TERM", "xterm-256color"),
        (160, 200),
        true,
    );
    shell.see(&["[1 gave 0]"]);
    for (number, line) in
        (2..).zip(block.lines().filter(|line| !line.is_empty() && !line.starts_with("tests/run")))
    {
        // It first clears away any key that a dashboard did not take.
        shell.press(&format!("\x15{line}\r"));
        eventually(
            || format!("{line}\n{}", shell.text().trim_end()),
            || {
                let text = shell.text();
                let is_working = line.contains("agent run") && !world.path("done").exists();
                if shell.screen().alternate_screen() && !is_working {
                    shell
                        .settle(Duration::from_millis(300))
                        .press("\x11q")
                        .settle(Duration::from_millis(300));
                } else if text.trim_end().to_lowercase().ends_with("[y/n]") {
                    shell.press("y\r");
                    eventually(|| "the answer".to_owned(), || (shell.text() != text).then_some(()));
                }
                text.contains(&format!("[{number} gave ")).then_some(())
            },
        );
        assert_has(shell.text().trim_end(), &format!("[{number} gave 0]"));
    }
    shell.text()
}

#[test]
fn every_command_in_the_readme_works() {
    // That one is running this test.
    assert_has(include_str!("../../.ci/run"), "tests/run");
    let blocks = README.split("```").skip(1).step_by(2);
    let printed: String = blocks.map(run).collect();
    ["step 2 broke `make test`", "web is back at web-ckpt-", "applied web-try-2", "notes/plan.md"]
        .iter()
        .for_each(|part| assert_has(&printed, part));
}
