//! What an undo, a rewind and a stop do to a container's processes.

use belay_tests::{World, eventually};

use super::{container, step};
use crate::{assert_has, assert_refused, fields};

fn running(world: &World) -> Vec<String> {
    fields(&world.json("ps app"), &["step", "command"])
}

#[test]
fn an_undo_ends_what_its_step_started_and_starts_again_what_it_killed() {
    let world = container("");
    world.run("exec app --detach -- sleep 1001");
    step(&world, "setsid sleep 1002 &> /dev/null &");
    step(&world, "(setsid env -i bash -c 'while echo line; do sleep 0.05; done' > ~/log 2>&1 &); sleep 0.2");
    step(&world, "pkill -f '^sleep 100'; sleep 0.1");
    step(&world, "setsid sleep 1004 &> /dev/null &");

    assert_has(&world.run("undo app --step 3 --dry-run"), "ends     `bash -c while echo line");
    assert_eq!(world.json("undo app --step 3 -y")["complete"], true);
    assert_eq!([running(&world).concat(), world.inside("app", "ls ~")], ["5 sleep 1004", ""]);

    let processes = &world.json("undo app --step 4 -y")["processes"];
    assert_eq!(
        [fields(&processes["restarted"], &["command"]), fields(&processes["lost"], &["command"])],
        [["sleep 1001"], ["sleep 1002"]]
    );
    assert_eq!(running(&world), ["5 sleep 1004", "1 sleep 1001"]);
    world.run("redo app -y");
    assert_eq!(running(&world), ["5 sleep 1004"]);

    world.run("rewind app --to 1 -y");
    assert_eq!(running(&world), ["1 sleep 1001"]);
    world.run("sandbox stop app");
    world.run("rewind app --to 1 -y");
    assert_eq!(running(&world), ["1 sleep 1001"]);
    world.run("rewind app --to 0 -y");
    assert_eq!(running(&world), [""; 0]);
    world.run("redo app -y");
    assert_eq!(running(&world), ["1 sleep 1001"]);
}

const POSTGRES: &str = "PATH=$(echo /usr/lib/postgresql/*/bin):$PATH";

fn query(world: &World, sql: &str) -> String {
    let line = format!("exec app -- psql -h 127.0.0.1 -U shop postgres -Atc \"{sql}\"");
    eventually(
        || format!("{:?}", world.try_run(&line)),
        || Some(world.try_run(&line)).filter(|outcome| outcome.code == 0),
    )
    .stdout
}

/// `before` runs in the real home, and `inside` in the container.
fn postgres_comes_back(before: &str, inside: &str) {
    let world = container(&format!("{POSTGRES}; {before}"));
    let real = super::real_home(&world);
    step(&world, &format!("{POSTGRES}; {inside}"));
    world.run(&format!("exec app --detach -- sh -c '{POSTGRES}; exec postgres -D ~/data -k /tmp'"));
    query(&world, "CREATE TABLE orders AS SELECT generate_series(1, 500) AS n");
    step(
        &world,
        "psql -h 127.0.0.1 -U shop postgres -c 'DELETE FROM orders WHERE n > 5; ALTER TABLE orders RENAME TO gone'",
    );
    assert_eq!(query(&world, "SELECT count(*) FROM gone"), "5\n");

    let migration = world
        .json("step ls app")
        .as_array()
        .unwrap()
        .iter()
        .find(|step| step["line"].to_string().contains("DELETE"))
        .unwrap()["step"]
        .clone();
    let undone = world.json(&format!("undo app --step {migration} -y"));
    assert_eq!(
        fields(&undone["processes"]["restarted"], &["step", "ports"]),
        ["2 [5432]"],
        "{undone}\n{}",
        world.run("step show app 2")
    );
    assert_eq!(query(&world, "SELECT count(*) FROM orders"), "500\n");
    world.run("redo app -y");
    assert_eq!(query(&world, "SELECT count(*) FROM gone"), "5\n");
    assert_eq!(super::real_home(&world), real);
}

#[test]
fn postgres_runs_again_with_its_rows_after_a_migration_is_undone() {
    postgres_comes_back("", "initdb -NU shop ~/data");
}

#[test]
fn so_does_a_database_from_the_real_home() {
    postgres_comes_back("initdb -NU shop ~/data", "true");
}

#[test]
fn a_server_that_belay_cannot_start_again_is_not_ended_unasked() {
    let world = container("");
    step(
        &world,
        &format!("{POSTGRES}; initdb -NU shop ~/data; pg_ctl -D ~/data -o '-k /tmp' -l ~/log start"),
    );
    query(&world, "CREATE TABLE orders (n int)");
    assert_refused(&world, "undo app -y", "is using the PostgreSQL database");
    assert_eq!(world.inside("app", "pg_isready -qh 127.0.0.1 && echo up"), "up");
    assert_has(&world.run("undo app -y --force"), "ended `");
    assert_eq!(running(&world), [""; 0]);
}

#[test]
fn a_busy_writer_is_held_still_while_its_files_are_read() {
    let world = container("");
    // Each pass writes one number over the whole file, so a copy of one moment has at most two numbers.
    let writer = "import itertools, os
file = os.open(os.path.expanduser('~/busy'), os.O_RDWR | os.O_CREAT)
for number in itertools.count():
    for block in range(2000): os.pwrite(file, b'%4095d\\n' % number, 4096 * block)";
    world.write("project/writer.py", writer);
    world.run("exec app --detach -- python3 writer.py");
    for _ in 0..3 {
        let saved = world.json("checkpoint app");
        assert_eq!(saved["warnings"], serde_json::json!([]));
        let numbers = world.sh(&format!("$BELAY cat app ~/busy --at {} | uniq | wc -l", saved["id"]));
        assert!(["1\n", "2\n"].contains(&&*numbers), "{numbers}");
    }
    assert_has("R S D", &world.inside("app", "ps -C python3 -o state="));
}

#[test]
fn the_dashboard_gives_a_step_that_leaves_a_server_its_own_files() {
    let world = World::for_containers("");
    world.run("sandbox create app --container .");
    world.run("exec app -- sh -c 'echo 1 > made; sleep 1000 >/dev/null 2>&1 &'");
    belay_tests::eventually(
        || "the watcher's checkpoint".to_owned(),
        || (world.json("sandbox show app")["checkpoints"] == 2).then_some(()),
    );
    world.run("exec app -- touch later");
    let dashboard = belay_tests::Terminal::open(&world, &[], (160, 40));
    dashboard.see(&["touch later"]).press("/sleep\r").see(&["made"]).see_no("outside edits");
    let text = dashboard.text();
    assert!(text.find("touch later") < text.find("echo 1 > made"), "{text}");
}
