//! Which sandbox and which path a command means.

use belay_tests::World;

use super::contents;
use crate::{assert_has, assert_refused, fields};

fn two_indexes() -> World {
    let world = World::new();
    world.sh("mkdir src; echo old | tee index.js src/index.js src/only.js");
    world.track();
    world.run("exec -- sed -i s/old/new/ index.js src/index.js src/only.js");
    world
}

#[test]
fn without_a_name_a_path_starts_at_the_current_directory() {
    for line in [
        "restore . index.js --from 0",
        "restore index.js --from 0",
        "undo --only index.js",
        "undo --keep ../index.js --keep only.js",
    ] {
        let world = two_indexes();
        world.sh(&format!("cd src; $BELAY {line} -y"));
        assert_eq!(contents(&world), "index.js:new src/index.js:old src/only.js:new", "{line}");
    }
    let world = two_indexes();
    world.sh("echo mine > src/index.js");
    let in_src = |line: &str| world.sh(&format!("cd src; $BELAY {line}"));
    assert_eq!([in_src("cat index.js"), in_src("cat ../index.js --at 0")], ["mine\n", "old\n"]);
    assert_eq!(in_src("diff 0 --json -- index.js | jq -r .files[].path"), "src/index.js\n");
    assert_eq!(in_src("history only.js"), world.run("history app src/only.js"));
    assert_eq!(in_src("ls"), world.run("ls app src"));
}

#[test]
fn with_a_name_a_path_starts_at_the_root_and_is_refused_if_it_could_mean_another_file() {
    let world = two_indexes();
    let refusal = world.sh("cd src; ! $BELAY restore app index.js --from 0 -y 2>&1");
    assert_has(&refusal, "index.js is ambiguous: it is index.js from the root, and src/index.js from here");
    world.sh("cd src; $BELAY restore app src/only.js --from 0 -y");
    assert_eq!(contents(&world), "index.js:new src/index.js:new src/only.js:old");
    assert_refused(&world, "restore ../elsewhere --from 0 -y", "elsewhere");
}

#[test]
fn commands_hooks_and_a_link_all_lead_to_the_innermost_sandbox() {
    let world = World::new();
    world.sh("mkdir -p inner/deep; ln -s project/inner ../link");
    world.track();
    world.run("sandbox create inner --folder inner");
    world.conversation_in("one", "link/deep").run("touch made");
    assert_eq!(fields(&world.json("step ls inner"), &["line"]), ["touch made"]);
    assert_eq!(world.sh("cd ../link/deep; $BELAY undo -y --json | jq -r .sandbox; ls"), "inner\n");
}

#[test]
fn a_project_that_moves_takes_its_history_and_its_conversation_along() {
    let world = World::new();
    world.sh("echo 1 > a");
    world.track();
    let agent = world.conversation("one");
    agent.write("a", "2\n");
    world.sh("mkdir data; echo precious > data/x; cd ..; mkdir work; mv project work/renamed");
    agent.move_to("work/renamed");
    agent.run("rm -rf data");
    assert_eq!(
        world.sh("cd work/renamed; $BELAY undo -y >&2; $BELAY undo -y >&2; cat a data/x"),
        "1\nprecious\n"
    );
}

#[test]
fn where_a_moved_project_cannot_be_recognised_destructive_steps_are_denied() {
    let world = World::new();
    world.sh("mkdir data; echo precious > data/x");
    world.track();
    let agent = world.conversation("one");
    agent.run("touch a");
    // As a move to another disk does it.
    world.sh("cp -a ../project ../copy; rm -r ../project");
    agent.move_to("copy");
    let call = serde_json::json!({"tool_name": "Bash", "tool_use_id": "t", "tool_input": {"command": "rm -rf data"}});
    let reply = agent.event("PreToolUse", call);
    assert_has(&reply, r#""deny""#);
    assert_has(&reply, "relocate");
}
