use belay_tests::{Outcome, Terminal, World};

use crate::assert_has;

#[test]
fn the_demo_wrecks_a_real_shop_that_a_rewind_brings_back() {
    let world = World::with_image().unprivileged();
    let mut terminal = Terminal::open(&world, &["demo", "-y"], (160, 48));
    terminal.see(&["The shop has just been wrecked"]).see(&["rm -rf data .env", "−14"]).press("q");
    assert_eq!(terminal.finish(), Some(0));
    assert_eq!(world.try_run("exec demo -- curl -s localhost:8000").code, 7);
    world.run("rewind demo -y");
    assert_eq!(world.run("exec demo -- curl -s localhost:8000"), "12 orders, 3 open carts\n");
}

#[test]
fn without_a_machine_the_demo_says_why_uses_a_container_and_starts_afresh_each_time() {
    let world = World::for_containers("");
    world.sh(
        "mkdir ~/bin; for tool in nsenter sh sed rm mkdir mktemp cat seq; do ln -s $(command -v $tool) ~/bin; done",
    );
    let demo = || Outcome::of(world.belay(["demo", "--no-dashboard"]).env("PATH", world.path("home/bin")));
    let first = demo();
    assert_has(
        &first.stderr,
        "the demo uses a container, since there is no machine: belay's own image needs mmdebstrap",
    );
    assert_eq!(first.code, 0, "{first:?}");
    let checkpoints = world.json("sandbox show demo")["checkpoints"].clone();
    world.run("rewind demo -y");
    assert_has(&world.run("cat demo .env"), "SHOP_SECRET");
    world.run("checkpoint demo");

    assert_eq!(demo().code, 0);
    assert_eq!(world.json("sandbox show demo")["checkpoints"], checkpoints);
    assert_eq!(world.sh("ls ../tmp | grep -c demo"), "1\n");
}

#[test]
fn without_namespaces_either_the_demo_uses_a_folder_and_an_agent_does_not() {
    let world = World::for_containers(
        "mount -t tmpfs none /dev/net; test ! -e /dev/kvm || mount --bind /dev/null /dev/kvm",
    );
    let without = |line: &str| {
        let script = format!(
            "echo 0 > /proc/sys/user/max_user_namespaces; exec setpriv --bounding-set -all $BELAY {line}"
        );
        Outcome::of(world.command("unshare").args(["--user", "--map-root-user", "sh", "-c", &script]))
    };
    assert_has(&without("demo --no-dashboard").stderr, "the demo uses a folder");
    assert_has(&without("agent run -y -- touch ran").stderr, "pass `--folder .`");
    assert_eq!(world.sh("ls"), "");
    // With namespaces, an agent gets a container where a machine would be emulated.
    world.run("agent run -y --name app -- touch ran");
    assert_eq!(world.json("sandbox show app")["kind"], "container");
}

#[test]
fn the_demo_leaves_a_users_own_sandbox_of_that_name() {
    let world = World::new();
    world.run("sandbox create demo --folder .");
    assert_has(&world.try_run("demo --folder -y").stderr, "a sandbox of your own named demo");
    assert_eq!(world.json("sandbox show demo")["path"], world.project().to_str().unwrap());
}
