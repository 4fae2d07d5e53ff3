//! Measures work on a machine's mount, beside the same work on the guest's own disk.

use std::time::Duration;

use belay_tests::{Outcome, World};

use crate::percentile;

const RUNS: usize = 7;
/// Runs its first argument untimed, and prints the seconds that its second takes.
const TIMER: &str =
    r#"eval "$1"; started=$EPOCHREALTIME; eval "$2" >/dev/null; echo $started $EPOCHREALTIME"#;
const FORGET: &str = "sync; echo 3 > /proc/sys/vm/drop_caches";

pub(crate) fn run() {
    let world = World::with_tools();
    world.sh("mkdir -p ../tmp/tree; cd ../tmp/tree
        for part in $(seq 50); do mkdir $part; head -c 40000 /dev/urandom | split -b 2000 - $part/; done
        tar cf ../../project/tree.tar .; head -c 64M /dev/urandom > ../../project/large");
    let created = world.json("sandbox create web --memory 1G --mount .:/work");
    println!("{}\n", if created["emulated"] == true { "Emulated." } else { "On KVM." });
    world.inside(
        "web",
        "mkdir /plain; cp /work/large /work/tree.tar /plain; for place in /plain /work; do
            mkdir $place/repository; cd $place/repository; tar xf /plain/tree.tar; sleep 1; git init -q; git add -A
            git -c user.name=belay -c user.email=belay@example.com commit -qm files; done",
    );
    println!("| Median of {RUNS} | On the mount | On the guest's disk | Ratio |\n|---|---|---|---|");
    for (title, before, work) in [
        ("unpack 1,000 files", "rm -rf out; mkdir out", "tar xf /plain/tree.tar -C out"),
        ("`git status` of 1,000 files", "cd repository; git status -s; sleep 1.5", "git status"),
        ("read 64 MiB, not cached", FORGET, "dd if=large of=/dev/null bs=1M status=none"),
        (
            "write and sync 64 MiB",
            "rm -f copy; cat /plain/large >/dev/null",
            "dd if=/plain/large of=copy bs=1M conv=fsync status=none",
        ),
    ] {
        let took = |place: &str| {
            let mut command =
                world.belay(["exec", "web", "--no-checkpoint", "--workdir", place, "--", "bash", "-ec"]);
            let printed = Outcome::of(command.args([TIMER, "timer", before, work])).succeeded(work);
            let times = Vec::from_iter(printed.split_whitespace().map(|time| time.parse::<f64>().unwrap()));
            Duration::from_secs_f64(times[1] - times[0])
        };
        let (ours, theirs): (Vec<_>, Vec<_>) = (0..RUNS).map(|_| (took("/work"), took("/plain"))).unzip();
        let [ours, theirs] = [ours, theirs].map(|times| percentile(times, 50).as_secs_f64() * 1000.0);
        println!("| {title} | {ours:.0} ms | {theirs:.0} ms | {:.2} |", ours / theirs);
    }
}
