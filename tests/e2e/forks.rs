//! New sandboxes from checkpoints.

use std::path::Path;

use belay_tests::{Terminal, World};

use crate::inventory::{Times, inventory};
use crate::machine::{SERVICES, ask_in};
use crate::{assert_has, fields};

#[test]
fn a_machines_fork_has_its_processes_and_shares_nothing_that_can_change() {
    let world = World::with_image().unprivileged();
    world.sh("echo start > log; mkdir locked; touch locked/a; chmod 555 locked");
    world.run("sandbox create web --mount .:/work --allow a.test");
    world.inside("web", SERVICES);
    let commit = "git -c user.name=belay -c user.email=belay@example.com commit -q --allow-empty -m first";
    world.inside("web", &format!("cd /work; git init -q; {commit}; git worktree add -q tree"));
    world.inside("web", "mkfifo lines done; (exec 3>>/work/log 4<>lines; while read -r line <&4; do echo $line >&3; echo > done; done) &");
    assert_eq!(ask_in(&world, "web", "counter", ""), "1");
    world.run("checkpoint web --label base");
    assert_eq!(ask_in(&world, "web", "counter", ""), "2");
    world.sh("echo later >> log");

    let first = world.json("fork web one --from base");
    world.run("fork web two --from base --folder ../second");
    assert_eq!(fields(&first["network"], &["target"]), ["a.test"]);
    let mut drawn = std::collections::HashSet::new();
    for name in ["one", "two"] {
        assert_eq!(
            [ask_in(&world, name, "counter", ""), ask_in(&world, name, "client", "DBSIZE")],
            ["2", ":2"]
        );
        let script =
            "hostname > lines; cat done /work/log /etc/hostname; getent hosts $(hostname) | cut -d ' ' -f 1";
        assert_eq!(world.inside(name, script), format!("start\n{name}\n{name}\n127.0.0.1"));
        assert!(drawn.insert(world.inside(name, "od -An -N16 -x /dev/urandom")));
    }
    assert_eq!(world.inside("one", "git -C /work/tree log --format=%s"), "first");
    assert_eq!(world.sh("cat log ../second/log"), "start\nlater\nstart\ntwo\n");

    world.run("sandbox stop web");
    world.sh("echo stopped >> log");
    world.run("fork web three");
    assert_eq!(world.json("sandbox show web")["state"], "stopped");
    world.run("sandbox rm web -y");
    assert_eq!(
        [ask_in(&world, "three", "counter", ""), world.inside("three", "tail -n 1 /work/log")],
        ["3", "stopped"]
    );
    world.run("rewind one -y");
    assert_eq!(world.inside("one", "cat /work/log"), "start");

    let copy = Path::new(first["mounts"][0]["host"].as_str().unwrap());
    assert!(copy.join("log").exists());
    world.sh("\"$BELAY\" sandbox rm one -y; \"$BELAY\" sandbox rm two -y; test -e ../second/log; chmod -R u+w . ../second");
    assert!(!copy.exists());
}

#[test]
fn a_folder_forks_into_a_new_directory_and_never_over_an_old_one() {
    let world = World::new();
    world
        .sh("mkdir sub; echo a > sub/a; ln sub/a twin; ln -s sub/a link; chmod 600 twin; echo big > skipped");
    world.run("sandbox create app --folder . --exclude skipped");
    let mut first = inventory(&world.project(), Times::With);
    first.remove(Path::new("skipped"));
    world.sh("echo b > sub/a; mkdir ../taken; touch ../taken/mine");

    assert_has(&world.try_run("fork app old --from 0").stderr, "skipped is not copied");
    assert_eq!(inventory(&world.path("old"), Times::With), first);
    world.run("fork app new --folder ../deep/er");
    assert_eq!(world.sh("cat ../deep/er/twin"), "b\n");
    assert_eq!(world.json("checkpoint ls new")[0]["label"], "fork of app-ckpt-1");
    for (line, message) in [
        ("fork app taken", "is not an empty directory"),
        ("fork app x --folder ../absent/../taken", "is not an empty directory"),
        ("fork app x --folder inside", "lies inside the original"),
        ("fork app old --folder ../x", "already a sandbox named old"),
        ("fork app x --from 9", "9"),
    ] {
        assert_has(&world.try_run(line).stderr, message);
    }
    assert_eq!(world.sh("ls ../taken; test ! -e inside; test ! -e ../x"), "mine\n");

    let terminal = Terminal::open(&world, &[], (160, 48));
    terminal
        .see(&["outside edits"])
        .press("1j")
        .see(&["fork of app-ckpt-1"])
        .press("f")
        .see(&["name › new-0"])
        .press("x\r")
        .see(&["new-0x is ready"]);
    assert_eq!(world.sh("cat ../deep/new-0x/twin"), "b\n");
}

#[test]
fn a_fork_keeps_no_pointer_into_the_original_repository() {
    let world = World::new();
    world.sh("git config --global user.name belay; git config --global user.email belay@example.com
        git init -q; git commit -q --allow-empty -m first; git worktree add -q ../linked; git config core.worktree \"$PWD\"");
    world.track();
    world.run("sandbox create linked --folder ../linked");
    assert_has(
        &world.try_run("fork linked a").stderr,
        ".git is not copied: it points into the original repository",
    );
    world.run("fork app b");
    assert_eq!(world.sh("ls -A ../a; cd ../b; git worktree list | wc -l; basename $(git rev-parse --show-toplevel); git log --format=%s"), "1\nb\nfirst\n");
    assert_eq!(world.sh("git worktree list | wc -l"), "2\n");
}
