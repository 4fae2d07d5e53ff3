//! 20,000 small text files, beside a shadow git repository as editors' agents keep one.

use std::fs;

use belay_tests::World;

use crate::{compare, median, time};

const FILES: usize = 20_000;
const RUNS: usize = 9;
const GIT: &str =
    "git --git-dir=../shadow --work-tree=. -c user.name=belay -c user.email=belay@localhost -c gc.auto=0";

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

pub(crate) fn run() {
    let world = World::new();
    write_files(&world, FILES, 200);
    // Neither trusts the times of files that were written just now.
    world.sh(&format!("{GIT} init -q; sync; sleep 2"));
    println!("| {FILES} files | belay | shadow git | Ratio |\n|---|---|---|---|");
    let commit = format!("{GIT} add -A; {GIT} commit -qm step");
    compare("first checkpoint", time(|| world.track()), time(|| world.sh(&commit)));
    let after_edit = |script: &str| {
        median(RUNS, |_| {
            world.sh("echo $RANDOM >> src/3/3/file_3075.rs");
            time(|| world.sh(script))
        })
    };
    compare("checkpoint of one changed file", after_edit("\"$BELAY\" checkpoint"), after_edit(&commit));
    compare(
        "rewind of one changed file",
        after_edit("\"$BELAY\" rewind -y"),
        after_edit(&format!("{GIT} reset -q --hard; {GIT} clean -qfd")),
    );
}
