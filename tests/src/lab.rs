//! A place where the `kvm` driver runs: this host if its KVM works, and otherwise the lab.
//!
//! The lab is an emulated machine whose processor has AMD-V, so its kernel offers a standard KVM. It shows what is
//! correct, and distorts times.

use std::process::{Command, Stdio};

use crate::{Outcome, World};

/// Hashing is quicker without the wide instructions, which are emulated badly.
const WITH_NESTING: &str = r#"#!/bin/bash
exec qemu-system-x86_64 "${@/svm=off/svm=on,avx=off,avx2=off}"
"#;
/// Code that stays at one address is translated once.
const PREPARE: &str = "tar -x -C / --no-same-owner; modprobe kvm_amd; chmod 666 /dev/kvm; sysctl -q kernel.randomize_va_space=0";

pub struct KvmHost {
    world: World,
    pub is_lab: bool,
}

impl KvmHost {
    pub fn find() -> Self {
        let mut world = World::with_image();
        let checks = world.json("doctor")["checks"].clone();
        let is_lab =
            !checks.as_array().unwrap().iter().any(|check| check["name"] == "kvm" && check["status"] == "ok");
        if is_lab {
            build_lab(&mut world);
        }
        Self { world, is_lab }
    }

    /// Runs this very program there, with `kvm` as its driver.
    pub fn own_program(&self) -> Command {
        if !self.is_lab {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.env("BELAY_DRIVER", "kvm");
            return command;
        }
        let line = "exec lab --no-checkpoint --env BELAY_DRIVER=kvm --env BELAY_ROUNDS -- /opt/deps/program";
        let mut command = self.world.belay(line.split(' '));
        command.envs(std::env::var("BELAY_ROUNDS").map(|rounds| ("BELAY_ROUNDS", rounds)));
        command
    }
}

/// It gets belay, this program and the image, laid out as they are here. The packs are copies, since tar takes
/// another test's new link to one for a change.
fn build_lab(world: &mut World) {
    world.wrap_qemu(WITH_NESTING);
    world.sh(&format!(
        "cd ../tmp; mkdir -p opt/deps opt/test-image usr/sbin; cp /sbin/e2fsck.static usr/sbin; cp /bin/busybox usr/sbin/ip
         strip -o opt/belay \"$BELAY\"; strip -o opt/deps/program {:?}; cp -r ../store/packs ../store/catalog.db opt/test-image",
        std::env::current_exe().unwrap()
    ));
    // With two processors, nested guests hang.
    world.run("sandbox create lab --driver qemu --cpus 1 --memory 6G");
    let mut archive = world
        .command("tar")
        .args("-c -C ../tmp opt usr/sbin/e2fsck.static usr/sbin/ip".split(' '))
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut unpack = world.belay(["exec", "lab", "--no-checkpoint", "--", "sh", "-ec", PREPARE]);
    Outcome::of(unpack.stdin(archive.stdout.take().unwrap())).succeeded(PREPARE);
    assert!(archive.wait().unwrap().success());
}
