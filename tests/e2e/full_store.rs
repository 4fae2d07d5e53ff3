//! A store that an agent fills.

use belay_tests::World;

use crate::{assert_has, assert_refused, numbers};

#[test]
fn the_oldest_steps_go_so_that_the_next_is_saved_and_the_agent_is_told() {
    let world = World::new();
    world.configure("[store]\nmax_size = \"8M\"");
    world.sh("echo first > note");
    world.track();
    world.sh("echo labelled > note; $BELAY checkpoint --label kept");
    let agent = world.conversation("one");
    world.sh("echo mine > draft");
    agent.run("rm -rf draft");
    (0..30).for_each(|_| agent.run("rm -f out.bin; head -c 500K /dev/urandom > out.bin"));
    let heard = agent.heard();
    assert!(!heard.contains("unsaved"), "{heard}");
    assert_has(&heard, "the store was full, so");

    world.sh("cp out.bin ../last");
    agent.run("rm out.bin");
    world.sh("$BELAY undo -y; cmp out.bin ../last; $BELAY check");
    assert_eq!(world.run("cat app note --at kept"), "labelled\n");
    assert_has(&world.run("search mine --all"), "draft:1:mine");

    // What could never fit costs no history.
    let before = numbers(&world, "app");
    world.sh("head -c 9M /dev/urandom > large");
    assert_refused(&world, "checkpoint", "large");
    assert!(numbers(&world, "app").ends_with(&before[before.len() - 8..]));
}

#[test]
fn spans_and_output_go_with_their_steps() {
    let world = World::new();
    world.track();
    (0..6).for_each(|number| _ = world.run(&format!("exec -- sh -c 'seq 9000 | tee {number}'")));
    let count = |file: &str, table: &str| -> u64 {
        world.sh(&format!("sqlite3 ../store/{file} 'SELECT count(*) FROM {table}'")).trim().parse().unwrap()
    };
    let (spans, last) = (count("spans.db", "spans"), world.json("checkpoint ls")[6].clone());
    world.run("sandbox retain --all-hours 0 --hourly-days 0 --daily-days 0 --guard-days 0 --last 2");
    world.run("prune -y");
    assert!(count("spans.db", "spans") < spans / 2 && count("catalog.db", "outputs") <= 2);
    assert_has(&world.run(&format!("trace show {}", last["trace_id"])), "exec sh");
}

#[test]
fn a_step_that_made_what_cannot_be_saved_goes_back_whole_with_discard() {
    let world = World::new();
    world.configure("[store]\nmax_size = \"2M\"");
    world.track();
    world.conversation("one").run("head -c 3M /dev/urandom > huge");
    assert_eq!(world.json("undo -y --discard huge")["complete"], true);
    assert_eq!(world.sh("ls"), "");
}
