//! What goes wrong with remotes gives a clear error, and loses nothing.

use belay_tests::{Background, Minio, World, started};

use crate::fault_points::{cases, run_armed};
use crate::remotes::{bytes_at_remote, share, sharing_a_directory};
use crate::{assert_has, assert_refused, numbers};

#[test]
fn a_wrong_key_or_address_is_refused() {
    let (world, mut other) = (World::new(), World::new());
    let url = format!("file://{}", world.path("remote").display());
    assert_refused(&world, "pull app", "there is no remote");
    for (url, why) in [
        ("remote", "not the address"),
        ("https://example.test/a", "not the address"),
        ("s3://history", "no credentials"),
    ] {
        assert_has(
            &world.sh(&format!("AWS_EC2_METADATA_DISABLED=true $BELAY remote add team {url} 2>&1 || true")),
            why,
        );
    }
    assert_has(
        &world.sh("AWS_ENDPOINT_URL=http://example.test $BELAY remote add team s3://history 2>&1 || true"),
        "plain HTTP",
    );
    world.run(&format!("remote add team {url}"));
    let key = world.run("remote key");
    assert_refused(&other, &format!("remote add team {url}"), "needs its key");
    for (key, why) in [
        ("swordfish", "not a remote's key"),
        (&format!("belay-key-{}", "0".repeat(64)), "the key is not that of"),
    ] {
        other.set("BELAY_REMOTE_KEY", key);
        assert_refused(&other, &format!("remote add team {url}"), why);
    }
    assert_eq!(other.json("remote ls"), serde_json::json!([]));
    world.sh(&format!("$BELAY remote rm team; $BELAY remote add again {url}/"));
    assert_eq!(world.run("remote key"), key);
    assert_refused(&world, "pull app", "no sandbox named");

    world.sh("touch a; $BELAY remote add inner $PWD/inner");
    assert_has(
        &other.sh(&format!(
            "BELAY_REMOTE_KEY={} $BELAY remote add typo ../typo 2>&1",
            world.run("remote key again").trim()
        )),
        "new, empty",
    );
    assert_refused(&world, &format!("remote add used {:?}", world.project()), "not empty");
    world.track();
    assert_refused(&world, "push --remote inner", "lies inside app");
}

#[test]
fn a_damaged_or_swapped_file_is_named_and_a_resend_mends_it() {
    let (world, other) = sharing_a_directory();
    world.sh("seq 9999 > a");
    world.track();
    world.run("push");
    let files = world.sh("cp -a ../remote ../whole; find ../remote/sandboxes -type f");
    let files = Vec::from_iter(files.lines());
    assert_eq!(files.len(), 5);
    for (index, file) in files.iter().enumerate() {
        let swap = format!("cp {} {file}", files[(index + 1) % files.len()]);
        for harm in [
            format!("printf xx | dd of={file} bs=1 seek=20 conv=notrunc"),
            format!("truncate -s -1 {file}"),
            swap,
        ] {
            world.sh(&format!("cp -a ../whole/. ../remote; {harm}"));
            let fresh = other.sh(&format!("rm -rf ../fresh; export BELAY_HOME=../fresh; $BELAY remote add team file://{}; $BELAY pull app 2>&1 || $BELAY sandbox ls", world.path("remote").display()));
            [&file["../remote".len()..], "damaged", "no sandboxes"]
                .iter()
                .for_each(|part| assert_has(&fresh, part));
        }
    }
    world.sh("find ../remote/sandboxes -type f | xargs truncate -s 50");
    world.run("push --resend");
    other.run("pull app");
    assert_eq!(other.run("cat app a"), world.read("project/a"));
}

#[test]
fn an_overloaded_server_is_tried_again_and_a_full_disk_loses_nothing() {
    let mut world = World::new().isolated();
    let _minio = Minio::start(&mut world);
    world.write("failures", "3");
    let _relay = Background(started(world.command("python3").args([
        "-c",
        include_str!("scripts/overloaded.py"),
        "../failures",
    ])));
    world.set("AWS_ENDPOINT_URL", "http://127.0.0.1:9001");
    let mut other = world.neighbour();
    assert_refused(&world, "remote add team s3://absent", "create the bucket");
    assert_has(
        &world.sh("AWS_SECRET_ACCESS_KEY=wrong $BELAY remote add team s3://history 2>&1 || true"),
        "check the AWS_* variables",
    );
    world.write("failures", "3");
    share(&world, &mut other, "S3://history");
    assert_eq!(world.json("remote ls")[0]["endpoint"], "http://127.0.0.1:9001");
    world.sh("echo 1 > a");
    world.track();
    world.write("failures", "3");
    world.run("push");
    world.sh("head -c 3000000 /dev/urandom > a; echo 999 > ../failures");
    assert_refused(&world, "push", "Please reduce your request rate");
    assert_eq!(other.json("pull app")["checkpoints"], 1);
    world.write("failures", "0");
    world.run("push");

    other.configure("[store]\nmin_free = 0");
    let small = other.sh("mkdir ../small; mount -t tmpfs -o size=2M none ../small; export BELAY_HOME=../small/store
        $BELAY remote add team s3://history; $BELAY pull app 2>&1 || mount -o remount,size=20M ../small; $BELAY pull app; $BELAY check");
    assert!(small.contains("No space left") || small.contains("free on the store's disk"), "{small}");
    world.sh("mkdir ../remote; mount -t tmpfs -o size=2M none ../remote; $BELAY remote add disk file://$HOME/remote");
    assert_refused(&world, "push --remote disk", "No space left");
    assert_eq!(world.json("remote show disk"), serde_json::json!([]));
    world.sh("mount -o remount,size=20M ../remote; $BELAY push --remote disk");
    assert_eq!(bytes_at_remote(&world) / 100_000, 30);
}

/// `app` and its fork are pushed and mirrored. `app` has since forgotten a file, and has taken another checkpoint.
fn pushed_and_changed() -> (World, World) {
    let (world, other) = sharing_a_directory();
    world.sh("for name in kept secret; do head -c 200000 /dev/urandom > $name; done; $BELAY sandbox create app --folder .; rm secret
        $BELAY fork app idea; $BELAY push app; $BELAY push idea; head -c 200000 /dev/urandom > new; $BELAY checkpoint; $BELAY forget secret -y");
    other.run("pull app");
    (world, other)
}

#[test]
fn a_push_is_whole_or_absent_wherever_it_is_cut() {
    let (outcome, mut passes) = run_armed(&pushed_and_changed().0, "push app", "");
    outcome.succeeded("push");
    passes.retain(|point, _| point.starts_with("remote."));
    assert_eq!(passes.len(), 5, "{passes:?}");
    let every_pass =
        passes.iter().flat_map(|(point, &count)| (1..=count).map(move |pass| format!("{point} {pass} kill")));
    for case in every_pass.chain(passes.keys().map(|point| format!("{point} 1 ENOSPC"))) {
        let (world, other) = pushed_and_changed();
        let (outcome, _) = run_armed(&world, "push app", &case);
        assert!(outcome.code == -1 || outcome.stderr.contains("No space left"), "{case}: {outcome:?}");
        let fresh = format!(
            "export BELAY_HOME=../fresh; $BELAY remote add team file://{}; $BELAY pull app; $BELAY pull idea; $BELAY check",
            world.path("remote").display()
        );
        other.sh(&fresh);
        let size = bytes_at_remote(&world);
        let again = world.json("push app")["bytes"].as_u64().unwrap();
        // The first file to be written is the new pack, and the last is the old one without `secret`.
        assert!(
            again < 210_000 || size < 600_000 || case.contains("put"),
            "{case}: {again} bytes were sent again"
        );
        other.run("pull app");
        assert_eq!((numbers(&other, "app"), bytes_at_remote(&world) / 100_000), (vec![0, 1, 2], 4), "{case}");
    }
}

#[test]
fn a_pull_is_whole_or_absent_wherever_it_is_cut() {
    let prepare = || {
        let (world, other) = pushed_and_changed();
        world.run("push app");
        (world, other)
    };
    let (_world, other) = prepare();
    let (outcome, passes) = run_armed(&other, "pull app", "");
    outcome.succeeded("pull");
    for case in cases(&passes).into_iter().filter(|case| !case.ends_with("EIO")) {
        let (world, other) = prepare();
        let (outcome, _) = run_armed(&other, "pull app", &case);
        assert!(outcome.code <= 0 || outcome.stderr.contains("No space left"), "{case}: {outcome:?}");
        assert!([&[0, 1][..], &[0, 1, 2]].contains(&&*numbers(&other, "app")), "{case}");
        other.sh("$BELAY check; $BELAY pull app");
        assert_eq!(
            other.try_run("cat app new").bytes,
            std::fs::read(world.path("project/new")).unwrap(),
            "{case}"
        );
        assert_eq!(other.json("status app")["store_bytes"].as_u64().unwrap() / 100_000, 4, "{case}");
    }
}
