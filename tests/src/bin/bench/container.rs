//! Measures a container beside the host and bubblewrap, and with a small home beside a large one.

use std::time::Duration;

use belay_tests::{Outcome, World};

use crate::{median, percentile, time};

const BUBBLEWRAP: &str =
    "--ro-bind / / --proc /proc --dev /dev --tmpfs /tmp --unshare-all --die-with-parent --bind";

/// A git repository of 20,000 files, 20 C files, and a lockfile of 100 npm packages with 100 files each.
const PROJECT: &str = r#"import json, os, pathlib, tarfile
def write(path, text):
    pathlib.Path(path).parent.mkdir(parents=True, exist_ok=True)
    pathlib.Path(path).write_text(text)
for n in range(20000): write(f'tree/{n // 100}/{n}.txt', f'file {n}\n' * 20)
for n in range(20):
    body = 'double f%d_%d(double *v, int n) { double s = 0; for (int i = 0; i < n; i++) s += sin(v[i]) * %d; return s; }\n'
    write(f'c/{n}.c', '#include <math.h>\n#include <stdio.h>\n' + ''.join(body % (n, f, f) for f in range(100)))
os.mkdir('vendor')
for n in range(100):
    write('../tmp/package/package.json', json.dumps({'name': f'p{n}', 'version': '1.0.0'}))
    for f in range(99): write(f'../tmp/package/lib/{f}.js', f'exports.a = {n * f};\n' * 100)
    with tarfile.open(f'vendor/p{n}.tgz', 'w:gz') as archive: archive.add('../tmp/package', 'package')
write('package.json', json.dumps({'dependencies': {f'p{n}': f'file:vendor/p{n}.tgz' for n in range(100)}}))
write('.gitignore', 'node_modules\n*.o\n')"#;

/// Calls the hook before and after 100 commands, and prints the microseconds that each call took.
const HOOKS: &str = r#"for id in $(seq 100); do for name in PreToolUse PostToolUse; do
  event='{"session_id":"s","hook_event_name":"'$name'","tool_name":"Bash","tool_use_id":"'$1-$id'","tool_input":{"command":"make"}}'
  start=${EPOCHREALTIME/./}; "$2" hook claude <<< "$event"; echo $((${EPOCHREALTIME/./} - start))
done; done"#;

pub(crate) fn run() {
    let world = World::for_containers("");
    Outcome::of(world.command("python3").args(["-c", PROJECT])).succeeded("making the project");
    world.sh("npm install --offline --no-audit; git init -q; git add -A
        git -c gc.auto=0 -c user.name=belay -c user.email=belay@localhost commit -qm all; git gc -q; sync; sleep 2; git status");
    world.run("sandbox create app --container .");
    work(&world);
    hooks(&world);
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

fn work(world: &World) {
    println!(
        "| Work | Host | bubblewrap | Container | To the host | To bubblewrap |\n|---|---|---|---|---|---|"
    );
    let own = world.path("").display().to_string();
    for (what, script, runs) in [
        ("`npm ci`", "npm ci --offline --no-audit", 15),
        ("`git status`, 20 times", "for _ in $(seq 20); do git status; done", 15),
        ("compile", "cd c; cc -O2 -c *.c", 7),
        ("`true`", "", 200),
    ] {
        let line = if script.is_empty() { vec!["true"] } else { vec!["sh", "-ec", script] };
        let mut commands = [
            world.command(line[0]),
            world.command("bwrap"),
            world.belay(["exec", "app", "--no-checkpoint", "--"]),
        ];
        commands[0].args(&line[1..]);
        commands[1].args(BUBBLEWRAP.split(' ')).args([&own, &own]).args(&line);
        commands[2].args(&line);
        let sample = |_| commands.each_mut().map(|command| time(|| Outcome::of(command).succeeded(what)));
        let samples = Vec::from_iter((0..runs).map(sample));
        let [host, wrapped, ours] =
            [0, 1, 2].map(|column| milliseconds(median(runs, |run| samples[run][column])));
        println!(
            "| {what} | {host:.1} ms | {wrapped:.1} ms | {ours:.1} ms | {:.2} | {:.2} |",
            ours / host,
            ours / wrapped
        );
    }
}

/// The hook is called from a shell, in the container and in a watched copy of its project.
fn hooks(world: &World) {
    world.write("project/hooks.sh", HOOKS);
    world.sh("cp -a . ../copy; sync; sleep 2; $BELAY sandbox create plain --folder ../copy; $BELAY watch plain --detach; $BELAY checkpoint app");
    let mut samples = [Vec::new(), Vec::new()];
    for round in 0..3 {
        let printed = [
            world.sh(&format!("cd ../copy; bash hooks.sh {round} $BELAY")),
            world.inside("app", &format!("bash hooks.sh {round} belay")),
        ];
        for (all, text) in samples.iter_mut().zip(printed) {
            all.extend(text.lines().map(|line| Duration::from_micros(line.parse().expect(line))));
        }
    }
    for name in ["plain", "app"] {
        let steps = world.json(&format!("step ls {name}"));
        assert_eq!(steps.as_array().unwrap().iter().filter(|step| step["line"] == "make").count(), 300);
    }
    let [folder, ours] = samples.map(|all| milliseconds(percentile(all, 50)));
    println!(
        "\n| | Watched folder | Container | Ratio |\n|---|---|---|---|\n| hook | {folder:.1} ms | {ours:.1} ms | {:.2} |",
        ours / folder
    );
}

pub(crate) fn homes() {
    let worlds = [5_000, 500_000].map(|files| {
        let world = World::for_containers("");
        world.sh(&format!("mkdir ~/tree; cd ~/tree; for n in $(seq {}); do mkdir $n; (cd $n; touch $(seq 1000)); done; sync", files / 1000));
        world
    });
    let compare = |what: &str, runs: usize, sample: &dyn Fn(&World) -> Duration| {
        let samples = Vec::from_iter((0..runs).map(|_| worlds.each_ref().map(sample)));
        let [small, large] = [0, 1].map(|column| milliseconds(median(runs, |run| samples[run][column])));
        println!("| {what} | {small:.1} ms | {large:.1} ms | {:.2} |", large / small);
    };
    println!("\n| Files in the home | 5,000 | 500,000 | Ratio |\n|---|---|---|---|");
    compare("create", 15, &|world| {
        let took = time(|| world.run("sandbox create app --container ."));
        world.run("sandbox rm app -y");
        took
    });
    worlds.iter().for_each(|world| _ = world.run("sandbox create app --container ."));
    compare("undo `rm -r` of them", 3, &|world| {
        world.run("exec app -- sh -c 'rm -r ~/tree'");
        let took = time(|| world.run("undo app -y"));
        assert_eq!(world.inside("app", "ls ~/tree/5 | wc -l"), "1000");
        took
    });
}
