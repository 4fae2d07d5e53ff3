//! The directory of a database other than SQLite goes back whole or not at all.

use std::os::unix::process::CommandExt;

use belay_tests::{Background, World, eventually};

use super::{assert_conflict, contents, undo_step};
use crate::assert_has;

#[test]
fn a_later_change_anywhere_in_such_a_directory_is_a_conflict_for_all_of_it() {
    for (system, marks) in [
        ("PostgreSQL", "mkdir global; touch PG_VERSION"),
        ("MySQL", "touch ibdata1"),
        ("LevelDB or RocksDB", "touch CURRENT MANIFEST-000002"),
        ("LMDB", "touch data.mdb lock.mdb"),
        ("Redis", "touch appendonly.aof.manifest"),
    ] {
        let world = World::new();
        world.sh(&format!("mkdir db; cd db; {marks}; echo 1 | tee table index"));
        world.track();
        world.conversation("one").run("sh -c 'echo 2 > $0' db/table");
        world.sh("echo 2 > db/index; echo 2 > db/new");
        assert_conflict(&world, "db/table", "db: the database has changed since, and can only go back whole");
        assert_has(
            &undo_step(&world, "db/table", "--overwrite"),
            &format!("restores the whole {system} database"),
        );
        assert_eq!(contents(&world), "db/index:1 db/table:1");
    }
}

#[test]
fn a_real_servers_directory_goes_back_only_once_the_server_has_stopped() {
    let world = World::new();
    let redis = |line: &str| world.sh(&format!("redis-cli -s ../socket {line} 2>&1 || true"));
    let serve = || {
        // One program is both. Debian's package of the server would also start it as a service.
        let mut server = world.command("redis-check-rdb");
        server
            .arg0("redis-server")
            .args("--port 0 --unixsocket ../socket --save  --appendonly yes --appendfsync always".split(' '));
        let server = Background(server.stdout(std::process::Stdio::null()).spawn().unwrap());
        eventually(|| "Redis".to_owned(), || (redis("ping") == "PONG\n").then_some(server.0.id()));
        server
    };
    let server = serve();
    redis("set kept 1");
    world.track();
    world.conversation("one").run("redis-cli -s ../socket flushall");
    let refusal = world.try_run("undo -y");
    assert_eq!(refusal.code, 1);
    assert_has(&refusal.stderr, "is using the Redis database in appendonlydir");
    drop(server);
    world.run("undo -y");
    let _server = serve();
    assert_eq!(redis("get kept"), "1\n");
}
