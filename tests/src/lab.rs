//! A place where the `kvm` driver runs: this host if its KVM works, and otherwise the lab.
//!
//! The lab is an emulated machine whose processor has AMD-V, so its kernel offers a standard KVM. The lab is good for
//! testing correctness, but its timings are distorted.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::{Background, Outcome, World};

/// A QEMU wrapper that turns on AMD-V, and turns off AVX, which is emulated so badly that hashing is faster without it.
const WITH_NESTING: &str = r#"#!/bin/bash
exec qemu-system-x86_64 "${@/svm=off/svm=on,avx=off,avx2=off}"
"#;
/// Sets up the lab. Address randomisation is turned off, because QEMU translates code at a fixed address only once.
const PREPARE: &str = "tar -x -C / --no-same-owner; modprobe kvm_amd; chmod 666 /dev/kvm; sysctl -q kernel.randomize_va_space=0";
/// A test counts as stalled after this long, unless it is a soak.
const STALLED_AFTER: Duration = Duration::from_secs(420);
/// Prints the lab's kernel messages, and the state of each thread that runs or serves a guest.
const DIAGNOSE: &str = "dmesg | tail -n 20; for task in /proc/[0-9]*/task/*; do
    test -e $task/exe && echo $(cut -d ' ' -f 1-4,14,15 $task/stat) $(cat $task/wchan); done; true";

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

    /// Returns a command that runs the current executable on this host or in the lab, with `kvm` as the driver.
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

    /// Runs one test of the current executable, and returns whether it passed. A test that stalls has not passed.
    pub fn passes(&self, test: &str) -> bool {
        let limit = if std::env::var_os("BELAY_ROUNDS").is_some() { Duration::MAX } else { STALLED_AFTER };
        let passed = succeeds_within(self.own_program().args(["--exact", test]), limit);
        if !passed && self.is_lab {
            let mut diagnose =
                self.world.belay(["exec", "lab", "--no-checkpoint", "--", "sh", "-c", DIAGNOSE]);
            if !succeeds_within(&mut diagnose, Duration::from_secs(60)) {
                eprintln!("the lab itself does not answer");
            }
        }
        passed
    }
}

fn succeeds_within(command: &mut Command, limit: Duration) -> bool {
    let (mut running, started) = (Background(command.spawn().unwrap()), Instant::now());
    while started.elapsed() < limit {
        if let Some(status) = running.0.try_wait().unwrap() {
            return status.success();
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    false
}

/// Creates the lab, and copies in belay, the current executable and the image, in the same layout as on the host. The
/// packs are copied first, because tar reports a file as changed when another test makes a hard link to it.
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
