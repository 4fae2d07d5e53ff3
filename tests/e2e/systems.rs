//! belay on other systems, for which the build with the portable `sys` stands. `tests/cross` does more.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use belay_tests::{Background, Outcome, World, eventually, started};

use crate::inventory::{Times, inventory};
use crate::{assert_has, assert_refused, fields};

#[test]
fn the_core_passes_with_the_portable_sys() {
    let core = "folder::a_wrecked folder::a_deleted restore::only undo::choices:: undo::addressing:: blame:: comments:: remotes::only merge_forks::a_conflict terminal::";
    let mut tests = Command::new(std::env::current_exe().unwrap());
    tests
        .args(["--test-threads", "1", "--skip", "machine"])
        .args(core.split(' '))
        .env("BELAY_BIN", World::new().portable().program());
    assert_has(&Outcome::of(&mut tests).succeeded(core), " passed; 0 failed");
}

#[test]
fn what_a_system_cannot_do_is_refused_in_one_sentence_and_listed_by_doctor() {
    let world = World::new().portable();
    world.sh("echo 1 > a; mkdir -p task/tests; cd task; touch task.toml instruction.md tests/test.sh");
    world.track();
    for (line, why) in [
        ("sandbox create web", "machines need Linux on x86-64, and this is"),
        ("setup -y", "machines need Linux on x86-64"),
        ("eval task -- true", "machines need Linux on x86-64"),
        ("sandbox create box --container .", "containers need Linux, and this is"),
        ("agent run --name other -y -- true", "nothing can isolate an agent here"),
        ("shell --at 0", "shells in the past need Linux"),
    ] {
        assert_refused(&world, line, why);
    }
    assert_eq!(fields(&world.json("sandbox ls"), &["name"]), ["app"]);
    let checks = fields(&world.json("doctor")["checks"], &["name", "status"]);
    assert_eq!(checks, ["settings ok", "system limited", "system limited", "system limited", "store ok"]);
}

#[test]
fn a_file_that_may_be_open_for_writing_is_not_replaced() {
    let world = World::new().portable();
    world.sh("echo 1 | tee log other");
    world.track();
    world.sh("echo 2 >> log");
    let writer = Background(started(
        world.command("sh").args(["-c", "exec 3>> log; echo ready; exec sleep 1000"]).stdin(Stdio::null()),
    ));
    assert_refused(&world, "rewind -y", "has log open");
    drop(writer);

    assert_has(
        &world.sh("! PATH=/nowhere $BELAY rewind --to 0 -y 2>&1"),
        "does not tell which files are open",
    );
    assert_eq!(world.read("project/log"), "1\n2\n");
    world.sh("PATH=/nowhere $BELAY rewind --to 0 --force -y");
    assert_eq!(world.read("project/log"), "1\n");
}

#[test]
fn a_folder_behind_a_link_is_watched_with_a_store_whose_path_is_too_long_for_a_socket() {
    let mut world = World::new().portable();
    world.set("BELAY_HOME", world.path("long".repeat(40)).to_str().unwrap());
    world.sh("ln -s project ../link; cd ../link; $BELAY sandbox create app --folder $PWD; $BELAY watch --detach; echo 1 > a");
    eventually(
        || "the watcher's checkpoint".to_owned(),
        || (world.json("sandbox show app")["checkpoints"] == 2).then_some(()),
    );
    assert_eq!(
        fields(&serde_json::json!([world.json("sandbox show app")]), &["watched", "watch_problem"]),
        ["everything null"]
    );
    world.sh("cd ../link; $BELAY exec -- rm $PWD/a; $BELAY undo -y; $BELAY cat $PWD/a; $BELAY watch --stop");
    assert_eq!(world.read("project/a"), "1\n");
}

/// The other build is the portable one, unless `tests/cross` names one for another processor.
#[test]
fn a_store_that_one_build_wrote_is_used_by_another() {
    let other = std::env::var_os("BELAY_OTHER_BIN")
        .map_or_else(|| World::new().portable().program().to_owned(), PathBuf::from);
    let mut world = World::new();
    let builds = [world.program().to_owned(), other];
    world.sh("seq 99999 > large; mkfifo pipe; ln -s large link; sqlite3 app.db 'CREATE TABLE t (a)'");
    world.init_repository();
    world.track();
    for turn in [0, 1, 0] {
        let before = inventory(&world.project(), Times::Without);
        world = world.running(&builds[turn]);
        world.run("exec -- sh -c 'rm large pipe; echo 1 > new; git commit -qam gone'");
        world = world.running(&builds[1 - turn]);
        world.sh("$BELAY check; $BELAY log verify; $BELAY rewind --to 0 -y");
        assert_eq!(inventory(&world.project(), Times::Without), before);
    }
}

#[test]
fn a_machine_is_browsed_and_kept_whole_where_it_cannot_run() {
    let world = World::with_image();
    world.sh("$BELAY sandbox create web --mount .:/work; $BELAY exec web -- sh -c 'echo 1 | tee /work/a /etc/own'; $BELAY export web ../web.belay");
    let other = World::new().portable();
    other.run(&format!("import {:?}", world.path("web.belay")));
    other.sh("$BELAY prune web -y; $BELAY check");
    assert_eq!([other.run("cat web /work/a"), other.run("cat web /etc/own")], ["1\n"; 2]);
    assert_has(&other.run("diff web 0"), "/etc/own");
    for line in ["exec web -- true", "rewind web --to 0 -y", "fork web copy"] {
        assert_refused(&other, line, "machines need Linux on x86-64");
    }
    assert_eq!(fields(&other.json("sandbox ls"), &["name", "state"]), ["web stopped"]);
}
