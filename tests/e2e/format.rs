//! What a released belay stored must open, whole, in this one.

use std::fs::{self, File};

use belay_tests::{Background, World, eventually, started};
use serde_json::Value;

use crate::machine::machine;
use crate::{assert_has, assert_refused, fields};

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/format-1");
/// It speaks protocol 9, and notes the number of each request.
const OTHER_SUPERVISOR: &str = r#"
import fcntl, os, socket
home = os.environ["HOME"]
os.chdir(home + "/store/sandboxes/1")
alive = open("supervisor.lock", "w")
fcntl.flock(alive, fcntl.LOCK_EX)
listener = socket.create_server("socket", family=socket.AF_UNIX)
print("ready", flush=True)
request = 0
while request == 0:
    client, _ = listener.accept()
    stuffed = client.recv(4096)
    request = stuffed[2] if stuffed[1] > 1 else 0
    print(request, end="", file=open(home + "/asked", "a"), flush=True)
    client.send(b"\0\1\1\2\x09\0" if request == 0 else b"\0\1\3\1\4\0")
"#;

/// Later versions may add fields.
fn is_within(old: &Value, new: &Value) -> bool {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            old.iter().all(|(name, old)| new.get(name).is_some_and(|new| is_within(old, new)))
        }
        (Value::Array(old), Value::Array(new)) => {
            old.len() == new.len() && old.iter().zip(new).all(|(old, new)| is_within(old, new))
        }
        _ => old == new,
    }
}

fn assert_answers_as_before(world: &World, name: &str) {
    world.sh(&format!("tar -C .. --no-same-owner -xf {FIXTURE}/{name}.tar"));
    let answers = fs::read_to_string(format!("{FIXTURE}/{name}.answers")).unwrap();
    for [line, answer] in Vec::from_iter(answers.lines()).as_chunks().0 {
        let now = world.json(line);
        assert!(is_within(&serde_json::from_str(answer).unwrap(), &now), "{line}: {now}");
    }
}

fn assert_files_are_whole(world: &World) {
    let look = "cat src/*; stat -c '%n %F %a %h' run link pipe; readlink link; stat -c %s sparse; tail -c 3 sparse; echo; ls -A | xargs";
    let rest = "run regular file 755 2\nlink symbolic link 777 1\npipe fifo 644 1\nsrc/shop.py\n300003\nend\n.belayignore link pipe run sparse src twin\n";
    for (number, sources) in
        ["total = 1\n", "total = 2\n", "total = 2\n", "total = 2\ntax\n"].iter().enumerate()
    {
        world.run(&format!("fork app f{number} --from {number} --folder f{number}"));
        assert_eq!(world.sh(&format!("cd f{number}; {look}")), format!("{sources}{rest}"));
    }
    assert_eq!(world.json("check")["ok"], true);
}

#[test]
fn a_store_of_format_1_opens_whole() {
    let world = World::new();
    assert_answers_as_before(&world, "store");
    assert_files_are_whole(&world);
}

#[test]
fn an_upgraded_catalog_has_the_tables_and_indexes_of_a_new_one() {
    let schema = |world: &World| {
        world.sh(r#"sqlite3 ../store/catalog.db 'PRAGMA user_version' "SELECT type, name FROM sqlite_schema" \
            'SELECT s.name, c.name, c.type, c."notnull", c.pk FROM sqlite_schema s, pragma_table_info(s.name) c' | sort"#)
    };
    let (upgraded, new) = (World::new(), World::new());
    assert_answers_as_before(&upgraded, "store");
    new.track();
    assert_eq!(schema(&upgraded), schema(&new));
}

#[test]
fn steps_of_format_1_are_numbered_and_can_be_undone() {
    let (store, archive) = (World::new(), World::new());
    assert_answers_as_before(&store, "store");
    store.sh("$BELAY fork app copy --folder ../copy; $BELAY sandbox rm copy -y; $BELAY sandbox relocate app ../copy");
    archive.run(&format!("import {FIXTURE}/app.belay --folder ../copy"));
    for world in [store, archive] {
        assert_eq!(
            fields(&world.json("step ls app"), &["step", "run", "state", "undone"])[..2],
            ["1 null ended false", "2 app-run-1 ended true"]
        );
        world.run("rewind app --to 3 -y");
        let undone = world.try_run("undo app --step 1 -y");
        assert_eq!(undone.code, 3);
        assert_has(&undone.stderr, "not put back: secret (not saved: forgotten)");
        assert_eq!(world.sh("cat ../copy/src/*"), "total = 1\ntax\n");
        world.run("exec app -- touch new");
        assert_eq!(fields(&world.json("step ls app --last 1"), &["step"]), ["4"]);
    }
}

/// Its packs are too large to keep, so `check` reads each record and then finds them missing.
#[test]
fn a_machines_catalog_of_format_1_is_understood() {
    let world = World::new();
    assert_answers_as_before(&world, "machine");
    assert_has(&world.try_run("check").stdout, "affected, 4 of 4");
}

#[test]
fn an_archive_of_format_1_opens_whole() {
    let world = World::new();
    world.run(&format!("import {FIXTURE}/app.belay"));
    assert_eq!(world.json("run show app-run-1")["decision_note"], "as asked");
    assert_files_are_whole(&world);
}

#[test]
fn a_supervisor_of_another_version_is_asked_only_to_stop() {
    let world = World::new();
    assert_answers_as_before(&world, "machine");
    world.sh("mkdir -p ../store/sandboxes/1");
    let _supervisor = Background(started(world.command("python3").args(["-c", OTHER_SUPERVISOR])));
    assert_refused(&world, "checkpoint web", "started by another version");
    world.run("sandbox stop web");
    assert_eq!(world.read("asked").trim_start_matches('0'), "1");
}

#[test]
fn watchers_end_for_an_upgrade_and_machines_do_once_they_are_saved() {
    let world = machine();
    world.track();
    world.run("watch app --detach");
    world.inside("web", "echo kept > /dev/shm/note");
    let in_use = File::open(world.store().join("locks/format")).unwrap();
    assert!(in_use.try_lock().is_err());

    world.sh("touch ../store/locks/upgrade");
    let wanted = File::open(world.store().join("locks/upgrade")).unwrap();
    world.configure("[store]\nmax_size = \"1M\"");
    world.run("sandbox ls");
    wanted.lock().unwrap();
    let has_failed =
        || world.read("store/sandboxes/1/supervisor.log").contains("over its limit").then_some(());
    eventually(|| "the save to fail".to_owned(), has_failed);
    wanted.unlock().unwrap();
    world.configure("");
    assert_eq!(world.inside("web", "sleep 3; cat /dev/shm/note"), "kept");

    wanted.lock().unwrap();
    eventually(|| "the store to be free".to_owned(), || in_use.try_lock().ok());
    wanted.unlock().and_then(|()| in_use.unlock()).unwrap();
    assert_eq!(world.json("sandbox show web")["state"], "stopped");
    assert_eq!(world.inside("web", "cat /dev/shm/note"), "kept");
}
