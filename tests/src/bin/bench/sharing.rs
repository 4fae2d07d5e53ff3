//! Measures what a machine shares with the host: forks, a mount compared with the guest's disk, and the network
//! compared with the guest's loopback.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::time::Duration;

use belay_tests::World;

use crate::percentile;

const RUNS: usize = 5;
const FORKS: usize = 10;
const MIB: usize = 64;

/// A Python program that runs the workload named by its first argument, and prints the seconds that it took.
const WORK: &str = r#"
import os, socket, sys, threading, time
work, place, count = sys.argv[1], sys.argv[2], int(sys.argv[3])
block = os.urandom(1 << 20)

def drain(link):
    while link.recv_into(room):
        pass

def serve(listener):
    link = listener.accept()[0]
    [link.sendall(block) for _ in range(count)] if link.recv(1) == b"\x01" else drain(link)
    link.close()

def connect(first):
    link = socket.create_connection(address)
    link.sendall(first)
    return link

room = bytearray(1 << 20)
if place == "loopback":
    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=serve, args=[listener]).start()
    address = listener.getsockname()
elif ":" in place:
    address = place.split(":")
os.sync()
open("/proc/sys/vm/drop_caches", "w").write("3")
started = time.perf_counter()
if work == "write":
    with open(place + "/large", "wb", 0) as file:
        [file.write(block) for _ in range(count)]
        os.fsync(file.fileno())
elif work == "read":
    with open(place + "/large", "rb", 0) as file:
        while file.readinto(room):
            pass
elif work == "small":
    names = [f"{place}/{index}" for index in range(count)]
    [open(name, "wb").write(block[:2000]) for name in names]
    [open(name, "rb").read() for name in names]
    [os.unlink(name) for name in names]
elif work == "download":
    drain(connect(b"\x01"))
else:
    link = connect(b"\x02")
    [link.sendall(block) for _ in range(count)]
    link.shutdown(socket.SHUT_WR)
    drain(link)
print(time.perf_counter() - started)
"#;

pub(crate) fn run() {
    let world = World::with_image();
    let port = serve();
    world.sh("seq 200000 | split -l 200 -a 3");
    let created =
        world.json(&format!("sandbox create web --memory 1G --mount .:/work --allow 127.0.0.1:{port}"));
    println!("{}\n", if created["emulated"] == true { "Emulated." } else { "On KVM." });
    forks(&world);

    world.inside("web", "mkdir /plain /work/bench");
    println!("\n| Median of {RUNS} | Through belay | In the guest alone | Ratio |\n|---|---|---|---|");
    let (files, network) = (["/work/bench", "/plain"], [&format!("host.internal:{port}"), "loopback"]);
    for (title, work, places, count, unit) in [
        ("mount: write and sync", "write", files, MIB, "MiB/s"),
        ("mount: read, not cached", "read", files, MIB, "MiB/s"),
        ("mount: create, read and delete small files", "small", files, 500, "files/s"),
        ("network: download", "download", network, MIB, "MiB/s"),
        ("network: upload", "upload", network, MIB, "MiB/s"),
    ] {
        let [ours, theirs] = places.map(|place| {
            let mut command =
                world.belay(["exec", "web", "--no-checkpoint", "--", "python3", "-c", WORK, work, place]);
            command.arg(count.to_string());
            let mut took = || {
                Duration::from_secs_f64(
                    belay_tests::Outcome::of(&mut command).succeeded(work).trim().parse().unwrap(),
                )
            };
            count as f64 / percentile((0..RUNS).map(|_| took()).collect(), 50).as_secs_f64()
        });
        println!("| {title} | {ours:.0} {unit} | {theirs:.0} {unit} | {:.2} |", ours / theirs);
    }
}

/// Measures the time and space of forks. A fork copies a mount as plain files, so the copy is as large as the mount.
fn forks(world: &World) {
    world.inside("web", "redis-server --daemonize yes --save '' --enable-debug-command yes; until redis-cli debug populate 100000 key 1000; do sleep 1; done");
    world.run("checkpoint web");
    let size = |flags: &str| {
        world.sh(&format!("du -sb {flags} ../store | cut -f 1")).trim().parse::<f64>().unwrap()
            / f64::from(1 << 20)
    };
    let before = size("");
    let fork = |index| crate::time(|| world.run(&format!("fork web fork{index} --from @")));
    let took = percentile((0..FORKS).map(fork).collect(), 50);
    println!("| {FORKS} forks | |\n|---|---|\n| `fork`, median | {} ms |", took.as_millis());
    for (what, after) in
        [("history and caches", size("--exclude mounts")), ("with the copies of the mount", size(""))]
    {
        let added = after - before;
        println!("| added to {before:.0} MiB: {what} | {added:.1} MiB, {:.1}% |", 100.0 * added / before);
    }
    (0..FORKS).for_each(|index| drop(world.run(&format!("sandbox rm fork{index} -y"))));
}

/// Starts a server and returns its port. A client's first byte says whether the client downloads or uploads.
fn serve() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let mut block = vec![0; 1 << 20];
    std::fs::File::open("/dev/urandom").unwrap().read_exact(&mut block).unwrap();
    std::thread::spawn(move || {
        for mut link in listener.incoming().flatten() {
            let mut first = [0];
            link.read_exact(&mut first).unwrap();
            match first {
                [1] => (0..MIB).for_each(|_| link.write_all(&block).unwrap()),
                _ => _ = std::io::copy(&mut link, &mut std::io::sink()).unwrap(),
            }
        }
    });
    port
}
