//! Comments on lines, and how they reach agents. `real_agents` has them reach real ones.

use belay_tests::World;
use serde_json::json;

use crate::{assert_has, assert_refused, fields};

fn places(world: &World) -> Vec<String> {
    fields(&world.json("comment ls"), &["id", "path", "line", "end_line", "outdated"])
}

#[test]
fn a_comment_follows_its_lines_through_edits_a_rename_and_an_archive() {
    let world = World::new();
    world.sh("seq -f 'line %g' 20 > a");
    world.track();
    assert_eq!(world.json("comment a:3-4 'why?'")["code"], "line 3\nline 4");
    world.run("comment app a:9 'and this'");
    world.sh("sed -i '1i new' a; sed -i 's/line 9/nine/' a; mv a b");
    assert_eq!(places(&world), ["1 b 4 5 false", "2 b 10 10 true"]);
    world
        .sh("$BELAY checkpoint; $BELAY export ../saved; $BELAY import ../saved --name copy --folder ../copy");
    assert_eq!(fields(&world.json("comment ls copy"), &["line", "text"]), ["4 why?", "10 and this"]);
    world.run("comment rm 2");
    assert_eq!(world.json("comment b:1 again")["id"], 3);
    for (line, why) in [
        ("comment b:22 x", "b has 21 lines"),
        ("comment b:0 x", "names no lines"),
        ("comment b:4-3 x", "names no lines"),
        ("comment b x", "names no lines"),
        ("comment b:1 ' '", "is empty"),
        ("comment b:1 two words", "one argument"),
        ("comment rm 2", "no comment 2"),
    ] {
        assert_has(&world.try_run(line).stderr, why);
    }
    assert_refused(&world, "comment a:1 x", "does not exist");
}

#[test]
fn the_session_that_wrote_the_line_is_told_once_and_again_with_a_rejection() {
    let world = World::new();
    world.track();
    let (author, other) = (world.conversation("author"), world.conversation("other"));
    author.write("app.py", "import os\nTAX = 2\n");
    world.run("comment app.py:2 'the tax is 20'");
    other.run("ls");
    assert!(!other.heard().contains("TAX"));
    author.run("ls");
    let heard = author.heard();
    assert_has(&heard, r"app.py:2\n| TAX = 2\nthe tax is 20");
    assert!(heard.matches("TAX").count() == 1 && !heard.contains("deny"), "{heard}");
    assert!(!author.news().contains("TAX") && !other.news().contains("TAX"));
    author.stop();
    world.run("run reject app-run-1 -y");
    author.run("ls");
    assert_has(author.heard().split_once("app-run-1 was rejected").unwrap().1, r"| TAX = 2\nthe tax is 20");
}

#[test]
fn a_new_session_gets_what_an_old_one_never_came_back_for_without_its_credentials() {
    let world = World::new();
    world.track();
    world.conversation("old").write(".env", "COLOUR=lilac-and-teal\n");
    world.run("comment .env:1 'not in here'");
    let heard = world.conversation("new").heard();
    assert_has(&heard, r".env:1\n| COLOUR=***\nnot in here");
    world.run("forget .env -y");
    assert_eq!(world.json("comment ls"), json!([]));
}

#[test]
fn cursor_gets_a_comment_after_its_next_call() {
    let world = World::new();
    world.sh("echo code > a");
    world.track();
    world.run("comment a:1 why");
    let event = |name: &str| {
        let event = json!({"conversation_id": "c", "hook_event_name": name, "tool_name": "Shell", "tool_input": {"command": "ls"}});
        world.feed("hook cursor", event.to_string()).succeeded(name)
    };
    assert_eq!(event("preToolUse"), "{\"permission\":\"allow\"}\n");
    assert_has(&event("postToolUse"), r"a:1\n| code\nwhy");
}
