//! Host folders in a machine, run without root.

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
fn random_operations_give_the_same_results_in_a_mount_as_on_the_disk_while_checkpoints_are_taken() {
    let world = mounted("");
    let script = include_str!("scripts/operations.py");
    let run = |directory: &str| {
        let each = format!(
            "for seed in 1 2 3; do mkdir -p {directory}/$seed; python3 -c \"$0\" {directory}/$seed $seed 900; done"
        );
        let output = fs::File::create(world.path("tmp").join(&directory[1..])).unwrap();
        world
            .belay(["exec", "web", "--no-checkpoint", "--", "sh", "-ec", &each, script])
            .stdout(output)
            .spawn()
            .unwrap()
    };
    assert!(run("/plain").wait().unwrap().success());
    let mut in_mount = run("/work");
    let status = eventually(
        || "the operations to end".to_owned(),
        || {
            assert_eq!(world.json("checkpoint web")["forced"], false);
            std::thread::sleep(std::time::Duration::from_millis(300));
            in_mount.try_wait().unwrap()
        },
    );
    assert!(status.success());
    let [plain, shared] =
        ["plain", "work"].map(|name| fs::read_to_string(world.path("tmp").join(name)).unwrap());
    assert!(plain.lines().count() > 2700 && plain.contains("map None") && plain.contains("exchange None"));
    let difference = plain.lines().zip(shared.lines()).enumerate().find(|(_, (a, b))| a != b);
    assert_eq!((difference, plain.len()), (None, shared.len()));
}
