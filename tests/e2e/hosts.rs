//! Hosts other than this one: a newer QEMU, other package managers, and no user namespaces.

use belay_tests::{Outcome, World};
use serde_json::Value;

use crate::{assert_has, assert_refused, fields};

fn check_of(report: &Value, name: &str) -> String {
    let checks = fields(&report["checks"], &["name", "status", "detail"]);
    checks.into_iter().find(|check| check.starts_with(&format!("{name} "))).unwrap_or_default()
}

#[test]
fn qemu_10_boots_saves_and_rewinds_a_machine_and_resumes_an_older_ones() {
    let mut world = World::with_image();
    world.set("BELAY_DRIVER", "qemu");
    world.run("sandbox create old");
    world.inside("old", "echo memory > /dev/shm/note");
    world.run("sandbox stop old");

    world.use_qemu_10();
    assert_eq!(world.inside("old", "cat /dev/shm/note"), "memory");
    world.run("sandbox create web");
    world.inside("web", "echo disk > /root/note; redis-server --daemonize yes --save ''; until redis-cli set a 1; do sleep 0.1; done");
    world.run("exec web -- sh -c 'rm /root/note; pkill -9 redis-server'");
    world.run("undo web -y");
    assert_eq!(world.inside("web", "cat /root/note; redis-cli get a"), "disk\n1");

    let report = world.json("doctor");
    assert_has(&check_of(&report, "boot"), "boot ok a machine boots under QEMU 10.");
    for name in
        ["belay", "store_format", "distribution", "kernel", "processor", "store_filesystem", "qemu", "hooks"]
    {
        assert!(!report["system"][name].is_null(), "{name} is not in {report}");
    }
}

#[test]
fn a_guest_that_prints_nothing_fails_soon_and_doctor_with_it() {
    let mut world = World::with_image();
    world.set("BELAY_DRIVER", "qemu");
    world.wrap_qemu("#!/bin/bash\nexec /usr/bin/qemu-system-x86_64 \"${@/qboot.rom/bios.bin}\"\n");
    let doctor = world.try_run("doctor --json");
    let boot = check_of(&serde_json::from_str(&doctor.stdout).unwrap(), "boot");
    assert!(
        doctor.code == 1 && boot.starts_with("boot failed") && boot.contains("never started its kernel"),
        "{boot}"
    );
}

#[test]
fn qemu_reads_no_file_of_the_users() {
    let mut world = World::with_image();
    world.set("BELAY_DRIVER", "qemu");
    world.write("private", "text");
    world.wrap_qemu(&format!(
        "#!/bin/sh\ncase \"$*\" in *microvm*) cat {:?} || exit;; esac\nexec /usr/bin/qemu-system-x86_64 \"$@\"\n",
        world.path("private")
    ));
    assert_refused(&world, "sandbox create web", "Permission denied");
}

#[test]
fn setup_installs_with_dnf_and_pacman_by_their_own_names() {
    for (manager, expected) in [
        ("dnf", "install -y qemu-system-x86-core gnupg2"),
        ("pacman", "-S --needed --noconfirm qemu-system-x86 gnupg"),
    ] {
        let mut world = World::new().isolated();
        world.write(&format!("tmp/bin/{manager}"), "#!/bin/sh\necho \"$@\" > $HOME/asked; exit 1");
        world.sh("chmod +x ../tmp/bin/*; ln -s /bin/sh $(command -v nsenter) ../tmp/bin");
        world.set("BELAY_DRIVER", "qemu");
        world.set("PATH", world.path("tmp/bin").to_str().unwrap());
        assert_refused(&world, "setup -y", manager);
        assert_eq!(world.read("asked").trim(), expected);
    }
}

#[test]
fn without_user_namespaces_a_check_gives_no_verdict_and_doctor_says_why() {
    let world = World::new();
    world.track();
    world.work("tidy", &["touch a", "touch b"], "Done.");
    // The limits of a user namespace hold only for what runs in it.
    let denied = |line: &str| {
        let script = format!(
            "for kind in user mnt; do echo 0 > /proc/sys/user/max_${{kind}}_namespaces; done; exec $BELAY {line}"
        );
        Outcome::of(world.command("unshare").args(["--map-root-user", "sh", "-ec", &script]))
    };
    let check = format!("touch {:?}", world.path("project/reached"));
    for line in [format!("review --check '{check}'"), format!("bisect -- {check}")] {
        let outcome = denied(&line);
        assert_eq!((outcome.code, &*outcome.stdout), (1, ""));
        assert_has(&outcome.stderr, "no user namespaces");
    }
    assert_eq!(world.sh("ls"), "a\nb\n");
    assert_has(
        &check_of(&serde_json::from_str(&denied("doctor --json").stdout).unwrap(), "namespaces"),
        "limited",
    );
}
