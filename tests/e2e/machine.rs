//! Booted machines, run without root.

use std::fs;
use std::process::Stdio;

use belay_tests::{Terminal, World, eventually, is_alive, processes_under};
use rustix::process::{Pid, Signal, kill_process};

use crate::{assert_has, fields};

pub(crate) const BUILD_DEB: &str = r#"mkdir -p /tmp/p/DEBIAN /tmp/p/opt; echo hello > /tmp/p/opt/greeting
    printf 'Package: greeting\nVersion: 1.2-3\nArchitecture: all\nMaintainer: belay\nDescription: test\n' > /tmp/p/DEBIAN/control
    dpkg-deb -Znone --build /tmp/p /tmp/greeting.deb"#;

/// Each line that arrives is passed to Redis on one connection. A second program counts the lines it gets.
pub(crate) const SERVICES: &str = r#"cd /root; mkfifo to-client from-client to-counter from-counter
    redis-server --daemonize yes --save '' --appendonly no >/dev/null
    until redis-cli ping >/dev/null 2>&1; do sleep 0.1; done; redis-cli mset a 1 b 2
    (exec 3<>/dev/tcp/127.0.0.1/6379 4<>to-client; while read -r line <&4; do echo "$line" >&3; read -r reply <&3; echo "$reply" > from-client; done) &
    (exec -a counter bash -c 'exec 4<>to-counter; n=0; while read -r <&4; do n=$((n+1)); echo $n > from-counter; done') &"#;

pub(crate) fn machine() -> World {
    let world = World::with_image().unprivileged();
    let created = world.json("sandbox create web");
    assert_eq!(created["state"], "running");
    let best = if created["emulated"] == true { "qemu" } else { "kvm" };
    assert_eq!(created["driver"], std::env::var("BELAY_DRIVER").as_deref().unwrap_or(best));
    world
}

pub(crate) fn ask_in(world: &World, name: &str, service: &str, line: &str) -> String {
    world.inside(name, &format!("echo '{line}' > to-{service}; cat from-{service}"))
}

fn ask(world: &World, service: &str, line: &str) -> String {
    ask_in(world, "web", service, line)
}

/// The supervisor, found by the lock that it holds open in this store, and its QEMU if it has one.
pub(crate) fn host_processes(world: &World) -> (u32, Option<u32>) {
    let supervisor = world.holder_of("supervisor.lock").unwrap();
    let is_qemu = |pid: &u32| {
        fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name.starts_with("qemu"))
    };
    let qemu = processes_under(supervisor).into_iter().find(is_qemu);
    assert_eq!(qemu.is_some(), world.json("sandbox show web")["driver"] == "qemu");
    (supervisor, qemu)
}

#[test]
fn a_wrecked_machine_comes_back_with_its_processes_and_connections() {
    let world = machine();
    world.inside("web", &format!("{BUILD_DEB}\n{SERVICES}"));
    assert_eq!([ask(&world, "counter", ""), ask(&world, "counter", "")], ["1", "2"]);
    let connection = ask(&world, "client", "CLIENT ID");
    let pids = || world.inside("web", "pgrep redis-server; pgrep -f ^counter");
    let before = pids();
    world.run("checkpoint web --label good");

    assert_eq!(ask(&world, "counter", ""), "3");
    world.run("exec web -- bash -ec 'redis-cli flushall; pkill -f ^counter; dpkg -i /tmp/greeting.deb; rm -rf /etc /usr/bin'");
    let diff = world.json("diff web");
    let files = fields(&diff["files"], &["change", "path"]);
    for expected in [
        "removed /etc/passwd",
        "removed /usr/bin/bash",
        "added /opt/greeting",
        "modified /var/lib/dpkg/status",
    ] {
        assert!(files.iter().any(|file| file == expected), "{expected}");
    }
    assert_eq!(
        fields(&diff["packages"], &["ecosystem", "name", "location", "from", "to"]),
        ["deb greeting / null 1.2-3"]
    );
    assert_eq!(
        fields(&diff["processes"], &["change", "pid"]),
        [format!("exited {}", before.lines().last().unwrap())]
    );

    for _ in 0..2 {
        assert_eq!(world.json("rewind web -y")["to"], "web-ckpt-1");
        assert_eq!(pids(), before);
        assert_eq!(ask(&world, "client", "DBSIZE"), ":2");
        assert_eq!(ask(&world, "client", "CLIENT ID"), connection);
        assert_eq!(ask(&world, "counter", ""), "3");
        assert_eq!(world.try_run("exec web --no-checkpoint -- dpkg -s greeting").code, 1);

        world.run("redo web -y");
        assert_eq!(world.try_run("exec web --no-checkpoint -- ls").code, 127);
        assert_eq!(world.run("cat web /opt/greeting"), "hello\n");
    }
}

#[test]
fn a_machine_resumes_after_a_stop_and_after_its_supervisor_is_killed() {
    let world = machine();
    world.inside("web", SERVICES);
    assert_eq!(ask(&world, "counter", ""), "1");
    world.inside("web", "echo saved > /root/note");
    let (supervisor, qemu) = host_processes(&world);
    assert_eq!(world.json("sandbox stop web")["state"], "stopped");
    assert!(!qemu.is_some_and(is_alive));
    eventually(|| "the supervisor to end".to_owned(), || (!is_alive(supervisor)).then_some(()));

    assert_eq!(world.run("cat web /root/note"), "saved\n");
    assert_has(&world.run("diff web 0 1"), ":6379");
    assert_eq!(world.json("sandbox show web")["state"], "stopped");
    world.run("sandbox start web");
    assert_eq!(ask(&world, "counter", ""), "2");

    world.run("checkpoint web");
    assert_eq!(ask(&world, "counter", ""), "3");
    let (supervisor, qemu) = host_processes(&world);
    kill_process(Pid::from_raw(supervisor as i32).unwrap(), Signal::KILL).unwrap();

    assert_has(
        &world.try_run("exec web -- true").stderr,
        "web ended without being saved; it resumes from web-ckpt-2",
    );
    eventually(
        || "QEMU to end with its supervisor".to_owned(),
        || (!qemu.is_some_and(is_alive)).then_some(()),
    );
    assert_eq!(ask(&world, "counter", ""), "3");

    world.run("sandbox stop web");
    world.run("sandbox start web --boot");
    assert_eq!(world.inside("web", "cat note; pgrep -c redis || true"), "saved\n0");
}

#[test]
fn commands_get_their_input_environment_and_signals() {
    let world = machine();
    let data = world.sh("head -c 5000000 /dev/urandom > data; sha256sum < data");
    assert_eq!(world.sh("\"$BELAY\" exec web -- cat < data | (sleep 1; sha256sum)"), data);
    let failed = world.try_run("exec web --workdir /tmp --env A=1 --env TZ -- sh -c 'echo $PWD $A $TZ $(hostname); echo no >&2; exit 3'");
    assert_eq!((failed.code, &*failed.stdout, &*failed.stderr), (3, "/tmp 1 UTC web\n", "no\n"));
    assert_eq!(world.try_run("exec web --workdir /absent -- true").code, 125);
    assert_eq!(world.sh("\"$BELAY\" exec web -- yes | head -n 1"), "y\n");

    let pid = world.json("exec web --detach -- sleep 1000")["pid"].to_string();
    assert_eq!(world.inside("web", "pgrep -f '^sleep 1000'"), pid);
    let mut terminal = Terminal::run(
        world
            .command("sh")
            .args(["-c", "exec \"$BELAY\" exec web -- sh -c 'echo ready; exec sleep 999' </dev/null"]),
        (80, 24),
        true,
    );
    terminal.see(&["ready"]).press("\x03");
    assert_eq!(terminal.finish(), Some(130));
}

#[test]
fn files_are_copied_in_and_out() {
    let world = machine();
    world.sh("mkdir -p tree/sub; echo a > tree/sub/a; chmod 750 tree/sub/a; ln -s sub/a tree/link; head -c 3000000 /dev/urandom > tree/large");
    world.run("cp tree web:/srv");
    assert_eq!(world.inside("web", "cat /srv/tree/link; stat -c '%a %U' /srv/tree/sub/a"), "a\n750 root");
    assert_eq!(
        fields(&world.json("ls web /srv/tree"), &["name", "kind"]),
        ["large file", "link symlink", "sub dir"]
    );
    world.inside("web", "chmod 4750 /srv/tree/sub/a");
    world.run("cp web:/srv/tree back");
    assert_eq!(world.sh("diff -r tree back; stat -c %a back/sub/a"), "750\n");
}

#[test]
fn a_shell_survives_a_rewind_and_other_commands_are_told_of_it() {
    let world = machine();
    let mut shell = Terminal::open(&world, &["shell", "web"], (80, 24));
    shell.see(&["root@web"]).press("word=before; echo set $word\r").see(&["set before"]);
    world.run("checkpoint web");
    shell.press("word=after; echo set $word\r").see(&["set after"]);
    let mut command =
        world.belay(["exec", "web", "--no-checkpoint", "--", "sh", "-c", "touch /root/started; cat"]);
    let waiting = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    eventually(
        || "the command to start".to_owned(),
        || (world.try_run("ls web /root/started").code == 0).then_some(()),
    );

    world.run("rewind web -y");
    let ended = waiting.wait_with_output().unwrap();
    assert_eq!(ended.status.code(), Some(125));
    assert_has(&String::from_utf8_lossy(&ended.stderr), "the machine was rewound");
    shell.see(&["web is at web-ckpt-"]).resize((100, 30));
    shell.press("echo it is $word\r").see(&["it is before"]).press("stty size; exit 4\r").see(&["30 100"]);
    assert_eq!(shell.finish(), Some(4));
    assert!(shell.is_restored());
}

#[test]
fn a_panicked_machine_is_saved_by_force_read_through_its_journal_and_rewound() {
    let world = machine();
    world.run("checkpoint web");
    world.run("exec web --no-checkpoint --detach -- sh -c 'sleep 1; mkdir /root/late; echo last words > /root/late/note; sync /root/late/note; echo c > /proc/sysrq-trigger'");
    std::thread::sleep(std::time::Duration::from_secs(2));
    let forced = eventually(
        || "the panic".to_owned(),
        || Some(world.json("checkpoint web")).filter(|saved| saved["forced"] == true),
    );
    assert_eq!(world.run(&format!("cat web /root/late/note --at {}", forced["id"])), "last words\n");
    world.run("rewind web --to 1 -y");
    assert_eq!(world.inside("web", "ls /root; echo alive"), "alive");
}

#[test]
fn a_rewind_that_cannot_finish_leaves_the_machine_running_as_it_was() {
    let world = machine();
    world.inside("web", "echo first > /root/note");
    world.run("checkpoint web");
    world.inside("web", "echo second > /root/note; echo memory > /dev/shm/note");
    // Some stored object that is not device state, as from a QEMU that this one cannot follow.
    let catalog = rusqlite::Connection::open(world.store().join("catalog.db")).unwrap();
    catalog.execute("UPDATE checkpoints SET state = json_set(state, '$.machine.devices', state ->> '$.machine.processes') WHERE number = 1", []).unwrap();
    drop(catalog);

    let refused = world.try_run("rewind web -y").stderr;
    assert_has(&refused, "the machine runs on as it was");
    assert_has(&refused, "--to 1 --boot");
    assert_eq!(world.inside("web", "cat /root/note /dev/shm/note"), "second\nmemory");
    world.run("rewind web --to 1 --boot -y");
    assert_eq!(world.inside("web", "cat /root/note"), "first");
}

#[test]
fn a_machine_whose_driver_does_not_work_here_is_read_and_booted_from_its_disk() {
    let world = machine();
    world.inside("web", "echo kept > /root/note");
    world.run("sandbox stop web");
    // As if the store had come from a host with KVM, and a belay whose devices are not these.
    let catalog = rusqlite::Connection::open(world.store().join("catalog.db")).unwrap();
    catalog.execute_batch("UPDATE checkpoints SET state = json_set(state, '$.machine.accelerator', 'own', '$.machine.devices', state ->> '$.machine.processes');
        UPDATE sandboxes SET spec = json_set(spec, '$.machine.image.state.accelerator', 'own')").unwrap();
    drop(catalog);

    assert_eq!(world.json("sandbox show web")["driver"], "kvm");
    assert_eq!(world.run("cat web /root/note"), "kept\n");
    assert_has(&world.try_run("exec web -- true").stderr, "--to 1 --boot");
    world.run("rewind web --to 1 --boot -y");
    world.run("checkpoint web");
    world.inside("web", "rm /root/note");
    world.run("rewind web -y");
    assert_eq!(world.inside("web", "cat /root/note"), "kept");
}
