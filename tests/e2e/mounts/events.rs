//! What programs in the guest notice of the host's edits.

use belay_tests::{Outcome, World};

use super::mounted;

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
