//! `belay bisect`, in copies of a folder and in forks of a machine.

use std::process::Stdio;

use belay_tests::{AGENT, Background, World, eventually, is_alive, script};

use crate::{assert_has, assert_refused, fields, numbers};

#[test]
fn a_folder_is_bisected_in_copies_that_lie_over_it_and_reach_nothing() {
    for world in [World::new(), World::new().unprivileged()] {
        world.sh("echo 0 > count");
        world.track();
        for number in 1..=12 {
            world.run(&format!("exec -- sh -c 'echo {number} > count'"));
        }
        // It reads by the folder's own path, writes there, and sees no network but its own loopback.
        let check = |test: &str| {
            format!(
                "sh -c 'cd {}; n=$(cat count); rm count; [ $(grep -c : /proc/net/dev) = 1 ] && {test}'",
                world.project().display()
            )
        };
        let found = world.json(&format!("bisect -- {}", check("[ $n -lt 7 ]")));
        assert_eq!(
            fields(&vec![found].into(), &["last_good", "first_bad", "command"]),
            ["app-ckpt-6 app-ckpt-7 sh -c 'echo 7 > count'"]
        );
        assert_eq!((world.read("project/count"), numbers(&world, "app").len()), ("12\n".to_owned(), 13));
        assert_eq!(world.sh("ls $BELAY_HOME/checks"), "");

        let found = world
            .json(&format!("bisect --good 2 -- {}", check("case $n in 6|7) exit 125; esac; [ $n -lt 7 ]")));
        assert_eq!(
            fields(&vec![found].into(), &["last_good", "first_bad", "skipped"]),
            [r#"app-ckpt-5 app-ckpt-8 ["app-ckpt-6","app-ckpt-7"]"#]
        );
    }
}

#[test]
fn a_check_that_tells_nothing_is_an_error_and_an_outside_edit_has_no_command() {
    let world = World::new();
    world.track();
    world.run("exec -- touch a");
    assert_refused(&world, "bisect -- true", "the check passes at app-ckpt-1");
    assert_refused(&world, "bisect -- ./missing", "already fails at app-ckpt-0: ./missing: No such file");
    assert_refused(&world, "bisect --timeout 1 -- sleep 600", "it took too long");
    assert_refused(&world, "bisect --good 1 --bad 0 -- true", "does not come before");
    world.sh("touch b");
    let found = world.json("bisect --bad now -- test ! -e b");
    assert_eq!(fields(&vec![found].into(), &["first_bad", "command"]), ["app-ckpt-2 null"]);
}

#[test]
fn a_check_ends_with_belay_and_with_its_terminal_unless_under_nohup() {
    let world = World::new();
    world.track();
    world.run("exec -- touch a");
    let signal = |name: &str, wrapper: &str, then: &str| {
        world.sh(&format!(
            "rm -f ../pid ../go; {wrapper} $BELAY bisect -- sh -c 'echo $$ > $HOME/pid; until [ -e $HOME/go ]; do sleep 0.05; done; [ ! -e a ]' >/dev/null &
             until [ -s ../pid ]; do sleep 0.05; done; kill -{name} $!; {then}; wait $! && echo ended || echo $?"
        ))
    };
    let has_ended = || !is_alive(world.read("pid").trim().parse().unwrap());
    assert_eq!(signal("HUP", "env --default-signal", "true"), "1\n");
    assert!(has_ended());
    assert_eq!(signal("KILL", "", "true"), "137\n");
    eventually(|| "the check to end".to_owned(), || has_ended().then_some(()));
    assert_eq!(signal("HUP", "nohup", "touch ../go"), "ended\n");
    assert_eq!(world.sh("ls $BELAY_HOME/checks"), "");
}

#[test]
fn a_machines_forks_have_its_servers_and_not_its_agent_or_its_network() {
    let world = World::with_image().unprivileged();
    world.write("project/agent.py", AGENT);
    world.run("sandbox create web --mount .:/work --allow example.com");
    world.run("watch web --stop");
    let steps = [
        "redis-server --daemonize yes --save ''; until redis-cli set price 5; do sleep 0.1; done",
        "redis-cli set price 50",
        "touch /later",
    ];
    world
        .feed("exec web --no-checkpoint -- python3 /work/agent.py", script("reprice", &steps, "Done."))
        .succeeded("the agent");
    let (before, first) =
        (numbers(&world, "web"), world.json("run show web-run-1")["steps"][0]["after"].clone());

    // Memory alone has the price. An agent that woke would take its next step, and is seen to be stopped.
    let check =
        r#"grep -q 'State:.T' /proc/$(pgrep -of agent.py)/status && [ "$(redis-cli get price)" = 5 ]"#;
    world.write("check.sh", check);
    let found = world.json(&format!("bisect web --good {first} -- sh -c \"$(cat ../check.sh)\""));
    assert_eq!(found["command"], "redis-cli set price 50");
    assert_eq!(
        (numbers(&world, "web"), fields(&world.json("sandbox ls"), &["name"])),
        (before, vec!["web".to_owned()])
    );

    let mut slow = world.belay(["bisect", "web", "--", "sleep", "600"]);
    let slow = Background(slow.stderr(Stdio::null()).spawn().unwrap());
    let running = || {
        fields(&world.json("sandbox ls"), &["state", "name"])
            .into_iter()
            .find_map(|own| Some(own.strip_prefix("running check")?.to_owned()))
    };
    let fork = format!("check{}", eventually(|| "a fork".to_owned(), running));
    assert_has(
        &world.try_run(&format!("exec {fork} --no-checkpoint -- curl -s example.com")).stderr,
        "refused a connection to example.com",
    );
    drop(slow);
    eventually(
        || "the fork to go".to_owned(),
        || (world.json("sandbox ls").as_array().unwrap().len() == 1).then_some(()),
    );
}
