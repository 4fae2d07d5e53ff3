//! `belay restore`, and its keys in the dashboard.

use belay_tests::{Terminal, World};

use crate::dashboard::WIDE;
use crate::inventory::{Times, inventory};
use crate::{assert_has, assert_refused, fields, numbers};

#[test]
fn only_the_paths_go_back_and_redo_takes_that_back() {
    let world = World::new();
    world
        .sh("mkdir -p d/e gone/deep; echo 1 | tee a b d/e/f gone/deep/g gone/h; chmod 700 gone; chmod 600 a; ln -s d link");
    world.track();
    let directory = inventory(&world.project().join("d"), Times::Without);
    world.run("exec -- sh -c 'echo 2 | tee a b d/new; chmod 644 a; rm -r gone d/e'");
    world.sh("echo unsaved >> a");
    let before = inventory(&world.project(), Times::Without);
    let line = "restore app a d gone/deep/g --from 0";
    assert_has(&world.run(&format!("{line} --dry-run")), "removes  d/new");
    assert_refused(&world, line, "pass -y");
    assert_eq!(inventory(&world.project(), Times::Without), before);

    let untouched = world.sh("stat -c '%i %y' b");
    world.run(&format!("{line} -y"));
    assert_eq!(world.sh("cat a b gone/deep/g; ls gone; stat -c %a a gone"), "1\n2\n1\ndeep\n600\n700\n");
    assert_eq!(
        (inventory(&world.project().join("d"), Times::Without), world.sh("stat -c '%i %y' b")),
        (directory, untouched)
    );
    assert_eq!(world.json("diff app @")["files"], serde_json::json!([]));
    assert_has(&world.run("log --last 1"), "a d gone/deep/g from app-ckpt-0");
    world.run("redo -y");
    assert_eq!(inventory(&world.project(), Times::Without), before);

    assert_has(&world.run("restore app link/e/f --from 0 --dry-run"), "restores d/e/");
    assert_refused(&world, "restore app a --from '1h ago'", "history, which begins at");
    world.sh("cd ..; rm -r project");
    world.run("restore app b --from 0 -y");
    assert_eq!(world.sh("ls; cat b"), "b\n1\n");
}

#[test]
fn what_could_not_be_taken_back_is_refused() {
    let world = World::new();
    world.sh("mkdir e; echo 1 | tee a e/c open");
    world.track();
    world.sh("echo a > .belayignore; echo 2 | tee a open; rm -r e; touch e");
    world.run("checkpoint");
    let before = inventory(&world.project(), Times::With);
    for (path, why) in [
        ("a", "is not saved now"),
        ("new", "does not exist"),
        ("e/c", "not a directory now"),
        ("../x", "outside"),
    ] {
        assert_refused(&world, &format!("restore app {path} --from 0 -y"), why);
    }
    assert_has(
        &world.sh("exec 3<>open; ! \"$BELAY\" restore app open --from 0 -y 2>&1 3>&-"),
        "open for writing",
    );
    assert_eq!((inventory(&world.project(), Times::With), numbers(&world, "app")), (before, vec![0, 1]));
}

#[test]
fn a_running_machine_gets_paths_back_on_its_disk_and_in_a_mount() {
    let world = World::with_image().unprivileged();
    world.run("sandbox create web --mount .:/work");
    let before = "mkdir -p /srv/d/cache /srv/own/deep; cd /srv/d; echo secret > a; chown 7:8 a ../own; chmod 640 a; chmod 700 ../own
        ln -s a b; ln -s /work /srv/w; echo 1 | tee same ../own/deep/f ../own/g /work/m /work/n /root/x";
    world.inside("web", before);
    world.run("checkpoint web --label good");
    let damage = "cd /srv/d; rm -r a b ../own /work/m; mkdir -p 'b/c d'; chmod 700 .; echo 2 | tee /work/n /root/x
        for place in cache 'b/c d'; do mount -t tmpfs none \"$place\"; echo kept > \"$place/p\"; done; sleep 999 < same & echo $! > /root/pid";
    world.inside("web", damage);
    assert_refused(&world, "restore web / --from good -y", "other filesystems");
    assert_refused(&world, "restore web /srv/d --from good -y", "mounted at /srv/d/b/c d");
    assert_eq!(world.inside("web", "cd /srv/d; test ! -e a; cat b/*/p; umount b/*"), "kept");

    world.run("restore web /srv/d /srv/own/deep/f /srv/w/m --from good -y");
    let look =
        "cd /srv; readlink /proc/$(</root/pid)/{cwd,fd/0}; ls d own | xargs; stat -c '%u:%g %a' d d/a own
        cat d/b d/cache/p /work/m /work/n /root/x; test ! -e /.belay-restore";
    assert_eq!(
        world.inside("web", look).lines().collect::<Vec<_>>(),
        [
            "/srv/d",
            "/srv/d/same",
            "d: a b cache same own: deep",
            "0:0 755",
            "7:8 640",
            "7:8 700",
            "secret",
            "kept",
            "1",
            "2",
            "2"
        ]
    );
    assert_eq!(fields(&world.json("history web /srv/d/a"), &["change"]), ["added", "removed", "added"]);
    assert_eq!(fields(&world.json("search web ^secret$ --all /srv /work"), &["path"]), ["/srv/d/a"]);
    world.run("redo web -y");
    assert_eq!(world.inside("web", "ls /srv/d /work | xargs"), "/srv/d: b cache same /work: n");
}

#[test]
fn keys_show_a_files_history_and_restore_a_version() {
    let world = World::new();
    world.sh("echo one > note");
    world.track();
    world.run("exec -- sed -i s/one/two/ note");
    world.run("exec -- rm note");
    world.sh("touch stays");
    let terminal = Terminal::open(&world, &[], WIDE);
    terminal.see(&["− two"]).press("o").see(&["as it was at app-ckpt-1"]).see(&["restores note"]).press("\r");
    terminal.see(&["restored note from app-ckpt-1"]).see(&["after a restore"]).see(&["▌", "rm note"]);
    terminal
        .press("H")
        .see(&["History of note"])
        .see(&["modified", "you $ sed"])
        .see(&["removed", "you $ rm note"]);
    terminal.press("Go").see(&["reverts  note"]).press("\r").see(&["restored note from app-ckpt-0"]);
    assert_eq!(world.sh("cat note stays"), "one\n");
    terminal
        .see(&["@ 6"])
        .press("@")
        .see(&["+ one"])
        .press("H")
        .see(&["you $ sed"])
        .press("Gk\r")
        .see(&["app-ckpt-0 → app-ckpt-1"]);
}
