//! Faults that other snapshotting monitors have had. `BELAY_ROUNDS` makes soak tests of those that repeat.

use std::collections::HashSet;
use std::io::Write;
use std::process::Stdio;
use std::time::{Duration, Instant};

use belay_tests::World;

use crate::machine::machine;
use crate::{assert_has, rounds};

#[test]
fn a_program_from_days_ago_wakes_to_the_right_time_and_sleeps_the_rest_of_its_sleep() {
    let world = machine();
    let report = "until grep '' clocks 2>/dev/null; do sleep 0.2; done";
    let started = Instant::now();
    let sleeper = [
        "exec",
        "web",
        "--no-checkpoint",
        "--detach",
        "--",
        "python3",
        "-c",
        include_str!("scripts/sleeper.py"),
    ];
    assert!(world.belay(sleeper).output().unwrap().status.success());
    world.inside("web", report);
    let idle = Duration::from_secs(3);
    std::thread::sleep(idle);

    let earliest = jiff::Timestamp::now().as_second() as f64;
    world.run("rewind web -y");
    let until_rewound = started.elapsed();
    let clocks: Vec<f64> =
        world.inside("web", report).split(' ').map(|number| number.parse().unwrap()).collect();
    let [wall, resumed, slept] = clocks[..] else { panic!("{clocks:?}") };
    assert!(
        (earliest..=jiff::Timestamp::now().as_second() as f64 + 1.0).contains(&wall),
        "{wall}, not {earliest}"
    );
    // Timers would fire in a burst if the time in between had been added to the monotonic clock.
    assert!(slept >= 5.0 && slept < (started.elapsed() - idle).as_secs_f64(), "{clocks:?}");
    assert!(resumed < until_rewound.as_secs_f64(), "{clocks:?}");
}

#[test]
fn every_command_answers_while_rewinds_cut_a_busy_channel_and_each_restore_draws_new_random_numbers() {
    let world = machine();
    let mut drawn = HashSet::new();
    let mut draw = |name| assert!(drawn.insert(world.inside(name, "od -An -N16 -x /dev/urandom")));
    for _ in 0..rounds(1) {
        let mut flood = world
            .belay(["exec", "web", "--no-checkpoint", "--", "cat"])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let mut input = flood.stdin.take().unwrap();
        input.write_all(&[0; 2 << 20]).unwrap();
        // A trickle, so that the window is never full and input keeps coming during each pause.
        let trickle = move || {
            while input.write_all(&[7; 500]).is_ok() {
                std::thread::sleep(Duration::from_millis(1));
            }
        };
        let feeder = std::thread::spawn(trickle);
        world.run("checkpoint web");
        for _ in 0..2 {
            world.run("rewind web -y");
            draw("web");
        }
        assert_eq!(flood.wait().unwrap().code(), Some(125));
        feeder.join().unwrap();
    }
    world.run("fork web copy --from @");
    draw("copy");
}

#[test]
fn a_serial_port_and_a_disk_that_are_caught_busy_go_on() {
    let world = machine();
    let work = "(while seq 300 > /dev/ttyS0; do : > /dev/shm/port; done) &
        while dd if=/dev/zero of=/root/block bs=4k count=50 oflag=direct; do : > /dev/shm/disk; done";
    let line = ["exec", "web", "--no-checkpoint", "--detach", "--", "sh", "-c", work];
    assert!(world.belay(line).output().unwrap().status.success());
    let both_go_on =
        "cd /dev/shm; rm -f port disk; timeout 120 sh -c 'until test -e port -a -e disk; do sleep 0.2; done'";
    world.inside("web", both_go_on);
    for _ in 0..rounds(1) {
        world.run("checkpoint web");
        world.run("rewind web -y");
        world.inside("web", both_go_on);
    }
}

#[test]
fn each_stop_and_start_keeps_exactly_its_marker() {
    let world = machine();
    let mut markers = String::new();
    for round in 0..rounds(2) {
        world.inside("web", &format!("echo {round} | tee -a markers >> /dev/shm/markers"));
        markers += &format!("{round}\n");
        world.run("sandbox stop web");
    }
    assert_eq!(world.inside("web", "cat markers /dev/shm/markers"), markers.repeat(2).trim());
}

#[test]
fn a_checkpoint_that_does_not_fit_fails_cleanly_and_the_next_misses_nothing() {
    let world = machine();
    let sums = world.inside(
        "web",
        "head -c 3000000 /dev/urandom | tee /root/data > /dev/shm/data; md5sum /root/data /dev/shm/data",
    );
    world.configure("[store]\nmax_size = \"1M\"");
    assert_has(&world.try_run("checkpoint web").stderr, "over its limit");
    world.configure("");
    world.run("checkpoint web");
    world.run("sandbox create other --folder .");
    world.run("sandbox rm other -y");
    world.inside("web", "rm /root/data /dev/shm/data");
    world.run("sandbox stop web");
    world.run("rewind web -y");
    let check = "echo 3 > /proc/sys/vm/drop_caches; md5sum /root/data /dev/shm/data";
    assert_eq!(world.inside("web", check), sums);

    world.inside("web", "shred -n 1 /root/data /dev/shm/data");
    world.configure("[store]\nmax_size = \"1M\"");
    assert_has(&world.try_run("rewind web -y").stderr, "--discard /");
    world.run("rewind web -y --discard /");
    assert_eq!(world.inside("web", check), sums);
}

#[test]
fn pages_above_four_gibibytes_and_pages_that_only_the_disk_wrote_are_saved() {
    let world = World::with_image().unprivileged();
    world.run("sandbox create web --memory 5G");
    let sum = world.inside(
        "web",
        "grep -q '^100000000-.*System RAM' /proc/iomem
         head -c 8000000 /dev/urandom | tee data > /dev/shm/data; md5sum < data; sync; echo 1 > /proc/sys/vm/drop_caches
         # The normal zone is all that lies above.
         awk '/^Node/ { zone = $4 } zone == \"Normal\" && /nr_zone_.*active_anon/ { pages += $2 } END { exit pages < 1900 }' /proc/zoneinfo",
    );
    world.run("checkpoint web");
    // The page cache fills without a processor's write. From then on it is read in place of the disk.
    world.inside("web", "cat data > /dev/null");
    world.run("checkpoint web");
    let check =
        || assert_eq!(world.inside("web", "md5sum < data; md5sum < /dev/shm/data"), format!("{sum}\n{sum}"));
    world.inside("web", "shred -n 1 data /dev/shm/data");
    world.run("rewind web -y");
    check();
    // A stopped machine is loaded whole, so nothing is left of what its memory had.
    world.run("sandbox stop web");
    world.run("rewind web -y");
    check();
}
