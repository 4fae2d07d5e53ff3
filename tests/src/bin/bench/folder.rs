//! Measures checkpoints and rewinds of the Linux source tree. The peers are restic and a shadow git repository, like
//! those that editors' agents keep.

use std::fs;
use std::time::Duration;

use belay_tests::World;

use crate::{median, time};

const RUNS: usize = 9;
const GIT: &str =
    "git --git-dir=../shadow --work-tree=. -c user.name=belay -c user.email=belay@localhost -c gc.auto=0";
const RESTIC: &str = "RESTIC_PASSWORD=bench restic -q --repo ../restic";

pub(crate) fn write_files(world: &World, count: usize, lines: usize) {
    for number in 0..count {
        let directory = world.project().join(format!("src/{}/{}", number / 1000, number / 25 % 40));
        fs::create_dir_all(&directory).unwrap();
        let text: String = (0..lines)
            .map(|line| format!("const VALUE_{line}: u64 = {};\n", number * 7919 + line * 104_729))
            .collect();
        fs::write(directory.join(format!("file_{number}.rs")), text).unwrap();
    }
}

fn row(what: &str, unit: &str, ours: u128, git: Option<u128>, restic: Option<u128>) {
    let peer = |theirs: Option<u128>| {
        theirs.map_or_else(String::new, |theirs| {
            format!("{theirs} {unit} ({:.3})", ours as f64 / theirs as f64)
        })
    };
    println!("| {what} | {ours} {unit} | {} | {} |", peer(git), peer(restic));
}

pub(crate) fn run() {
    let world = World::new();
    // Debian's .gitignore would hide the whole tree from git. The sleep is there because none of the tools trusts the
    // timestamps of files that were just written.
    world.sh(&format!(
        "tar -x --strip-components 1 -f $(ls /usr/src/linux-source-*.tar.xz | tail -n 1); rm .gitignore
         {GIT} init -q; {RESTIC} init; sync; sleep 2"
    ));
    let files = world.sh("find . -type f | wc -l");
    println!("| {} files | belay | shadow git | restic |\n|---|---|---|---|", files.trim());
    let (commit, backup) = (format!("{GIT} add -A; {GIT} commit -qm step"), format!("{RESTIC} backup ."));
    let belay = |line: &str| format!("/usr/bin/time -ao ../tmp/resident -f %M \"$BELAY\" {line}");
    let once = |script: &str| {
        world.sh("sync");
        time(|| world.sh(script)).as_millis()
    };
    row(
        "first checkpoint",
        "ms",
        once(&belay("sandbox create app --folder .")),
        Some(once(&commit)),
        Some(once(&backup)),
    );
    let space = |name: &str| world.sh(&format!("du -sm ../{name} | cut -f 1")).trim().parse().unwrap();
    row("space", "MiB", space("store"), Some(space("shadow")), Some(space("restic")));

    world.sh("sync");
    let after_edit = |script: &str, runs| -> u128 {
        let edit = |_| -> Duration {
            world.sh("echo $RANDOM >> kernel/sched/core.c");
            time(|| world.sh(script))
        };
        median(runs, edit).as_millis()
    };
    let (saving, resetting) =
        (after_edit(&commit, RUNS), after_edit(&format!("{GIT} reset -q --hard; {GIT} clean -qfd"), RUNS));
    row(
        "checkpoint of one changed file",
        "ms",
        after_edit(&belay("checkpoint"), RUNS),
        Some(saving),
        Some(after_edit(&backup, 3)),
    );
    row("rewind of one changed file", "ms", after_edit(&belay("rewind -y"), RUNS), Some(resetting), None);
    world.run("watch --detach");
    row("the same checkpoint, watched", "ms", after_edit("\"$BELAY\" checkpoint", RUNS), Some(saving), None);
    row("the same rewind, watched", "ms", after_edit("\"$BELAY\" rewind -y", RUNS), Some(resetting), None);
    let resident =
        world.read("tmp/resident").lines().map(|line| line.parse::<u128>().unwrap()).max().unwrap();
    row("peak resident memory", "MiB", resident >> 10, None, None);
}
