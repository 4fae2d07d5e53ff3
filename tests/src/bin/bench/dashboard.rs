//! Measures the dashboard on a pty, with 10,000 steps and as many checkpoints, a stream of 5,000 files, 1 MiB of output and a trace of 4,000
//! spans. The peer is tig on a git repository with as many commits. Also measures blame beside `git blame`.

use std::fmt::Write;
use std::fs;
use std::time::{Duration, Instant};

use belay_base::risk::{Risk, Targets};
use belay_engine::steps::beginning::Beginning;
use belay_engine::steps::open::in_step;
use belay_history::host::Host;
use belay_tests::{Terminal, World, eventually};
use belay_tracing::{Span, SpanStore};
use jiff::{SignedDuration, Timestamp};

use crate::{median, percentile, time};

const CHECKPOINTS: usize = 10_000;
const SIZE: (u16, u16) = (160, 48);
const FILES: usize = 5000;
const SPANS: i64 = 4000;
const VERSIONS: usize = 1000;
const PRESSES: usize = 300;
const IDLE: Duration = Duration::from_secs(20);
const CLOCK_TICKS_PER_SECOND: f64 = 100.0;

pub(crate) fn run() {
    let world = World::new();
    fill_store(&world);
    fill_repository(&world);
    let open = || Terminal::open(&world, &[], SIZE);
    let open_tig = || Terminal::run(world.command("tig").current_dir(world.path("peer")), SIZE, true);
    let first_frame = |open: &dyn Fn() -> Terminal, text: &str| {
        median(9, |_| {
            let started = Instant::now();
            let terminal = open();
            terminal.see(&[text]);
            started.elapsed()
        })
    };
    let milliseconds = |time: Duration| format!("{:.1} ms", time.as_secs_f64() * 1000.0);
    let row = |what: &str, ours: String, theirs: Option<String>| {
        println!("| {what} | {ours} | {} |", theirs.unwrap_or_default())
    };
    println!("| | belay | tig |\n|---|---|---|");
    row(
        "first frame",
        milliseconds(first_frame(&open, "step 9999")),
        Some(milliseconds(first_frame(&open_tig, "step 9999"))),
    );

    let tig = open_tig();
    let peer = (latency(tig.see(&["step 9999"]), "j"), idle_share(&tig), peak_memory(&tig));
    drop(tig);
    let terminal = open();
    row(
        "key to frame, 99th percentile: timeline",
        milliseconds(latency(terminal.see(&["step 9999"]), "j")),
        Some(milliseconds(peer.0)),
    );
    let view = |name: &str, (keys, expected): (&str, &str), key: &str| {
        row(
            &format!("the same: {name}"),
            milliseconds(latency(terminal.press(keys).see(&[expected]), key)),
            None,
        )
    };
    view("output of 1 MiB", ("@[3g", "line 1 of"), "j");
    view("tree of 5,000 files", ("]3", "file_0000.rs"), "j");
    view("stream, by lines", ("g\t", "fn item_"), "j");
    view("stream, by pages", ("", "fn item_"), "\x04");
    view("stream, by hunks", ("", "fn item_"), "n");
    view("stream with blame", ("b", "#9999"), "j");
    view("log", ("b]]]]", "the log is intact"), "j");
    view("trace of 4,000 spans", ("x", " spans"), "j");
    row("idle, share of a core", format!("{:.2}%", idle_share(&terminal)), Some(format!("{:.2}%", peer.1)));
    row("peak resident memory", format!("{} MiB", peak_memory(&terminal)), Some(format!("{} MiB", peer.2)));
    let [ours, theirs] = blame();
    println!("\n| | belay | git |\n|---|---|---|");
    row("blame of a file with 1,000 versions", milliseconds(ours), Some(milliseconds(theirs)));
}

/// Each version of a file of 1,000 lines is a step, and a commit in a packed repository.
fn blame() -> [Duration; 2] {
    let world = World::new();
    world.sh("seq -f 'let line_%g = 0;' 1000 > app.rs");
    world.init_repository();
    world.sh("mv .git ../peer.git");
    world.track();
    let git = "git --git-dir ../peer.git --work-tree .";
    world.sh(&format!("RANDOM=1; for n in $(seq {VERSIONS}); do $BELAY exec -- sed -i \"$((RANDOM % 1000 + 1))s/=.*/= $n;/\" app.rs; {git} commit -qam $n; done; {git} gc -q"));
    ["$BELAY", git].map(|program| median(9, |_| time(|| world.sh(&format!("{program} blame app.rs")))))
}

fn fill_store(world: &World) {
    let write_files = |directory: &str, is_edited: bool| {
        let item = |item: usize| {
            format!(
                "pub fn item_{item}(count: u32) -> u32 {{\n    count * {}\n}}\n\n",
                if is_edited && item % 4 == 1 { 7 } else { item }
            )
        };
        (0..FILES).for_each(|file| {
            world.write(
                &format!("{directory}/src/part_{:02}/file_{file:04}.rs", file / 100),
                (0..20).map(item).collect::<String>(),
            )
        });
    };
    world.track();
    let mut host = Host::new(world.store(), world.program().to_owned());
    host.limits.min_free_bytes = 0;
    let database = host.span_database();
    let sandbox = belay_engine::wiring::open(host, belay_agents::RULES).unwrap().sandbox("app").unwrap();
    for step in 1..CHECKPOINTS {
        let (line, judged) = (format!("step {step}"), (Risk::UNKNOWN, Targets::default()));
        let write = || {
            if step + 1 == CHECKPOINTS {
                write_files("project", false);
            }
            fs::write(world.project().join("long.rs"), step.to_string())
        };
        in_step(&sandbox, &Beginning::new(&sandbox, "write", &line, &judged), "write", write).unwrap();
    }
    write_files("edited", true);
    world.write(
        "print",
        "cp -r ../edited/src .; seq -f 'line %g of the output, \x1b[32mwith some colour\x1b[0m' 22000",
    );
    let last = world.json("exec -- sh ../print");
    world.sh("sync");

    let (trace_id, start) = (last["trace_id"].as_str().unwrap(), Timestamp::now());
    let span = |number: i64| Span {
        trace_id: trace_id.to_owned(),
        span_id: format!("{number:016x}"),
        parent_span_id: Some(format!("{:016x}", number / 8)),
        name: format!("GET /items/{number}"),
        start: start + SignedDuration::from_micros(number * 100),
        end: Some(start + SignedDuration::from_micros(number * 100 + 40_000_000 / number)),
        attributes: [("http.response.status_code".to_owned(), 200.into())].into_iter().collect(),
        ..Span::default()
    };
    SpanStore::open(&database).unwrap().put(&(1..=SPANS).map(span).collect::<Vec<_>>()).unwrap();
}

fn fill_repository(world: &World) {
    let mut stream = String::new();
    for step in 0..CHECKPOINTS {
        let file = format!("M 644 inline long.rs\ndata <<END\n{step}\nEND");
        writeln!(stream, "commit refs/heads/main\ncommitter belay <belay@localhost> {step} +0000\ndata <<END\nstep {step}\nEND\n{file}").unwrap();
    }
    fs::write(world.path("commits"), stream).unwrap();
    world.sh(
        "git init -q -b main ../peer; cd ../peer; git fast-import --quiet < ../commits; git reset -q --hard",
    );
}

/// The 99th percentile of the time from a key press to the next output, at 30 presses a second.
fn latency(terminal: &Terminal, key: &str) -> Duration {
    terminal.settle(Duration::from_millis(150));
    let press = |_| {
        std::thread::sleep(Duration::from_millis(33));
        let before = terminal.last_output();
        time(|| {
            eventually(|| terminal.text(), {
                terminal.press(key);
                || (terminal.last_output() > before).then_some(())
            })
        })
    };
    percentile((0..PRESSES).map(press).collect(), 99)
}

fn idle_share(terminal: &Terminal) -> f64 {
    let ticks = || {
        let stat = fs::read_to_string(format!("/proc/{}/stat", terminal.pid())).unwrap();
        stat.rsplit_once(") ")
            .unwrap()
            .1
            .split(' ')
            .skip(11)
            .take(2)
            .map(|ticks| ticks.parse::<f64>().unwrap())
            .sum::<f64>()
    };
    std::thread::sleep(Duration::from_secs(2));
    let before = ticks();
    std::thread::sleep(IDLE);
    (ticks() - before) / CLOCK_TICKS_PER_SECOND / IDLE.as_secs_f64() * 100.0
}

fn peak_memory(terminal: &Terminal) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", terminal.pid())).unwrap();
    status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse::<u64>().ok())
        .unwrap()
        >> 10
}
