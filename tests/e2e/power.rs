//! Power cuts. belay runs in a machine, on a disk that forgets what was not flushed. `BELAY_ROUNDS` is how many.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};

use belay_tests::{VolatileDisk, World};

use crate::rounds;

/// More writes and flushes than a checkpoint, a rewind and a removal take together.
const LATEST_CUT: usize = 300;
const WITH_DISK: &str = r#"#!/bin/bash
exec qemu-system-x86_64 "$@" -blockdev driver=nbd,node-name=extra,server.type=unix,server.path=SOCKET \
    -device virtio-blk-device,drive=extra,logical_block_size=4096,physical_block_size=4096,werror=report,rerror=report
"#;

/// What belay had said when the power failed.
#[derive(Default)]
struct Promises {
    /// Labels, each with the digest of its files.
    saved: Vec<(String, String)>,
    /// The digest of the target of a rewind that was the last change to the files, and whether that had ended.
    rewind: Option<(String, bool)>,
}

impl Promises {
    fn note(&mut self, line: &str) {
        let digest = |label| self.saved.iter().find(|(own, _)| own == label).unwrap().1.clone();
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["saved", label, digest, ..] => self.saved.push((label.to_owned(), digest.to_owned())),
            ["removing", label] => self.saved.retain(|(own, _)| own != label),
            [verb @ ("rewinding" | "rewound"), label] => {
                self.rewind = Some((digest(label), verb == "rewound"))
            }
            ["writing"] => self.rewind = None,
            _ => panic!("{line}"),
        }
    }
}

/// On the host, which is quicker, and on a copy, so that the machine does its own recovery.
fn verify(disk: &[u8], promises: &Promises) {
    let world = World::new();
    world.write("disk", disk);
    world.sh("cd ..; e2fsck -E journal_only -p disk || [ $? = 1 ]; e2fsck -fn disk; debugfs -R 'rdump /store .' disk");
    // Its folder is not on this host.
    let catalog = rusqlite::Connection::open(world.store().join("catalog.db")).unwrap();
    catalog.execute("UPDATE sandboxes SET pending_move = NULL", []).unwrap();
    world.run("check");
    world.run("trace ls app");
    for (label, digest) in &promises.saved {
        let script =
            format!("$BELAY cp app:. {label} --at {label} >&2; cd {label}; sha256sum -- * 2>&1 | sha256sum");
        assert!(world.sh(&script).starts_with(digest), "{label}");
    }
}

/// The machine `lab`, with belay, the scripts and a second disk. The checkpoint `off` is from before that is mounted.
fn lab() -> (World, VolatileDisk) {
    let mut world = World::with_image();
    world.write("tmp/opt/power.sh", include_str!("scripts/power.sh"));
    world.write("tmp/opt/power_undo.sh", include_str!("scripts/power_undo.sh"));
    world.write("tmp/opt/config.toml", "[store]\nmin_free = 0");
    world.sh("cd ../tmp; mkdir -p disk/app; echo first > disk/app/place; mke2fs -q -t ext4 -b 4096 -E lazy_itable_init=0 -d disk image 96M
        strip -o opt/belay \"$BELAY\"; $BELAY sandbox create lab --driver qemu --cpus 1; $BELAY cp opt lab:/; $BELAY sandbox stop lab");
    let disk = VolatileDisk::serve(&world.path("socket"), fs::read(world.path("tmp/image")).unwrap());
    world.wrap_qemu(&WITH_DISK.replace("SOCKET", world.path("socket").to_str().unwrap()));
    world.set("BELAY_CONFINE_QEMU", "0");
    world.run("sandbox start lab --boot");
    world.run("watch --stop lab");
    world.run("checkpoint lab --label off");
    (world, disk)
}

/// Gives numbers below a bound.
fn dice() -> impl FnMut(usize) -> usize {
    let seed = std::env::var("PROPTEST_RNG_SEED").unwrap_or_default();
    let mut noise = blake3::Hasher::new().update(seed.as_bytes()).finalize_xof();
    move |bound| {
        let mut bytes = [0; 8];
        noise.fill(&mut bytes);
        usize::from_le_bytes(bytes) % bound
    }
}

/// Starts a script in `lab`. What it prints on standard error goes to the file `errors`.
fn start(world: &World, script: &str, arguments: &[String]) -> (Child, impl Iterator<Item = String> + use<>) {
    let mut work = world.belay(["exec", "lab", "--no-checkpoint", "--", "bash", script]);
    work.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut work = work.stderr(fs::File::create(world.path("errors")).unwrap()).spawn().unwrap();
    let lines = BufReader::new(work.stdout.take().unwrap()).lines().map(Result::unwrap);
    (work, lines)
}

#[test]
fn an_undo_that_is_cut_leaves_git_and_the_database_sound_and_is_whole_or_absent() {
    let ((world, disk), mut random) = (lab(), dice());
    let (mut reported, mut completed) = (0, 0);
    for round in 0..=rounds(2) {
        let (mut work, mut lines) = start(&world, "/opt/power_undo.sh", &[reported.to_string()]);
        assert_eq!(lines.next().as_deref(), Some("ready"), "round {round}: {}", world.read("errors"));
        completed += usize::from(world.read("errors").contains("is now complete"));
        println!(
            "after {round} cuts: {reported} undos and redos were reported, and {completed} were completed"
        );
        disk.cut_after(1 + random(LATEST_CUT));
        work.stdin.take().unwrap().write_all(b"\n").unwrap();
        reported += lines.count();
        work.wait().unwrap();
        assert!(!world.read("errors").contains("panicked"), "{}", world.read("errors"));
        world.run("rewind lab --to off --discard / -y");
        disk.restart(|| round % 2 == 1 && random(2) == 0);
    }
}

#[test]
fn every_reported_checkpoint_survives_a_power_cut() {
    let ((world, disk), mut random) = (lab(), dice());
    let (mut promises, mut completed) = (Promises::default(), 0);
    for round in 0..rounds(2) {
        let labels = promises.saved.iter().map(|(label, _)| label.clone());
        let arguments = Vec::from_iter([round.to_string()].into_iter().chain(labels));
        let (mut work, mut lines) = start(&world, "/opt/power.sh", &arguments);
        let mut next = || lines.next().unwrap_or_else(|| panic!("round {round}: {}", world.read("errors")));
        promises.note(&next());
        let live = next();
        assert!(!live.contains(".belay-"), "{live}");
        let was_completed = world.read("errors").contains("is now complete");
        completed += usize::from(was_completed);
        if let Some((digest, _)) = promises.rewind.take().filter(|(_, has_ended)| *has_ended || was_completed)
        {
            assert!(live.contains(&digest), "round {round}: {live}\n{}", world.read("errors"));
        }

        disk.cut_after(1 + random(LATEST_CUT));
        work.stdin.take().unwrap().write_all(b"\n").unwrap();
        lines.for_each(|line| promises.note(&line));
        work.wait().unwrap();
        assert!(!world.read("errors").contains("panicked"), "{}", world.read("errors"));
        // With the machine's memory goes its page cache. A real disk may have written any part of its own.
        world.run("rewind lab --to off --discard / -y");
        verify(&disk.restart(|| round % 2 == 1 && random(2) == 0), &promises);
        println!(
            "cut {}: {} checkpoints are whole, {completed} rewinds were completed",
            round + 1,
            promises.saved.len()
        );
    }
}
