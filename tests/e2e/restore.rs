//! `belay restore`, and its keys in the dashboard.

use belay_tests::{Terminal, World};

use crate::dashboard::WIDE;
use crate::inventory::{Times, inventory};
use crate::{assert_has, assert_refused, fields, numbers};

#[test]
fn only_the_paths_go_back_and_redo_takes_that_back() {
    let world = World::new();
    world
        .sh("mkdir -p d/e gone/deep; echo 1 | tee a b d/e/f gone/deep/g gone/h; chmod 700 gone; chmod 600 a");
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

    world.sh("cd ..; rm -r project");
    world.run("restore app b --from 0 -y");
    assert_eq!(world.sh("ls; cat b"), "b\n1\n");
}

#[test]
fn what_could_not_be_taken_back_is_refused() {
    let world = World::new();
    world.sh("mkdir d e; echo 1 | tee a d/b e/c open; ln -s d link");
    world.track();
    world.sh("echo a > .belayignore; echo 2 | tee a open; rm -r e; touch e");
    world.run("checkpoint");
    let before = inventory(&world.project(), Times::With);
    for (path, why) in [
        ("a", "is not saved now"),
        ("new", "does not exist"),
        ("link/b", "is a link"),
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
    world.inside("web", "mkdir -p /srv/d; cd /srv/d; echo secret > a; chown 7:8 a; chmod 640 a; ln -s a b; echo 1 | tee /work/m /work/n /root/x");
    world.run("checkpoint web --label good");
    world.inside("web", "rm -r /srv/d/a /work/m; touch /srv/d/new; echo 2 | tee /work/n /root/x; sleep 999 & echo $! > /root/pid");
    for path in ["/", "/proc/1"] {
        assert_ne!(world.try_run(&format!("restore web {path} --from good -y")).code, 0);
    }
    world.run("restore web /srv/d /work/m --from good -y");
    let look = "kill -0 $(</root/pid); cd /srv; ls -A . d | xargs; stat -c '%u:%g %a' d/a; cat d/b /work/m /work/n /root/x";
    assert_eq!(world.inside("web", look), ".: d d: a b\n7:8 640\nsecret\n1\n2\n2");
    assert_eq!(fields(&world.json("history web /srv/d/a"), &["change"]), ["added", "removed", "added"]);
    assert_eq!(fields(&world.json("search web ^secret$ --all /srv /work"), &["path"]), ["/srv/d/a"]);
    world.run("redo web -y");
    assert_eq!(world.inside("web", "ls /srv/d /work | xargs"), "/srv/d: b new /work: n");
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
    terminal.see(&["restored note from app-ckpt-1"]).see(&["after a restore"]).see(&["+ two"]);
    terminal
        .press("H")
        .see(&["History of note"])
        .see(&["modified", "you $ sed"])
        .see(&["removed", "you $ rm note"]);
    terminal.press("Go").see(&["reverts  note"]).press("\r").see(&["restored note from app-ckpt-0"]);
    assert_eq!(world.sh("cat note stays"), "one\n");
    terminal.see(&["+ one"]).press("H").see(&["you $ sed"]).press("Gk\r").see(&["app-ckpt-0 → app-ckpt-1"]);
}
