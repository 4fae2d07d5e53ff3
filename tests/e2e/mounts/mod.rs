//! Host folders in a machine, run without root.

mod events;
mod random;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Stdio;

use belay_tests::{World, eventually, is_alive};
use rustix::process::{Pid, Signal, kill_process};

use crate::inventory::{Times, inventory};
use crate::machine::host_processes;
use crate::{assert_has, fields};

/// Works in `/work/sub` with `log` open there, and another file that it has deleted. Each line is a command for it.
const WORKER: &str = "mkfifo /root/in /root/out; cd /work/sub
    (exec 3>>log 4<>scratch 5</work/notes 6<>/root/in; rm scratch; echo unnamed >&4
     while read -r line <&6; do eval \"$line\" > /root/out 2>&1 || true; done) &";

fn mounted(script: &str) -> World {
    let world = World::with_image().unprivileged();
    world.sh(script);
    world.run("sandbox create web --mount .:/work");
    world
}

fn tell(world: &World, line: &str) -> String {
    world.inside("web", &format!("echo '{line}' > /root/in; cat /root/out"))
}

#[test]
fn edits_show_on_both_sides_and_in_diffs_and_belong_to_the_host_user() {
    let world = mounted("echo one > a; mkdir gone; echo x > gone/x");
    assert_eq!(world.inside("web", "cat /work/a /work/gone/x; ls /work"), "one\nx\na\ngone");
    // At once, while the guest still has all of that cached.
    world.sh("echo a longer line > a; rm -r gone; echo new > b");
    assert_eq!(
        world.inside("web", "cd /work; cat a b; test ! -e gone/x; test ! -e gone"),
        "a longer line\nnew"
    );

    world.run("exec web -- sh -ec 'cd /work; umask 0; mkdir made; echo hi > made/c; chown 7:7 made/c; echo disk > /root/d'");
    let (made, project) =
        (fs::metadata(world.project().join("made/c")).unwrap(), fs::metadata(world.project()).unwrap());
    assert_eq!((made.uid(), made.gid(), made.mode() & 0o777), (project.uid(), project.gid(), 0o666));
    let changes =
        |range: &str| fields(&world.json(&format!("diff web {range}"))["files"], &["change", "path"]);
    assert_eq!(changes("1 2"), ["added /root/d", "added /work/made", "added /work/made/c"]);
    assert_eq!(
        changes("0 1"),
        ["modified /work/a", "added /work/b", "removed /work/gone", "removed /work/gone/x"]
    );
    world.sh("echo unsaved > b");
    assert_has(&world.run("diff web 2 --patch"), "+unsaved");
    assert_eq!([world.run("cat web /work/b"), world.run("cat web /work/b --at 2")], ["unsaved\n", "new\n"]);
    assert_eq!(world.json("sandbox show .")["mounts"][0]["guest"], "/work");
}

#[test]
fn a_wiped_mount_comes_back_exactly_and_a_program_with_files_open_there_carries_on() {
    let world = mounted(
        "mkdir sub empty; echo secret > .env; chmod 600 .env; echo notes > notes; ln -s notes link; ln notes twin
        git init -q; truncate -s 5M sparse; printf x > $'odd\\n\\xff'",
    );
    world.inside("web", WORKER);
    tell(&world, "echo first >&3");
    world.run("checkpoint web");
    let (saved, inodes) = (inventory(&world.project(), Times::Without), world.inside("web", "ls -i /work"));

    tell(&world, "echo second >&3; echo more >&4");
    world.run("exec web -- sh -c 'rm -rf /work/* /work/.[a-z]*'");
    assert_eq!(world.sh("ls -A"), "");
    let preview = world.run("rewind web --dry-run");
    assert_has(&preview, "restores /work/.env");
    for _ in 0..2 {
        world.run("rewind web -y");
        assert_eq!(inventory(&world.project(), Times::Without), saved);
        assert_eq!(
            tell(&world, "echo third >&3; cat log /dev/fd/4 - <&5; pwd -P"),
            "first\nthird\nunnamed\nnotes\n/work/sub"
        );
        assert_eq!(world.sh("cat sub/log"), "first\nthird\n");
        assert_eq!(world.inside("web", "ls -i /work"), inodes);

        world.run("redo web -y");
        assert_eq!(world.sh("ls -A"), "");
        assert_eq!(tell(&world, "cat /dev/fd/3 /dev/fd/4"), "first\nsecond\nunnamed\nmore");
    }
    world.sh("cd ..; rm -r project");
    world.run("rewind web -y");
    assert_eq!(inventory(&world.project(), Times::Without), saved);
    assert_eq!(tell(&world, "cat log"), "first");
}

#[test]
fn only_a_rewind_writes_to_the_host_and_it_saves_first() {
    let world = mounted("mkdir sub; echo old > notes");
    world.inside("web", WORKER);
    assert_eq!(tell(&world, "cat ../notes"), "old");
    world.run("checkpoint web --label start");
    world.run("sandbox stop web");
    world.sh("echo while stopped > notes");
    world.run("sandbox start web");
    assert_eq!([world.sh("cat notes"), tell(&world, "cat ../notes")], ["while stopped\n", "while stopped"]);

    world.inside("web", "touch /root/later");
    assert_has(&world.run("rewind web --keep-mounts --dry-run"), "left alone: /work (a mount that is kept)");
    world.run("rewind web --keep-mounts -y");
    assert_eq!(world.inside("web", "test ! -e /root/later; cat /work/notes"), "while stopped");

    world.sh("echo before the crash > notes");
    kill_process(Pid::from_raw(host_processes(&world).0 as i32).unwrap(), Signal::KILL).unwrap();
    assert_eq!(world.inside("web", "cat /work/notes"), "before the crash");

    world.run("sandbox stop web");
    world.sh("echo only copy > notes");
    world.run("rewind web --to start -y");
    assert_eq!(world.sh("cat notes"), "old\n");
    world.run("redo web -y");
    assert_eq!(world.sh("cat notes"), "only copy\n");

    // The program's file is deleted on the host, and stays so.
    world.sh("rm sub/log");
    world.run("rewind web --to start --keep-mounts -y");
    assert_has(&tell(&world, "echo lost >&3; echo alive"), "alive");
    world.run("rewind web --to start --boot -y");
    assert_eq!(world.inside("web", "cat /work/notes"), "old");
}

#[test]
fn a_rewind_that_is_refused_or_fails_leaves_mount_and_machine_as_they_were() {
    let world = mounted("echo first > notes");
    world.run("sandbox create folder --folder .");
    world.run("checkpoint web");
    world.inside("web", "echo second > /work/notes; echo memory > /dev/shm/note");
    assert_has(&world.run("rewind web --dry-run"), "shares these files with folder");
    assert_has(&world.run("rewind folder --dry-run"), "shares these files with web");
    let unchanged = || {
        assert_eq!(world.inside("web", "ls -A /work; cat /work/notes /dev/shm/note"), "notes\nsecond\nmemory")
    };
    assert_has(
        &world.sh("exec 3<>notes; ! \"$BELAY\" rewind web -y 2>&1"),
        "has /work/notes open for writing",
    );
    unchanged();

    let catalog = rusqlite::Connection::open(world.store().join("catalog.db")).unwrap();
    let spoil = "UPDATE checkpoints SET state = json_set(state, '$.machine.devices', state ->> '$.machine.processes') WHERE sandbox = 1 AND number = 1";
    catalog.execute(spoil, []).unwrap();
    drop(catalog);
    assert_has(&world.try_run("rewind web -y").stderr, "the machine runs on as it was");
    unchanged();
}

#[test]
fn a_rewind_whose_supervisor_is_killed_is_completed_by_the_next_command() {
    let world = mounted("mkdir many; (cd many; seq 12000 | split -l 1 -a 4); echo first > notes");
    let target = inventory(&world.project(), Times::Without);
    world.sh("rm -r many; echo second > notes");
    world.inside("web", "echo memory > /dev/shm/note");
    let (supervisor, _) = host_processes(&world);
    let mut rewind = world.belay(["rewind", "web", "-y"]).stderr(Stdio::null()).spawn().unwrap();
    while fs::read_dir(world.project()).unwrap().count() == 1 {
        assert!(is_alive(rewind.id()), "the rewind was over before it could be killed");
    }
    kill_process(Pid::from_raw(supervisor as i32).unwrap(), Signal::KILL).unwrap();
    assert_eq!(rewind.wait().unwrap().code(), Some(1));

    let next = world.try_run("exec web -- cat /work/notes /dev/shm/note");
    assert_has(&next.stderr, "was interrupted, and is now complete");
    assert_eq!(next.stdout, "first\n");
    assert_eq!(inventory(&world.project(), Times::Without), target);
    world.run("redo web -y");
    assert_eq!(world.inside("web", "ls -A /work; cat /work/notes /dev/shm/note"), "notes\nsecond\nmemory");
}

#[test]
fn the_guest_stays_inside_its_mounts_and_sees_nothing_of_belay() {
    let world = World::with_image();
    world.configure("");
    let outside = tempfile::tempdir().unwrap();
    fs::write(outside.path().join("data"), "outside").unwrap();
    world.sh(&format!("ln -s {}/data leak", outside.path().display()));
    world.run(&format!(
        "sandbox create web --mount ..:/home/all --mount {}:/data:ro --exclude tmp",
        outside.path().display()
    ));
    assert_eq!(
        world.inside("web", "cd /home/all; ls -A . .config; cat /data/data"),
        ".:\n.config\nproject\ntmp\n\n.config:\noutside"
    );
    for (forbidden, error) in [
        ("cat project/leak", "No such file"),
        ("ls store", "No such file"),
        ("mkdir store", "not permitted"),
        ("mv .config elsewhere", "not permitted"),
        ("mkdir .config/belay", "not permitted"),
        ("mknod project/null c 1 3", "not permitted"),
        ("cp /bin/sh project/sh && chmod u+s project/sh", "not permitted"),
        (
            "mount -i --options-mode ignore -o remount,rw /data && grep -q '/data fuse.belay rw' /proc/mounts && touch /data/new",
            "touch: cannot touch '/data/new': Read-only",
        ),
    ] {
        assert_has(&world.inside("web", &format!("cd /home/all; ! (LANG=C; {forbidden}) 2>&1")), error);
    }
    assert_eq!(world.sh("ls; stat -c %a sh"), "leak\nsh\n755\n");

    fs::write(outside.path().join("data"), "edited").unwrap();
    assert_eq!(
        fields(&world.json("diff web -- /data")["files"], &["change", "path"]),
        ["modified /data/data"]
    );
    assert_has(&world.try_run("rewind web -y").stderr, "/data (a read-only mount)");
    assert_eq!(world.inside("web", "cat /data/*; ls /home/all/project"), "editedleak");
}

#[test]
fn open_files_follow_what_the_host_moves_and_a_moved_mount_is_unknown_until_it_is_relocated() {
    let world = mounted("mkdir sub; echo notes > notes");
    world.inside("web", WORKER);
    tell(&world, "true");
    world.sh("mv sub renamed");
    world.run("sandbox stop web");
    tell(&world, "echo first >&3");
    world.sh("echo replaced > new; mv new notes");
    assert_eq!(tell(&world, "cat - <&5"), "notes");

    world.sh("cd ..; mv project moved");
    assert_has(&world.json("checkpoint web")["warnings"].to_string(), "belay sandbox relocate web");
    world.inside("web", "test ! -e /work/renamed/log");
    assert_has(&world.try_run("fork web copy").stderr, "does not have /work");
    world.run("sandbox relocate web moved");
    assert_has(&world.try_run("rewind web -y").stderr, "left alone: /work");
    tell(&world, "echo second >&3");
    assert_eq!(world.sh("cat moved/renamed/log"), "first\nsecond\n");
}

#[test]
fn a_checkpoint_has_what_was_written_through_a_mapping_and_a_deleted_pipe_works_on() {
    let world = mounted("");
    let write = "import mmap, os, time; f = open('/work/mapped', 'w+b'); f.truncate(24 << 20); m = mmap.mmap(f.fileno(), 0)
m.write(b'x' * (24 << 20)); print(flush=True); time.sleep(999)";
    world.inside("web", &format!("mkfifo written; python3 -c \"{write}\" > written & read -r < written"));
    world.run("checkpoint web");
    assert_eq!(
        world.sh("\"$BELAY\" cat web /work/mapped --at @ | tr -d -c x | wc -c"),
        format!("{}\n", 24 << 20)
    );
    assert_eq!(
        world.inside(
            "web",
            "cd /work; mkfifo p; exec 3<>p; rm p; echo hi >&3; stat -L -c %F /dev/fd/3; head -n 1 <&3"
        ),
        "fifo\nhi"
    );
}

#[test]
fn a_wrong_mount_is_an_error_and_creates_nothing() {
    let world = World::with_image();
    world.sh("mkdir sub; touch file");
    for (flags, message) in [
        ("--mount .", "is not a mount"),
        ("--mount .:work", "is not a mount"),
        ("--mount absent:/work", "No such file"),
        ("--mount file:/work", "is not a directory"),
        ("--mount .:/", "cannot mount"),
        ("--mount .:/proc/x", "cannot mount"),
        ("--mount .:/bin/x", "/bin is a file or a link"),
        ("--mount .:/a --mount sub:/b", "overlap"),
        ("--mount ../store:/a", "inside belay's store"),
    ] {
        assert_has(&world.try_run(&format!("sandbox create web {flags}")).stderr, message);
    }
    assert_eq!(world.json("sandbox ls"), serde_json::json!([]));
}

#[test]
fn other_users_own_what_they_make_and_git_knows_the_user() {
    let world = World::with_image();
    world.sh("git config --global user.name 'A \"B\" C'; git config --global user.email one@example.com; git init -q");
    world.run("sandbox create web --mount .:/work");
    let work = "mkdir -m 700 db; touch db/rows; test -O db; git commit -qm first --allow-empty";
    world.inside("web", &format!("cd /work; su redis -s /bin/sh -c 'set -e; {work}'"));
    assert_eq!(world.sh("git log --format='%an %ae'"), "A \"B\" C one@example.com\n");
    world.inside("web", "mkdir /work/given; chown 7:8 /work/given");
    let owners = || world.inside("web", "cd /work; stat -c %U db db/rows .git; stat -c %u:%g given");
    assert_eq!(owners(), "redis\nredis\nroot\n7:8");
    let saved = world.json("checkpoint web")["id"].clone();
    world.inside("web", "chown -R 0:0 /work/given; rm /work/db/rows");
    world.run(&format!("rewind web --to {saved} -y --boot"));
    assert_eq!(owners(), "redis\nredis\nroot\n7:8");
}

#[test]
fn a_synced_write_outlasts_a_killed_supervisor_and_a_full_disk_is_an_error_of_the_write() {
    let world = World::with_image().isolated();
    world.sh("mkdir ../small; mount -t tmpfs -o size=2M none ../small");
    world.run("sandbox create web --mount ../small:/work");
    let fill = "cd /work; for n in $(seq 99); do dd if=/dev/urandom of=/root/$n bs=100k count=1 status=none
        dd if=/root/$n of=$n conv=fsync bs=100k status=none 2>/root/why || break; sha1sum < /root/$n; done";
    let synced = world.inside("web", fill);
    assert_has(&world.inside("web", "cat /root/why"), "No space left on device");
    let (supervisor, _) = host_processes(&world);
    kill_process(Pid::from_raw(supervisor as i32).unwrap(), Signal::KILL).unwrap();
    eventually(|| "the supervisor's end".to_owned(), || (!is_alive(supervisor)).then_some(()));
    let sums = format!("for n in $(seq {}); do sha1sum < $n; done", synced.lines().count());
    assert!(synced.lines().count() > 15);
    assert_eq!(
        [
            world.sh(&format!("cd ../small; {sums}")).trim(),
            &world.inside("web", &format!("cd /work; {sums}"))
        ],
        [&synced; 2]
    );
}

#[test]
fn commands_start_where_the_user_is_or_has_chosen_and_ports_come_and_go() {
    let world = World::with_image().isolated();
    world.sh("mkdir sub");
    world.run("sandbox create web --mount .:/work");
    let place = "$BELAY exec web -- sh -c 'echo $PWD $A'";
    assert_eq!(world.sh(&format!("cd sub; {place}; cd /; {place}")), "/work/sub\n/root\n");
    assert_eq!(world.sh("echo 'echo $PWD $A' | $BELAY shell web --workdir /etc --env A=1"), "/etc 1\n");
    world.run("sandbox set web --env A=2 --workdir /usr");
    assert_eq!(world.sh(&format!("{place}; {}", place.replace(" --", " --env A=3 --"))), "/usr 2\n/usr 3\n");
    world.run("sandbox set web --unset A --workdir ''");
    assert_eq!(world.sh(place), "/work\n");

    let late = world.try_run("exec web --json --timeout 1 -- sh -c 'trap \"\" TERM; sleep 600'");
    assert_eq!(
        (late.code, serde_json::from_str::<serde_json::Value>(&late.stdout).unwrap()["timed_out"].as_bool()),
        (124, Some(true))
    );
    assert_eq!(world.try_run("exec web --timeout 5m -- true").code, 0);

    world.run("exec web --detach -- python3 -m http.server 80");
    let get = |port: u16| world.sh(&format!("curl -s --max-time 20 localhost:{port} | grep -c sub/ || true"));
    world.run("sandbox publish web 8080:80");
    eventually(|| get(8080), || (get(8080) == "1\n").then_some(()));
    assert_has(&world.try_run("fork web copy --publish 8080:80").stderr, "in use");
    world.run("sandbox unpublish web 8080");
    assert_eq!(get(8080), "0\n");
    world.run("fork web copy --publish 8080:80");
    assert_eq!(get(8080), "1\n");
}
