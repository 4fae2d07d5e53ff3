//! Compares undoing an early step with undoing the last one, and the bytes stored for a busy database with the size of
//! the pages that changed.

use std::time::Duration;

use belay_tests::{Application, Background, World, started};

use crate::folder::write_files;
use crate::{percentile, time};

const STEPS: usize = 3000;
const FILES: usize = 1000;
const RUNS: usize = 15;
const PAGE: usize = 4096;
const CHECKPOINTS: usize = 30;
/// Changes a row in a random page, 200 times a second.
const WRITER: &str = r#"
import random, sqlite3, time
db = sqlite3.connect("app.db", isolation_level=None, timeout=60)
print("ready", flush=True)
while True:
    db.execute("UPDATE t SET data = randomblob(900) WHERE rowid = ?", [random.randint(1, 36000)])
    time.sleep(0.005)
"#;

pub(crate) fn run() {
    early_and_last();
    println!(
        "\n| A 37 MB database that is being written | Stored for each checkpoint | Pages that changed | Ratio |"
    );
    println!("|---|---|---|---|");
    ["wal", "delete"].into_iter().for_each(busy_database);
}

/// Times the undo of step 5 and of the last step. Each step edits one line. Later steps edit other lines of step 5's
/// file, so undoing step 5 needs a merge.
fn early_and_last() {
    let world = World::new();
    write_files(&world, FILES, 40);
    world.init_repository();
    world.track();
    let agent = world.conversation("one");
    for step in 1..=STEPS {
        let (file, line) = (step % FILES, 1 + step / FILES * 10);
        // Every other step also runs Python, so its command line does not show which files it may write.
        let edit = format!("sed -i '{line}s/u64/u128/' src/0/{}/file_{file}.rs", file / 25);
        agent.run(&if step % 2 == 0 { edit } else { format!("{edit}; python3 -ISc ''") });
        if step % 50 == 0 {
            agent.stop();
            agent.prompt("go on");
        }
    }
    let sample = |step: usize| {
        let took = time(|| world.run(&format!("undo --step {step} -y")));
        world.run("redo -y");
        took
    };
    let samples = Vec::from_iter((0..RUNS).map(|_| [5, STEPS].map(sample)));
    let [early, last]: [Duration; 2] =
        [0, 1].map(|column| percentile(samples.iter().map(|row| row[column]).collect(), 50));
    println!(
        "| {STEPS} steps in {FILES} files | Undo of step 5 | Undo of the last | Ratio |\n|---|---|---|---|"
    );
    println!(
        "| | {} ms | {} ms | {:.2} |",
        early.as_millis(),
        last.as_millis(),
        early.div_duration_f64(last)
    );
}

/// Measures the checkpoints of a database that is being written. The rows are random, so compression gains nothing.
fn busy_database(mode: &str) {
    let world = World::new();
    let mut application = Application::start(&world, "app.db");
    application.sql(&format!(
        "PRAGMA journal_mode = {mode};; CREATE TABLE t (data)
        ;; INSERT INTO t WITH n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n LIMIT 36000) SELECT randomblob(900) FROM n"
    ));
    application.stop();
    let writer = Background(started(world.command("python3").args(["-c", WRITER])));
    world.track();
    let mut stored = 0;
    for _ in 0..CHECKPOINTS {
        std::thread::sleep(Duration::from_secs(1));
        stored += world.json("checkpoint")["stored_bytes"].as_u64().unwrap() as usize;
    }
    drop(writer);
    let pages = |number: usize| {
        world.sh(&format!("rm -rf ../copy; $BELAY cp app:. ../copy --at {number}; sqlite3 ../copy/app.db 'PRAGMA wal_checkpoint'"));
        std::fs::read(world.path("copy/app.db")).unwrap()
    };
    let (mut changed, mut old) = (0, pages(0));
    for new in (1..=CHECKPOINTS).map(pages) {
        changed += PAGE * old.chunks(PAGE).zip(new.chunks(PAGE)).filter(|(old, new)| old != new).count();
        old = new;
    }
    let [each_stored, each_changed] = [stored, changed].map(|bytes| (bytes / CHECKPOINTS) >> 10);
    println!(
        "| journal mode {mode} | {each_stored} KiB | {each_changed} KiB | {:.2} |",
        stored as f64 / changed as f64
    );
}
