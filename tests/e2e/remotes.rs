//! `belay remote`, `push` and `pull`.

use std::process::Stdio;

use belay_tests::{Background, Minio, Terminal, World, eventually};
use serde_json::json;

use crate::inventory::{Times, inventory};
use crate::machine::{SERVICES, ask_in};
use crate::{assert_has, assert_refused, fields, numbers};

/// Gives both worlds the remote `team` at `url`.
pub(crate) fn share(world: &World, other: &mut World, url: &str) {
    assert_has(&world.try_run(&format!("remote add team {url}")).stderr, "new key");
    other.set("BELAY_REMOTE_KEY", &world.run("remote key"));
    other.run(&format!("remote add team {url}"));
}

/// Two worlds that share a remote in the first one's directory `remote`.
pub(crate) fn sharing_a_directory() -> (World, World) {
    let (world, mut other) = (World::new(), World::new());
    share(&world, &mut other, &format!("file://{}", world.path("remote").display()));
    (world, other)
}

pub(crate) fn bytes_at_remote(world: &World) -> u64 {
    world.sh("find ../remote -type f -printf '%s\\n'").lines().map(|size| size.parse::<u64>().unwrap()).sum()
}

#[test]
fn a_folder_and_a_running_machine_travel_through_s3_encrypted_and_their_forks_work() {
    let mut world = World::with_image().isolated();
    let _minio = Minio::start(&mut world);
    let mut other = world.neighbour();
    share(&world, &mut other, "s3://history/of/the-team");
    world.sh("mkdir payroll; echo PASSWORD=swordfish-$((6*7)) > payroll/salaries.env; ln -s payroll link; head -c 300000 /dev/urandom > noise");
    world.run("sandbox create treasury --folder .");
    world.work("tidy the ledger", &["rm link", "echo more >> payroll/salaries.env"], "All tests pass.");
    world.run("sandbox create web --mount .:/work --allow example.test");
    world.inside("web", SERVICES);
    assert_eq!(ask_in(&world, "web", "counter", ""), "1");
    let pushed = world.json("push treasury");
    assert_eq!(
        fields(&json!([pushed]), &["sandbox", "remote", "head", "checkpoints"]),
        ["treasury team treasury-ckpt-2 3"]
    );
    let machine_bytes = world.json("push web")["bytes"].as_u64().unwrap();
    assert_eq!(fields(&other.json("remote show"), &["name", "kind"]), ["treasury folder", "web machine"]);

    // Compression would hide text too, so look also for bytes that it leaves as they are.
    let noise = std::fs::read(world.path("project/noise")).unwrap();
    world.write(
        "tmp/sample",
        noise[1000..].split(|byte| [b'\n', 0].contains(byte)).find(|line| line.len() > 20).unwrap(),
    );
    let search = "export LC_ALL=C; grep -rlaF -f ../tmp/sample -e payroll -e salaries -e swordfish -e treasury -e ledger";
    assert_ne!(world.sh(&format!("{search} ../store/packs")), "");
    assert_eq!(
        world.sh(&format!("{search} ../minio || true; find ../minio | grep -e treasury -e /web || true")),
        ""
    );

    other.run("pull treasury");
    assert_eq!(other.json("pull web")["head"], world.json("sandbox show web")["head"]);
    for line in ["checkpoint ls", "run ls", "log verify", "review"] {
        assert_eq!(
            other.json(&format!("{line} treasury")),
            world.json(&format!("{line} treasury")),
            "{line}"
        );
    }
    let steps = |world: &World| {
        fields(&world.json("step ls treasury"), &["step", "run", "line", "state", "after", "started_at"])
    };
    assert_eq!(steps(&other), steps(&world));
    let trace = format!("trace show {}", world.json("run ls treasury")[0]["trace_id"]);
    assert_eq!(other.json(&trace), world.json(&trace));
    assert_eq!(other.run("cat web /work/payroll/salaries.env"), "PASSWORD=swordfish-42\nmore\n");
    assert_has(&other.run("diff treasury 0"), "link");
    for line in [
        "exec web -- true",
        "checkpoint treasury",
        "undo treasury -y",
        "rewind web -y",
        "push treasury",
        "run accept treasury-run-1",
        "watch treasury",
        "sandbox start web",
    ] {
        assert_refused(&other, line, "is a mirror");
    }
    other.run("fork treasury copy");
    assert_eq!(inventory(&other.path("project/copy"), Times::With), inventory(&world.project(), Times::With));
    assert_eq!(other.json("fork web mine")["network"], json!([]));
    assert_eq!(
        (ask_in(&other, "mine", "counter", ""), ask_in(&other, "mine", "client", "incr b")),
        ("2".to_owned(), ":3".to_owned())
    );

    // The fork borrows the machine's packs, which stay for it when the machine is erased.
    assert!(other.json("push mine")["bytes"].as_u64().unwrap() < machine_bytes / 10);
    world.run("remote erase team web -y");
    let third = other.neighbour();
    third.sh("$BELAY remote add team s3://history/of/the-team; $BELAY pull mine; $BELAY fork mine last");
    assert_eq!(ask_in(&third, "last", "counter", ""), "3");
    world.run("remote erase team '*' -y");
    assert_eq!(Minio::request(&world, &[], "history?list-type=2").stdout.matches("<Key>").count(), 1);
}

#[test]
fn only_what_is_lacking_travels_and_what_is_forgotten_or_pruned_goes_everywhere() {
    let (world, other) = sharing_a_directory();
    world.sh("for name in kept secret old; do head -c 1000000 /dev/urandom > $name; done; echo 1 > note");
    world.track();
    let moved = |world: &World, line: &str| world.json(line)["bytes"].as_u64().unwrap() / 100_000;
    assert_eq!([moved(&world, "push"), moved(&other, "pull app")], [30; 2]);
    world.run("exec -- sh -c 'echo 2 > note; rm secret; head -c 1000000 /dev/urandom > old'");
    assert_eq!([moved(&world, "push"), moved(&other, "pull app")], [10; 2]);
    world.run("exec -- sh -c 'echo 3 > note; rm old'");
    assert_eq!([moved(&world, "push"), moved(&other, "pull app")], [0; 2]);
    assert_eq!([&world.json("push")["changed"], &other.json("pull app")["changed"]], [false; 2]);

    // A fork that borrows `kept` does not keep `secret` alive, although both lie in one pack.
    world.run("fork app idea");
    assert_eq!(moved(&world, "push idea"), 0);
    world.run("forget app secret -y");
    world.run("push app");
    assert_eq!(bytes_at_remote(&world) / 100_000, 30);
    world.run("checkpoint rm app 1 -y");
    world.run("push app");
    other.run("pull app");
    assert_eq!(numbers(&other, "app"), [0, 2]);
    assert_refused(&other, "cat app secret --at 0", "forgotten");
    assert_eq!(
        [bytes_at_remote(&world), other.json("status app")["store_bytes"].as_u64().unwrap()]
            .map(|bytes| bytes / 100_000),
        [20; 2]
    );
    other.sh("$BELAY pull idea; $BELAY fork idea copy; $BELAY check; $BELAY sandbox rm app -y");
    assert_eq!(
        inventory(&other.path("project/copy"), Times::With),
        inventory(&world.path("idea"), Times::With)
    );
}

#[test]
fn many_pushes_leave_few_packs() {
    let (world, other) = sharing_a_directory();
    world.track();
    world.sh("for n in $(seq 80); do echo $n > file$n; $BELAY push; done");
    assert!(world.sh("find ../remote -type f").lines().count() < 140);
    assert_eq!(other.json("pull app")["checkpoints"], 81);
    assert_eq!(other.run("cat app file80"), "80\n");
}

#[test]
fn a_second_writer_is_refused() {
    let (world, other) = sharing_a_directory();
    world.track();
    world.run("push");
    other.track();
    assert_refused(&other, "push", "another sandbox named app");
    assert_refused(&other, "pull app", "not a mirror");
    other.run("push --name theirs");
    assert_eq!(other.json("push")["sandbox"], "theirs");
    assert_eq!(other.json("pull app --name first")["head"], "first-ckpt-0");
    assert_eq!(other.json("pull first")["changed"], false);

    world.run(&format!("export {:?}", other.path("file")));
    other.run("import ../file --name twin");
    assert_refused(&other, "push twin --name app", "owned by another store");
    world.sh("cp -a ../store ../backup; echo 1 > a; $BELAY push");
    let stale = world.sh("echo 2 > a; BELAY_HOME=../backup $BELAY push 2>&1 || true");
    assert_has(&stale, "another copy of the store");
    other.run("pull first");
    assert_eq!(other.run("cat first a"), "1\n");
}

#[test]
fn a_mirror_follows_an_agent_that_runs_elsewhere() {
    let (world, other) = sharing_a_directory();
    world.track();
    world.run("push");
    let follow = |world: &World, verb: &str| {
        Background(world.belay([verb, "app", "--follow"]).stdout(Stdio::null()).spawn().unwrap())
    };
    let _followers = [follow(&world, "push"), follow(&other, "pull")];
    eventually(|| "the mirror".to_owned(), || (other.try_run("sandbox show app").code == 0).then_some(()));
    let mut dashboard = Terminal::open(&other, &[], (140, 30));
    dashboard.see(&["app", "mirror"]);
    world.sh("mkfifo ../go");
    let _step = Background(world.belay(["exec", "--", "sh", "-c", "cat ../go > greeting"]).spawn().unwrap());
    dashboard.see(&["cat ../go", "running"]);
    world.sh("echo hello > ../go");
    dashboard
        .see(&["@", "cat ../go"])
        .press("@")
        .see(&["+ hello"])
        .press("c")
        .see(&["is a mirror"])
        .press("\rq");
    assert_eq!(dashboard.finish(), Some(0));
}
