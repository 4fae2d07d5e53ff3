//! Runs machine tests under the `kvm` driver: on this host if its KVM works, and otherwise in the lab.
//!
//! The lab is an emulated machine whose processor has AMD-V, so its kernel offers a standard KVM. It shows what is
//! correct, and distorts times. `BELAY_LAB` names other tests to run there, as for `cargo test`.

use std::process::Stdio;

use belay_tests::{Outcome, World};

use crate::assert_has;

/// Each test takes a minute or more in the lab, so by default only the one that checks the most runs there.
const TESTS: &str = "machine_random::";
/// Hashing is quicker without the wide instructions, which are emulated badly.
const WITH_NESTING: &str = r#"#!/bin/bash
PATH=${PATH#*:} exec qemu-system-x86_64 "${@/svm=off/svm=on,avx=off,avx2=off}"
"#;

#[test]
fn machine_tests_pass_under_the_kvm_driver() {
    let (mut world, own) = (World::with_image(), std::env::current_exe().unwrap());
    let tests = std::env::var("BELAY_LAB").unwrap_or_else(|_| TESTS.to_owned());
    let has_kvm = world.json("doctor")["checks"]
        .as_array()
        .unwrap()
        .iter()
        .any(|check| check["name"] == "kvm" && check["status"] == "ok");
    let mut run = if has_kvm {
        let mut run = std::process::Command::new(own);
        run.env("BELAY_DRIVER", "kvm");
        run
    } else {
        assert_has(
            &world.try_run("sandbox create web --driver kvm").stderr,
            "the kvm driver does not work here",
        );
        build_lab(&mut world, &own);
        let mut run = world.belay(
            "exec lab --no-checkpoint --env BELAY_DRIVER=kvm --env BELAY_ROUNDS -- /opt/deps/e2e".split(' '),
        );
        run.envs(std::env::var("BELAY_ROUNDS").map(|rounds| ("BELAY_ROUNDS", rounds)));
        run
    };
    let report = Outcome::of(run.args(["--skip", "lab::"]).args(tests.split(' '))).succeeded(&tests);
    println!("{report}");
    assert!(!report.contains(" 0 passed"), "{report}");
}

/// It gets belay, this program and the image, laid out as they are here. The packs are copies, since tar takes
/// another test's new link to one for a change.
fn build_lab(world: &mut World, own: &std::path::Path) {
    world.write("tmp/bin/qemu-system-x86_64", WITH_NESTING);
    world.sh(&format!(
        "cd ../tmp; chmod +x bin/*; mkdir -p opt/deps opt/test-image usr/sbin; cp /sbin/e2fsck.static usr/sbin
         strip -o opt/belay \"$BELAY\"; strip -o opt/deps/e2e {own:?}; cp -r ../store/packs opt/test-image; cp ../store/catalog.db opt/test-image"
    ));
    let path = world.environment().into_iter().rfind(|(name, _)| name == "PATH").unwrap().1;
    world.set("PATH", &format!("{}:{path}", world.path("tmp/bin").display()));
    // With two processors, nested guests hang.
    world.run("sandbox create lab --driver qemu --cpus 1 --memory 4G");
    let mut archive = world
        .command("tar")
        .args(["-c", "-C", "../tmp", "opt", "usr/sbin/e2fsck.static"])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let script = "tar -x -C / --no-same-owner; modprobe kvm_amd; chmod 666 /dev/kvm";
    let mut unpack = world.belay(["exec", "lab", "--no-checkpoint", "--", "sh", "-ec", script]);
    Outcome::of(unpack.stdin(archive.stdout.take().unwrap())).succeeded(script);
    assert!(archive.wait().unwrap().success());
}
