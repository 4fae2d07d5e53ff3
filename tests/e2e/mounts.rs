//! Host folders in a machine, run without root.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Stdio;

use belay_tests::{Outcome, World, eventually, is_alive};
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

/// Prints the inotify events of a directory, until it has seen the name `end`.
const WATCHER: &str = r#"import ctypes, os, signal, struct, sys
signal.alarm(100)
libc, names = ctypes.CDLL(None), {2: "modify", 4: "attrib", 8: "close", 0x100: "create", 0x200: "delete"}
events = libc.inotify_init()
libc.inotify_add_watch(events, sys.argv[1].encode(), sum(names))
print("ready", flush=True)
while data := os.read(events, 65536):
    while data:
        _, mask, _, length = struct.unpack("iIII", data[:16])
        name, data = data[16:16 + length].rstrip(b"\0").decode(), data[16 + length:]
        if name == "end":
            sys.exit()
        print(names[mask & 0xfff], name, flush=True)"#;

#[test]
fn the_hosts_edits_raise_inotify_events_and_the_guests_own_are_not_repeated() {
    let world = World::with_image().unprivileged();
    world.sh("mkdir -p src ../tmp/data; cd src; touch written saved gone mode; mkdir old");
    world.run("sandbox create web --mount .:/work --mount ../tmp/data:/data:ro");
    world.inside("web", "ls -l /work/src");
    let events_of = |directory: &str, on_host: &str, edit: &dyn Fn()| {
        let mut watcher =
            world.belay(["exec", "web", "--no-checkpoint", "--", "python3", "-c", WATCHER, directory]);
        let watcher = belay_tests::started(&mut watcher);
        edit();
        world.sh(&format!("sleep 1; touch {on_host}/end"));
        let printed = String::from_utf8(watcher.wait_with_output().unwrap().stdout).unwrap();
        world.sh(&format!("rm {on_host}/end"));
        let mut lines = Vec::from_iter(printed.lines().map(str::to_owned));
        lines.sort_by_key(|line| line.split(' ').nth(1).map(str::to_owned));
        lines.dedup();
        lines.join(", ")
    };
    let edits = "cd src; echo 1 >> written; echo 2 > ../staged; mv ../staged saved; rm gone; chmod 600 mode; mkdir new; rmdir old; ln -s x link";
    assert_eq!(
        events_of("/work/src", "src", &|| drop(world.sh(edits))),
        "delete gone, create link, attrib mode, create new, delete old, delete saved, create saved, modify saved, close saved, \
         modify written, close written"
    );
    let state = "cd src; ls; cat written saved; readlink link";
    assert_eq!(
        world.inside("web", &format!("cd /work; {state}")),
        "link\nmode\nnew\nsaved\nwritten\n1\n2\nx"
    );
    assert_eq!(world.sh(state), "link\nmode\nnew\nsaved\nwritten\n1\n2\nx\n");
    assert_eq!(
        events_of("/work/src", "src", &|| drop(world.inside("web", "mkdir /work/src/own"))),
        "create own"
    );
    assert_eq!(
        events_of("/data", "../tmp/data", &|| drop(world.sh("mkdir ../tmp/data/made"))),
        "create made"
    );
    world.inside("web", "! touch /data/x 2>/dev/null && ! test -w /data");
}

#[test]
fn other_users_own_what_they_make_and_git_knows_the_user() {
    let world = World::with_tools();
    world.sh("git config --global user.name 'A \"B\" C'; git config --global user.email one@example.com; git init -q");
    world.run("sandbox create web --mount .:/work");
    let as_postgres = |line: &str| world.inside("web", &format!("cd /work; su postgres -c '{line}'"));
    as_postgres("/usr/lib/postgresql/*/bin/initdb -N db; git commit -qm first --allow-empty");
    assert_eq!(world.sh("git log --format='%an %ae'"), "A \"B\" C one@example.com\n");
    world.inside("web", "mkdir /work/given; chown 7:8 /work/given");
    let owners = || world.inside("web", "cd /work; stat -c %U db db/PG_VERSION .git; stat -c %u:%g given");
    assert_eq!(owners(), "postgres\npostgres\nroot\n7:8");
    let saved = world.json("checkpoint web")["id"].clone();
    world.inside("web", "chown -R 0:0 /work/given; rm /work/db/PG_VERSION");
    world.run(&format!("rewind web --to {saved} -y --boot"));
    assert_eq!(owners(), "postgres\npostgres\nroot\n7:8");
}

#[test]
fn guest_and_host_see_the_same_files_through_random_edits_checkpoints_and_rewinds() {
    let world = mounted("mkdir ../tmp/plain");
    let script = include_str!("scripts/both_sides.py");
    let python = |words: &str| format!("python3 -c \"$0\" {words}");
    let on_host =
        |words: &str| Outcome::of(world.command("sh").args(["-ec", &python(words), script])).succeeded(words);
    let in_guest = |words: &str| {
        let mut exec =
            world.belay(["exec", "web", "--no-checkpoint", "--", "sh", "-ec", &python(words), script]);
        Outcome::of(&mut exec).succeeded(words)
    };
    let mut saved = Vec::new();
    for seed in 1..=crate::rounds(16) {
        // Both print what each operation returned, and then all that can be seen of the directory.
        let expected = on_host(&format!("../tmp/plain {seed} 25"));
        let seen = if seed % 3 == 0 {
            on_host(&format!(". {seed} 25"))
        } else {
            in_guest(&format!("/work {seed} 25"))
        };
        assert_eq!(seen, expected, "seed {seed}");
        match seed * 7 % 5 {
            0 | 1 => {
                saved.push(world.json("checkpoint web")["id"].clone());
                world.sh(&format!("cp -a ../tmp/plain ../tmp/saved-{}", saved[saved.len() - 1]));
            }
            2 if !saved.is_empty() => {
                let number = &saved[seed % saved.len()];
                world.run(&format!("rewind web --to {number} -y"));
                world.sh(&format!("rm -rf ../tmp/plain; cp -a ../tmp/saved-{number} ../tmp/plain"));
            }
            _ => {}
        }
        let expected = on_host("../tmp/plain 0 0");
        assert_eq!([in_guest("/work 0 0"), on_host(". 0 0")], [expected.clone(), expected], "seed {seed}");
    }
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

#[test]
fn a_watched_program_outlives_its_file_and_no_hard_link_or_mapping_hides_an_edit() {
    let world = mounted("echo one > linked; echo AAA > mapped; mkfifo ../tmp/lines");
    world.inside("web", "cp /bin/sleep /work/sleep");
    let detach = |words: &[&str]| {
        Outcome::of(world.belay(["exec", "web", "--detach", "--"]).args(words)).succeeded("detach")
    };
    detach(&["python3", "-c", WATCHER, "/work"]);
    detach(&["sh", "-c", "/work/sleep 8; echo $? > /root/code"]);
    world.sh("sleep 3; cp sleep ../tmp/new; mv ../tmp/new sleep");
    assert_eq!(world.inside("web", "until test -s /root/code; do sleep 1; done; cat /root/code"), "0");

    let script = "import mmap\nfile = open('mapped', 'r+b'); pages = mmap.mmap(file.fileno(), 0); pages[:3] = b'BBB'\nprint('ready', flush=True)\n\
        for line in open('../tmp/lines', 'r+b', 0): pages[:4] = line";
    let _mapper =
        belay_tests::Background(belay_tests::started(world.command("python3").args(["-c", script])));
    let look = || world.inside("web", "stat -c '%s %h' /work/linked; cat /work/mapped");
    world.sh("sleep 2.5");
    assert_eq!(look(), "4 1\nBBB");
    world.sh(
        "ln linked ../tmp/other; sleep 3.5; echo two >> ../tmp/other; echo CCC > ../tmp/lines; sleep 0.2",
    );
    assert_eq!(look(), "8 2\nCCC");
}
