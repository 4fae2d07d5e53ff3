//! Measures a 1 GiB machine with 100 MB in Redis under each driver, compared with QEMU's `savevm` and `loadvm`.

use std::time::Duration;

use belay_tests::{KvmHost, Outcome, World};
use serde::{Deserialize, Serialize};

use crate::savevm::Savevm;
use crate::{median, time};

/// The argument that makes this program measure one driver and print its [`Figures`].
pub(crate) const ONE_DRIVER: &str = "--one-driver";
/// The changes made to a file between checkpoints: a label, the bytes written, and the number of measurements.
const CHANGES: [(&str, usize, usize); 3] =
    [("a line", 10, 9), ("4 MiB", 4 << 20, 3), ("32 MiB", 32 << 20, 3)];
const KEYS: usize = 100_000;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Cost {
    pub(crate) save: Duration,
    pub(crate) pause: Duration,
    pub(crate) rewind: Duration,
    pub(crate) bytes: u64,
    /// For the checkpoint and for the rewind: how many pages were copied, and how many had changed.
    pages: [[u64; 2]; 2],
}

#[derive(Serialize, Deserialize)]
struct Figures {
    is_emulated: bool,
    create: Duration,
    costs: Vec<Cost>,
    supervisor_mebibytes: u64,
    /// The cost of the first of [`CHANGES`], with four times as much data in Redis.
    crowded: Cost,
}

/// A way to save and restore the machine `web`: belay, or QEMU's snapshots.
pub(crate) trait Subject {
    fn world(&self) -> &World;
    fn save(&mut self, cost: &mut Cost);
    fn go_back(&mut self, cost: &mut Cost);
}

impl Subject for World {
    fn world(&self) -> &World {
        self
    }

    fn save(&mut self, cost: &mut Cost) {
        let mut printed = String::new();
        cost.save = time(|| printed = self.run("--json checkpoint web"));
        let saved: serde_json::Value = printed.parse().unwrap();
        cost.pause = Duration::from_millis(saved["pause_ms"].as_u64().unwrap());
        cost.bytes = saved["stored_bytes"].as_u64().unwrap();
        cost.pages[0] = pages_in_last_trace(self);
    }

    fn go_back(&mut self, cost: &mut Cost) {
        cost.rewind = time(|| self.run("rewind web -y")) + answer(self);
        cost.pages[1] = pages_in_last_trace(self);
    }
}

/// Returns the pages copied and the pages changed in the newest checkpoint's trace. If that checkpoint is the guard of
/// a rewind, the rewind's pages are included.
fn pages_in_last_trace(world: &World) -> [u64; 2] {
    let saved = world.json("checkpoint ls web");
    let spans = world.json(&format!("trace show {}", saved.as_array().unwrap().last().unwrap()["trace_id"]));
    let count = |name: &str, key: &str| -> u64 {
        let named = spans.as_array().unwrap().iter().filter(|span| span["name"] == name);
        named.map(|span| span["attributes"][key].as_u64().unwrap()).sum()
    };
    let written = count("write memory", "belay.pages");
    [count("copy", "belay.pages") + written, count("compress", "belay.changed_pages") + written]
}

pub(crate) fn answer(world: &World) -> Duration {
    time(|| world.run("exec web --no-checkpoint -- true"))
}

fn fill_redis(subject: &mut impl Subject, keys: usize) {
    subject.world().inside(
        "web",
        &format!(
            "pgrep redis || redis-server --daemonize yes --save '' --enable-debug-command yes
             until redis-cli debug populate {keys} key 1000; do sleep 1; done"
        ),
    );
    subject.save(&mut Cost::default());
}

/// Measures one change several times. Each figure's median is taken separately.
fn measure(subject: &mut impl Subject, (_, bytes, runs): (&str, usize, usize)) -> Cost {
    let change = format!("head -c {bytes} /dev/urandom > /root/note");
    let mut costs = vec![Cost::default(); runs];
    // Save once without measuring, since the first checkpoint after a rewind also includes what the rewind changed.
    subject.world().inside("web", &change);
    subject.save(&mut Cost::default());
    for step in [Subject::save, Subject::go_back] {
        for cost in &mut costs {
            subject.world().inside("web", &change);
            step(subject, cost);
        }
    }
    Cost {
        save: median(runs, |run| costs[run].save),
        pause: median(runs, |run| costs[run].pause),
        rewind: median(runs, |run| costs[run].rewind),
        bytes: median(runs, |run| costs[run].bytes),
        pages: [0, 1].map(|step| median(runs, |run| costs[run].pages[step])),
    }
}

/// The supervisor's resident memory, without the mapping of the guest's memory.
fn supervisor_mebibytes(world: &World) -> u64 {
    let maps =
        std::fs::read_to_string(format!("/proc/{}/smaps", world.holder_of("supervisor.lock").unwrap()))
            .unwrap();
    let values = |key| {
        maps.lines()
            .filter_map(move |line| line.strip_prefix(key)?.trim_end_matches("kB").trim().parse::<u64>().ok())
    };
    values("Size:")
        .zip(values("Rss:"))
        .filter(|(size, _)| *size < 1 << 20)
        .map(|(_, resident)| resident)
        .sum::<u64>()
        >> 10
}

fn figures(mut world: World) -> Figures {
    let is_emulated = world.json("sandbox create web --memory 1G")["emulated"] == true;
    let create = median(3, |_| {
        let took = time(|| world.run("sandbox create other --memory 1G"));
        world.run("sandbox rm other -y");
        took
    });
    fill_redis(&mut world, KEYS);
    let costs = CHANGES.map(|change| measure(&mut world, change)).into();
    let supervisor_mebibytes = supervisor_mebibytes(&world);
    fill_redis(&mut world, 4 * KEYS);
    Figures { is_emulated, create, costs, supervisor_mebibytes, crowded: measure(&mut world, CHANGES[0]) }
}

pub(crate) fn print_one_driver() {
    println!("{}", serde_json::to_string(&figures(World::with_image())).unwrap());
}

pub(crate) fn run() {
    let mut peer = Savevm::start();
    fill_redis(&mut peer, KEYS);
    let theirs = CHANGES.map(|change| measure(&mut peer, change));
    drop(peer);
    let mut world = World::with_image();
    world.set("BELAY_DRIVER", "qemu");
    let qemu = figures(world);
    let accelerator = if qemu.is_emulated { "emulated" } else { "on KVM" };
    println!(
        "| Changed | | Until durable | Pause | Rewind, until an answer | Stored |\n|---|---|---|---|---|---|"
    );
    for ((amount, ..), cost) in CHANGES.iter().zip(theirs) {
        let [save, pause, rewind] = [cost.save, cost.pause, cost.rewind].map(|took| took.as_millis());
        println!(
            "| {amount} | `savevm`, {accelerator} | {save} ms | {pause} ms | {rewind} ms | {} MiB |",
            cost.bytes >> 20
        );
    }
    print_costs(&format!("`qemu`, {accelerator}"), &qemu, &theirs);

    let host = KvmHost::find();
    let kvm =
        serde_json::from_str(&Outcome::of(host.own_program().arg(ONE_DRIVER)).succeeded(ONE_DRIVER)).unwrap();
    print_costs(if host.is_lab { "`kvm`, in the lab" } else { "`kvm`" }, &kvm, &theirs);
    print_details([&qemu, &kvm]);
}

fn print_costs(driver: &str, figures: &Figures, theirs: &[Cost]) {
    for (((amount, ..), ours), theirs) in CHANGES.iter().zip(&figures.costs).zip(theirs) {
        let times = [(ours.save, theirs.save), (ours.pause, theirs.pause), (ours.rewind, theirs.rewind)]
            .map(|(ours, theirs)| format!("{} ms ({:.2})", ours.as_millis(), ours.div_duration_f64(theirs)));
        let share = ours.bytes as f64 / theirs.bytes as f64;
        println!("| {amount} | {driver} | {} | {} KiB ({share:.4}) |", times.join(" | "), ours.bytes >> 10);
    }
}

fn print_details(drivers: [&Figures; 2]) {
    println!("\n| | `qemu` | `kvm` |\n|---|---|---|");
    let row = |what: &str, cell: &dyn Fn(&Figures) -> String| {
        println!("| {what} | {} |", drivers.map(cell).join(" | "))
    };
    let pages = |[copied, changed]: [u64; 2]| {
        format!("{copied} of {changed} ({:.2})", copied as f64 / changed as f64)
    };
    row("`sandbox create`", &|figures| format!("{} ms", figures.create.as_millis()));
    for (index, (amount, ..)) in CHANGES.iter().enumerate() {
        row(&format!("pages copied of those changed: checkpoint, {amount}"), &|figures| {
            pages(figures.costs[index].pages[0])
        });
        row(&format!("the same: rewind, {amount}"), &|figures| pages(figures.costs[index].pages[1]));
    }
    row("the same: checkpoint, a line, with 400 MB in Redis", &|figures| pages(figures.crowded.pages[0]));
    row("the supervisor, beyond the guest's memory", &|figures| {
        format!("{} MiB", figures.supervisor_mebibytes)
    });
}
