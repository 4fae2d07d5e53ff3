//! Measures what bad requests cost the OTLP receiver, compared with the time that `gzip` takes just to decompress one.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use belay_tests::{Background, World};

use crate::{median, time};

const BODIES: &str = r#"head -c 1G /dev/zero | gzip > bomb; head -c 100M /dev/zero > large; head -c 15M /dev/urandom > malformed
    python3 -c "
open('crowd', 'wb').write(b'\x0a\x00' * (8 << 20))
open('objects', 'w').write('{\"resourceSpans\": [' + '{\"a\":0},' * 140_000 + '{}]}')""#;

pub(crate) fn run() {
    let world = World::new().isolated();
    world.run("sandbox create app --folder ../tmp");
    world.sh(BODIES);
    let mut server =
        Background(world.belay(["trace", "serve", "app"]).stdout(Stdio::piped()).spawn().unwrap());
    BufReader::new(server.0.stdout.as_mut().unwrap()).lines().next();
    let peer = median(3, |_| time(|| drop(world.sh("gzip -t < bomb"))));
    println!(
        "| Request | Status | Time | Beside `gzip -t` on the bomb ({peer:.1?}) | Peak memory after 32 at once |\n|---|---|---|---|---|"
    );
    for (name, kind, flags) in [
        ("100 MiB", "x-protobuf", "-T large"),
        ("gzip that unpacks to 1 GiB", "x-protobuf", "-T bomb -H content-encoding:gzip"),
        ("15 MiB of noise", "x-protobuf", "-T malformed"),
        ("16 MiB of empty messages", "x-protobuf", "-T crowd"),
        ("as many JSON objects as are allowed", "json", "-T objects"),
    ] {
        let post = format!(
            "curl -s -X POST -o /dev/null -w '%{{http_code}}' -H content-type:application/{kind} {flags} 127.0.0.1:4318/v1/traces"
        );
        let (status, took) = (world.sh(&post), median(5, |_| time(|| drop(world.sh(&post)))));
        world.sh(&format!(
            "echo 5 > /proc/{}/clear_refs; for _ in $(seq 32); do {post} & done; wait",
            server.0.id()
        ));
        let peak =
            world.sh(&format!("awk '/VmHWM/ {{printf \"%d\", $2 / 1024}}' /proc/{}/status", server.0.id()));
        println!("| {name} | {status} | {took:.0?} | {:.3} | {peak} MiB |", took.div_duration_f64(peer));
    }
}
