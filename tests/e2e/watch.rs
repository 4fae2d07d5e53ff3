//! `belay watch`, and the checkpoints that ask a watcher what has changed.

use std::fs::{self, File};
use std::process::Stdio;

use belay_tests::{Background, Outcome, Terminal, World, eventually, is_alive};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::inventory::{Times, inventory};
use crate::{assert_has, fields, numbers};

fn watched(script: &str) -> World {
    let world = World::new();
    world.sh(script);
    world.track();
    world.run("watch --detach");
    world
}

/// Waits for head to have `text` at `path`, or to lack the path. Returns head.
fn saved(world: &World, sandbox: &str, path: &str, text: Option<&str>) -> Value {
    let head = || {
        let last =
            world.json(&format!("checkpoint ls {sandbox}")).as_array().unwrap().last().unwrap().clone();
        let read = world.try_run(&format!("cat {sandbox} {path} --at {}", last["id"]));
        ((read.code == 0).then_some(read.stdout.trim()) == text).then_some(last)
    };
    eventually(|| format!("a checkpoint with {text:?} in {path}"), head)
}

fn signal_watcher(world: &World, signal: Signal) -> u32 {
    let pid = world.holder_of("watcher.lock").unwrap();
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
    pid
}

/// Takes a checkpoint, checks that it has the folder exactly, and returns how many paths its scan looked at.
#[track_caller]
fn checked(world: &World) -> u64 {
    let checkpoint = world.json("checkpoint app");
    world.run(&format!("fork app copy --from {} --folder ../copy", checkpoint["id"]));
    assert_eq!(inventory(&world.path("copy"), Times::With), inventory(&world.project(), Times::With));
    world.sh("\"$BELAY\" sandbox rm copy -y; chmod -R u+rwx ../copy; rm -r ../copy");
    let spans = world.json(&format!("trace show {}", checkpoint["trace_id"]));
    let scan = spans.as_array().unwrap().iter().find(|span| span["name"] == "scan").unwrap();
    scan["attributes"]["belay.paths"].as_u64().unwrap()
}

#[test]
fn each_version_is_read_by_its_time_found_and_restored() {
    let world = watched("echo other > other");
    let mut times = Vec::new();
    for text in ["first draft", "second draft", "third draft"] {
        world.sh(&format!("mkdir -p notes; echo {text} > notes/plan"));
        assert_eq!(saved(&world, "app", "notes/plan", Some(text))["cause"], "watch");
        times.push((text, jiff::Timestamp::now()));
    }
    world.sh("rm -r notes; echo mine > other");
    saved(&world, "app", "notes/plan", None);

    assert_eq!(
        fields(&world.json("history app notes/plan"), &["change"]),
        ["added", "modified", "modified", "removed"]
    );
    assert_eq!(
        fields(&world.json("search app 'd.aft$' --all"), &["text"]),
        ["first draft", "second draft", "third draft"]
    );
    assert_eq!(fields(&world.json("ls app notes --deleted"), &["path", "deleted"]), ["notes/plan true"]);
    for (text, time) in times {
        assert_eq!(world.run(&format!("cat app notes/plan --at {time}")).trim(), text);
        world.run(&format!("restore app notes/plan --from {time} -y"));
        assert_eq!(world.sh("cat notes/plan other"), format!("{text}\nmine\n"));
    }
}

#[test]
fn a_checkpoint_looks_only_at_what_changed_and_misses_nothing() {
    let world =
        watched("mkdir -p many a/b/c x/y; (cd many; seq 300 | xargs touch); echo 1 | tee a/b/c/f x/y/g top");
    for script in [
        "echo 2 >> a/b/c/f",
        "mkdir -p new/deep/er; echo 3 > new/deep/er/h",
        "echo 4 >> new/deep/er/h; chmod 750 new/deep .",
        "mv a x/y/moved; mkdir -p a/b; echo 5 > a/b/c",
        "echo 6 >> x/y/moved/b/c/f; echo 7 >> a/b/c",
        "mv x ../away; echo 8 >> ../away/y/g; mv ../away/y back",
        "echo 9 >> back/moved/b/c/f; touch -d 2001-01-01 top",
        "python3 -c 'import ctypes; assert ctypes.CDLL(None).renameat2(-100, b\"back\", -100, b\"new\", 2) == 0'",
        "echo 10 >> new/g; echo 11 >> back/deep/er/h",
        "rm -r new; ln -s back new; rm top; mkdir top; mkfifo top/pipe",
    ] {
        world.sh(script);
        assert!(checked(&world) < 30, "{script}");
    }
    // A write through one name raises no event for another, here or outside.
    world.sh("ln a/b/c linked; echo 1 > shared; ln shared ../outside");
    checked(&world);
    world.sh("echo 12 >> linked; echo 13 >> ../outside");
    assert!(checked(&world) < 30);

    let file = File::options().read(true).write(true).open(world.project().join("back/deep/er/h")).unwrap();
    // SAFETY: nothing shortens the file.
    let mut mapping = unsafe { memmap2::MmapMut::map_mut(&file) }.unwrap();
    for byte in *b"xy" {
        mapping[0] = byte;
        assert!(checked(&world) < 30);
    }
    mapping[0] = b'z';
    drop(mapping);
    assert!(checked(&world) < 30);

    world.sh("mv ../project ../old; mkdir ../project; echo fresh > ../project/only");
    checked(&world);
    world.sh("echo again >> only");
    saved(&world, "app", "only", Some("fresh\nagain"));
}

#[test]
fn what_is_left_out_raises_no_checkpoint_and_is_watched_once_it_is_not() {
    let world = World::new().unprivileged();
    world.sh("mkdir -p build/sub locked/sub; echo 1 | tee build/sub/a locked/sub/a; printf 'build\\n*.log\\nout/' > .belayignore; mkdir out; chmod 0 locked");
    world.track();
    world.run("watch --detach");
    world.sh("echo 2 > build/sub/a; touch new.log");
    // Before it returns, this takes the checkpoint that the watcher would take.
    world.run("watch --detach");
    assert_eq!(numbers(&world, "app"), [0]);
    world.sh("echo 1 > note");
    saved(&world, "app", "note", Some("1"));
    assert_eq!(numbers(&world, "app"), [0, 1]);

    world.sh("rmdir out; echo 1 > out");
    saved(&world, "app", "out", Some("1"));
    world.sh("chmod 700 locked");
    saved(&world, "app", "locked/sub/a", Some("1"));
    world.sh(": > .belayignore");
    checked(&world);
    for (path, text) in [("build/sub/a", "3"), ("locked/sub/a", "4"), ("build/sub/a", "5")] {
        world.sh(&format!("echo {text} > {path}"));
        saved(&world, "app", path, Some(text));
    }
}

#[test]
fn an_overflow_and_a_lack_of_watches_fall_back_to_a_walk_and_say_so() {
    let world = watched("mkdir a b c d; touch a/1 a/2");
    signal_watcher(&world, Signal::STOP);
    let queue: usize =
        fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap().trim().parse().unwrap();
    (0..queue).for_each(|number| world.write(&format!("project/a/{}", number % 2 + 1), "x"));
    world.write("project/b/late", "after the queue was full");
    signal_watcher(&world, Signal::CONT);
    assert_has(
        &saved(&world, "app", "b/late", Some("after the queue was full"))["warnings"].to_string(),
        "inotify's queue",
    );
    world.run("watch --stop");

    // The limit of a user namespace holds only for what runs in it.
    let script = "echo 3 > /proc/sys/user/max_inotify_watches; \"$BELAY\" watch --detach; echo new > d/file; \"$BELAY\" checkpoint";
    let outcome = Outcome::of(world.command("unshare").args(["--map-root-user", "sh", "-ec", script]));
    assert_has(&outcome.stderr, "everything was walked, since there are too few inotify watches");
    assert_eq!(world.run("cat app d/file --at @"), "new\n");
    world.sh("echo newer > d/file");
    saved(&world, "app", "d/file", Some("newer"));
    assert_has(&world.run("sandbox show"), "max_user_watches");
}

#[test]
fn constant_writing_is_saved_as_it_goes_and_belongs_to_its_command() {
    let world = watched("touch log");
    let script = "until test -e ../enough; do echo more >> log; sleep 0.05; done; echo last > log";
    let mut writer =
        world.belay(["exec", "app", "--", "sh", "-c", script]).stdout(Stdio::null()).spawn().unwrap();
    eventually(|| "a checkpoint".to_owned(), || (numbers(&world, "app").len() > 1).then_some(()));
    world.write("enough", "");
    assert!(writer.wait().unwrap().success());

    let commands = fields(&world.json("history app log"), &["command"]);
    assert!(
        commands.len() > 2 && commands[1..].iter().all(|line| line.contains("echo last")),
        "{commands:?}"
    );
    assert_eq!(world.json("rewind --dry-run")["preview"]["outside_edits"], false);
    world.run("undo -y");
    assert_eq!(world.read("project/log"), "");
}

#[test]
fn a_watcher_lives_as_long_as_it_is_wanted_and_tells_what_it_cannot_save() {
    let world = World::new();
    let state = || world.json("sandbox show project")["watched"].clone();
    let ends = |pid| eventually(|| "the watcher's end".to_owned(), || (!is_alive(pid)).then_some(()));
    assert_eq!(world.json("init -y")["watched"], "everything");
    // As after a reboot.
    ends(signal_watcher(&world, Signal::KILL));
    // Its socket outlives its first thread by a moment.
    eventually(|| "no watcher".to_owned(), || (state() == "nothing").then_some(()));
    assert_has(&world.run("sandbox show"), "the next checkpoint starts it again");
    world.sh("\"$BELAY\" checkpoint; echo 1 > note");
    saved(&world, "project", "note", Some("1"));

    world.configure("[store]\nmax_size = \"1M\"");
    world.sh("\"$BELAY\" sandbox ls; head -c 3000000 /dev/urandom > large");
    let complains = || world.json("sandbox show")["watch_problem"].as_str().map(str::to_owned);
    assert_has(&eventually(|| "a complaint".to_owned(), complains), "large");
    world.sh("rm large; \"$BELAY\" watch --stop");
    assert_eq!((state(), world.holder_of("watcher.lock")), ("nothing".into(), None));

    let mut terminal = Terminal::open(&world, &["watch"], (100, 20));
    terminal.see(&["watching project"]);
    world.sh("echo 2 > note");
    terminal.see(&["project-ckpt-", "1 file"]).press("\x03");
    assert_eq!((terminal.finish(), state()), (Some(0), "nothing".into()));

    let follower = Background(world.belay(["watch"]).stderr(Stdio::null()).spawn().unwrap());
    eventually(|| "a watcher".to_owned(), || (state() == "everything").then_some(()));
    drop(follower);
    eventually(|| "no watcher".to_owned(), || world.holder_of("watcher.lock").is_none().then_some(()));
    world.run("watch --detach");
    let pid = world.holder_of("watcher.lock").unwrap();
    world.run("sandbox rm -y");
    ends(pid);
}

#[test]
fn a_machine_is_saved_after_writes_to_its_mounts_and_on_request_to_its_disk() {
    let world = World::with_image().unprivileged();
    assert_eq!(world.json("sandbox create web --mount .:/work")["watched"], "mounts");
    world.sh("echo host > note");
    assert_eq!(saved(&world, "web", "/work/note", Some("host"))["cause"], "watch");
    world.run("watch web --detach");
    world.inside("web", "echo guest > /root/note; sync");
    let last = saved(&world, "web", "/root/note", Some("guest"));
    // Neither a checkpoint nor a rewind is itself a write.
    let guard = world.json("rewind web -y --to 0")["saved"].clone();
    // Wait twice as long as the watcher does, then show that it was watching all along.
    std::thread::sleep(std::time::Duration::from_secs(4));
    world.sh("echo again > note");
    let next = saved(&world, "web", "/work/note", Some("again"));
    let ids = fields(&world.json("checkpoint ls web"), &["id"]);
    assert_eq!(ids[ids.len() - 3..], [&last["id"], &guard, &next["id"]].map(|id| id.as_str().unwrap()));
}

#[test]
fn a_write_through_a_link_that_came_and_went_is_saved_before_it_is_needed() {
    let world = watched("echo 0 > data; sleep 0.1");
    let agent = world.conversation("one");
    let write_unseen = |text: &str| {
        world.sh(&format!(
            "sleep 0.1; $BELAY checkpoint; ln data ../outside; echo {text} > ../outside; rm ../outside"
        ))
    };
    for line in ["rm -f d*", "echo other > data"] {
        write_unseen(line.len().to_string().as_str());
        agent.run(line);
        world.run("undo -y");
        assert_eq!(world.read("project/data").trim(), line.len().to_string(), "{line}");
    }
    write_unseen("before-a-rewind");
    world.sh("$BELAY rewind --to 0 -y; $BELAY redo -y");
    assert_eq!(world.read("project/data"), "before-a-rewind\n");
    write_unseen("labelled");
    assert_eq!(world.sh("$BELAY checkpoint --label mine >&2; $BELAY cat data --at mine"), "labelled\n");
    write_unseen("idle");
    saved(&world, "app", "data", Some("idle"));
}

#[test]
fn no_write_is_missed_among_many_hard_links_or_in_a_large_file_that_grows() {
    let world = World::new();
    world.sh("mkdir ../pool; seq 300 | split -l 1 -a 3 - ../pool/; cp -al ../pool modules; seq 3000000 > log; mkfifo ../lines");
    world.track();
    world.run("watch --detach");
    let mut server = world.command("sh");
    let _server =
        belay_tests::Background(server.args(["-c", "exec cat <> ../lines >> log"]).spawn().unwrap());
    let append = "echo more > ../lines; sleep 0.1";
    for (line, path) in [
        ("echo 1 >> ../pool/aaa", "modules/aaa"),
        ("mv modules/aab modules/moved; echo 2 >> ../pool/aab", "modules/moved"),
        ("ln ../pool/aac second; echo 3 >> second", "modules/aac"),
        ("mv modules other; echo 4 >> ../pool/aad", "other/aad"),
        (append, "log"),
        (&format!("printf X | dd of=log bs=1 seek=9000000 conv=notrunc status=none; {append}"), "log"),
        ("printf Y | dd of=log bs=1 seek=5000000 conv=notrunc status=none; echo last >> log", "log"),
        (&format!("truncate -s 0 log; seq 2 4000000 > ../lines; {append}; sleep 0.5"), "log"),
    ] {
        // After a few steps that change nothing, the watcher vouches for all that it can.
        (0..3).for_each(|_| drop(world.run("exec app -- true")));
        world.sh(line);
        world.sh(&format!("$BELAY exec app -- true; $BELAY cat app {path} --at @ | cmp - {path}"));
    }
}

#[test]
fn a_program_may_go_back_and_change_the_large_file_that_is_its_output() {
    let world = World::new();
    world.sh("mkfifo ../lines");
    world.track();
    world.run("watch --detach");
    let script = "import os\nos.write(1, os.urandom(20 << 20))\nfor line in open('../lines', 'r+b', 0): os.pwrite(1, line, 3000000); os.write(1, line)";
    let _writer = belay_tests::Background(
        world.command("sh").args(["-c", "exec python3 -c \"$0\" > output", script]).spawn().unwrap(),
    );
    for round in 0..4 {
        world.sh(&format!("echo {round} > ../lines; sleep 0.3; $BELAY exec app -- true; $BELAY cat app output --at @ | cmp - output"));
    }
}
