//! `history`, `search` and `ls --deleted`.

use belay_tests::World;

use crate::{assert_has, assert_refused, fields};

#[test]
fn history_follows_renames_names_each_maker_and_has_abandoned_branches() {
    let world = World::new();
    world.sh("echo unrelated > draft");
    world.track();
    world.run("exec -- rm draft");
    world.run("exec -- sh -c 'seq 100 120 > draft'");
    world.sh("echo mine >> draft");
    world.run("exec -- touch other");
    world.run("exec -- sh -c 'mkdir docs; mv draft docs/plan; echo more >> docs/plan'");
    world.run("exec -- chmod 600 docs/plan");
    world.sh("echo lost > docs/plan");
    world.run("rewind --to @~1 -y");
    world.run("exec -- mv docs/plan final");
    let history = |path: &str| {
        fields(&world.json(&format!("history app {path}")), &["change", "old_path", "path", "command"])
    };
    assert_eq!(
        history("docs/plan"),
        [
            "added null draft sh -c 'seq 100 120 > draft'",
            "modified null draft null",
            "renamed draft docs/plan sh -c 'mkdir docs; mv draft docs/plan; echo more >> docs/plan'",
            "metadata null docs/plan chmod 600 docs/plan",
            "modified null docs/plan null",
            "renamed docs/plan final mv docs/plan final",
        ]
    );
    assert_eq!(history("final"), history("docs/plan"));
    assert_eq!(history("docs").len(), 4);
    assert_refused(&world, "history app nothing", "no checkpoint of app has nothing");

    // The time that it prints leads back to that version, in any zone.
    let script = r#"export TZ=Asia/Kathmandu; "$BELAY" cat app docs/plan --at "$("$BELAY" history app final | tail -n 2 | head -n 1 | awk '{print $2, $3}')""#;
    assert_eq!(world.sh(script), "lost\n");
}

#[test]
fn search_reads_each_content_once_in_any_encoding_and_obeys_none() {
    let world = World::new();
    world.sh(r"printf 'a\r\nthe Key\r\n' | tee crlf copy; printf 'caf\xe9 key\n' > latin; printf 'key\0' > binary
        printf '\xff\xfek\0e\0y\0\n\0' > wide; printf 'key \e[2J\n' > escape; mkdir skipped; echo key > skipped/a; echo skipped > .belayignore
        (seq 1300000; head -c 9000000 /dev/zero | tr '\0' x; echo key; echo last key) > large");
    world.track();
    let search =
        |flags: &str| fields(&world.json(&format!("search app {flags}")), &["checkpoint", "path", "line"]);
    assert_eq!(search("'Key$'"), ["null copy 2", "null crlf 2"]);
    assert_eq!(search("'é key' --at 0 --encoding latin1"), ["app-ckpt-0 latin 1"]);
    assert_eq!(
        search("key wide binary large"),
        ["null binary null", "null large 1300001", "null large 1300002", "null wide 1"]
    );
    assert_eq!(world.run(r"search app '\[2J' escape"), "escape:1:key ␛[2J\n");

    world.sh("rm large binary latin wide escape; mv crlf moved; : > .belayignore");
    world.run("checkpoint");
    world.sh("echo KEY > unsaved; rm copy");
    assert_eq!(
        search("-i '^(the )?key$' --all"),
        [
            "app-ckpt-0 copy 2",
            "app-ckpt-0 crlf 2",
            "app-ckpt-0 wide 1",
            "app-ckpt-1 moved 2",
            "app-ckpt-1 skipped/a 1",
            "null unsaved 1"
        ]
    );
    assert_has(
        &world.try_run("search app absent --all crlf copy moved").stderr,
        "no match in 1 distinct file",
    );
    assert_refused(&world, "search app 'a(b'", "unclosed group");
}

#[test]
fn deleted_paths_are_listed_with_the_last_checkpoint_that_has_them() {
    let world = World::new();
    world.sh("mkdir d; touch a b d/c; ln -s a link");
    world.track();
    world.run("exec -- rm a link");
    world.run("exec -- rm -r d");
    world.sh("rm b; touch new");
    let list = |flags: &str| fields(&world.json(&format!("ls app {flags} --deleted")), &["path", "last_in"]);
    assert_eq!(list("."), ["a app-ckpt-0", "b app-ckpt-2", "d app-ckpt-1", "link app-ckpt-0", "new null"]);
    assert_eq!(list("--at 1"), ["a app-ckpt-0", "b null", "d null", "link app-ckpt-0"]);
    assert_eq!([list("d"), list("d/c")], [["d/c app-ckpt-1"]; 2]);
    assert_has(&world.run("ls app --deleted"), "link → a  deleted; last in app-ckpt-0");
    assert_refused(&world, "ls app never --deleted", "does not exist");
}
