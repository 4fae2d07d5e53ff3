//! Programs that run on: their output as it comes, their failures, and `belay ps`.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use belay_tests::{Background, World, eventually};

use crate::machine::machine;
use crate::{assert_has, fields};

fn await_output(world: &World, name: &str, step: u32, text: &str) {
    let output = || world.json(&format!("step show {name} {step}"))["output"].to_string();
    eventually(|| format!("{text} in {}", output()), || output().contains(text).then_some(()));
}

#[test]
fn a_detached_command_that_fails_at_once_says_so() {
    let world = World::new();
    world.track();
    let outcome = world.try_run("exec --detach -- sh -c 'echo the port is taken >&2; exit 3'");
    assert_eq!((outcome.code, &*outcome.stdout), (3, ""));
    assert_has(&outcome.stderr, "the port is taken\nerror: the command failed at once, with exit code 3");
    let outcome = world.try_run("exec --detach -- no-such-program");
    assert_eq!(outcome.code, 127);
    assert_has(&outcome.stderr, "no-such-program: command not found");
    assert_has(&world.try_run("exec --detach --workdir none -- true").stderr, "none is not a directory");
    assert_eq!(fields(&world.json("step ls"), &["state", "exit_code"])[..2], ["ended 3", "ended 127"]);
}

#[test]
fn output_is_followed_while_it_comes_and_a_late_failure_is_recorded() {
    for flag in ["--detach", ""] {
        let mut world = World::new();
        world.set("GREETING", "hello");
        world.track();
        world.sh("mkfifo ../go");
        let script = "echo $GREETING; printf \"password = correct-\"; cat ../go; exit 4";
        let _exec = Background(
            world
                .command("sh")
                .args(["-c", &format!("exec $BELAY exec {flag} -- sh -c '{script}'")])
                .stdout(Stdio::null())
                .spawn()
                .unwrap(),
        );
        eventually(|| "the step".to_owned(), || world.json("step ls").get(0).cloned());
        let mut follower = Background(
            world.belay(["step", "show", "1", "--follow"]).stdout(Stdio::piped()).spawn().unwrap(),
        );
        let mut lines = BufReader::new(follower.0.stdout.take().unwrap()).lines().map(Result::unwrap);
        assert_eq!(lines.next().unwrap(), "│ hello");
        if !flag.is_empty() {
            eventually(
                || "the start".to_owned(),
                || (world.json("step show 1")["state"] == "background").then_some(()),
            );
        }
        world.sh("! grep -r correct- ../store/sandboxes/*/output; printf 'horse1\\nbye\\n' > ../go");
        assert_eq!([lines.next().unwrap(), lines.next().unwrap()], ["│ password = ***", "│ bye"]);
        eventually(
            || "the exit code".to_owned(),
            || (world.json("step show 1")["exit_code"] == 4).then_some(()),
        );
        assert_eq!(world.sh("ls ../store/sandboxes/*/output"), "");
    }
}

#[test]
fn ps_lists_a_folders_servers_with_their_ports_and_steps() {
    let world = World::new().isolated();
    world.track();
    let first = world.json("exec --detach -- python3 -um http.server -b 127.0.0.1 8711")["pid"].clone();
    world
        .conversation("one")
        .run("(cd /; setsid python3 -m http.server -b 127.0.0.1 8712 >/dev/null 2>&1 & echo $! > ~/pid)");
    let listed = || {
        let mut all = fields(&world.json("ps"), &["ports", "step"]);
        all.sort();
        all
    };
    eventually(|| format!("{:?}", listed()), || (listed() == ["[8711] 1", "[8712] 2"]).then_some(()));
    await_output(&world, "app", 1, "Serving HTTP");
    world.sh(&format!("kill {first} $(cat ../pid)"));
    eventually(|| format!("{:?}", listed()), || listed().is_empty().then_some(()));
}

#[test]
fn in_a_machine_a_detached_program_is_heard_listed_and_followed_through_a_rewind() {
    let world = machine();
    let failed = world.try_run("exec web --detach -- sh -c 'echo broken >&2; exit 2'");
    assert_eq!(failed.code, 2);
    assert_has(&failed.stderr, "broken");
    world.run("exec web --detach -- redis-server --port 7001 --save ''");
    await_output(&world, "web", 2, "Ready to accept");
    world.run("checkpoint web --label up");
    let server = fields(&world.json("ps web"), &["ports", "step"]);
    assert!(server.contains(&"[7001] 2".to_owned()), "{server:?}");
    world.run("rewind web --to up -y");
    world.try_run("exec web -- redis-cli -p 7001 shutdown");
    await_output(&world, "web", 2, "ready to exit");
    assert_eq!(world.run("shell web --at up <<END\nredis-cli -p 7001 ping\nEND"), "PONG\n");
    assert_eq!(fields(&world.json("sandbox ls"), &["name"]), ["web"]);
}

#[test]
fn a_shell_in_the_past_changes_only_its_copy() {
    let world = World::new();
    world.sh("echo then > a");
    world.track();
    world.sh("echo now > a");
    let script = format!(
        "cat {}/a; rm a; \\$BELAY checkpoint app 2>/dev/null || echo refused",
        world.project().display()
    );
    assert_eq!(world.run(&format!("shell --at 0 <<END\n{script}\nEND")), "then\nrefused\n");
    assert_eq!(world.sh("cat a; ls ../store/checks"), "now\n");
}
