//! The allow-list, against servers of the test's own in a network with no route out.

use std::fs;

use belay_tests::{Background, Outcome, Terminal, World, eventually, started};

use crate::{assert_has, fields};

const CERTIFICATES: &str = "cd ../tmp; key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
    openssl req -x509 $key -subj /CN=authority -keyout authority.pem -out authority.pem -addext keyUsage=keyCertSign
    openssl req -x509 $key -subj /CN=server -CA authority.pem -keyout server.pem -out server.pem \
        -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:a.test,DNS:b.test,DNS:proxied.test";

/// The servers of `scripts/servers.py` are at every `.test` name.
pub(crate) fn outside() -> (World, Background) {
    let world = World::with_image().isolated();
    world.sh(CERTIFICATES);
    let script = format!("import os; os.chdir('../tmp')\n{}", include_str!("scripts/servers.py"));
    let servers = Background(started(world.command("python3").args(["-c", &script])));
    (world, servers)
}

fn asked(world: &World) -> String {
    fs::read_to_string(world.path("tmp/asked.log")).unwrap()
}

fn curl(world: &World, arguments: &str) -> Outcome {
    world.try_run(&format!("exec web --no-checkpoint -- curl -sS --max-time 60 {arguments}"))
}

/// curl's code for a connection that was refused, and not one that timed out or broke.
const REFUSED: i32 = 7;

#[test]
fn the_network_is_closed_until_a_host_is_allowed_and_a_rewind_does_not_change_that() {
    let (world, _servers) = outside();
    world.run("sandbox create web");
    let refused = curl(&world, "a.test");
    assert_eq!(refused.code, REFUSED);
    assert_has(
        &refused.stderr,
        "refused a connection to a.test:80; allow it with `belay sandbox allow web a.test:80`",
    );
    assert_eq!(curl(&world, "192.0.2.10").code, REFUSED);
    world.inside(
        "web",
        "getent hosts secret.test; ! (exec 3<>/dev/udp/192.0.2.10/7; echo hello >&3; cat <&3)",
    );
    assert_eq!(asked(&world), "started\n");

    world.run("checkpoint web");
    world.run("sandbox allow web a.test:80");
    world.run("sandbox allow web '*.b.test'");
    world.run("sandbox allow web 192.0.2.8/29:7");
    assert_eq!(curl(&world, "a.test x.b.test").stdout, "hello a.test\nhello x.b.test\n");
    assert_eq!(world.inside("web", "exec 3<>/dev/tcp/192.0.2.10/7; echo raw >&3; head -n 1 <&3"), "raw");
    for other in ["https://a.test", "b.test", "192.0.2.10", "192.0.2.20:7"] {
        assert_eq!(curl(&world, other).code, REFUSED, "{other}");
    }
    assert!(!asked(&world).contains("dns b.test"));
    curl(&world, "a.test");
    assert_has(
        &world.run("rewind web --dry-run"),
        "cannot undo: 2 connections to a.test, 1 to 192.0.2.10, 1 to x.b.test",
    );

    world.run("sandbox deny web x.b.test");
    world.run("rewind web -y");
    assert_eq!(
        [curl(&world, "a.test").code, curl(&world, "x.b.test").code, curl(&world, "y.b.test").code],
        [0, REFUSED, 0]
    );
    let shown = world.json("sandbox show web");
    assert_eq!(
        fields(&shown["network"], &["target", "allowed"]),
        ["a.test:80 true", "*.b.test true", "192.0.2.8/29:7 true", "x.b.test false"]
    );
    let contacts = fields(&shown["contacts"], &["host", "port", "allowed", "count"]);
    assert!(
        ["a.test 80 true 3", "a.test 80 false 1"].iter().all(|row| contacts.iter().any(|own| own == row)),
        "{contacts:?}"
    );

    let trace = world.json("exec web -- curl -s a.test c.test y.b.test")["trace_id"].to_string();
    let spans = fields(&world.json(&format!("trace show {trace}")), &["name", "status"]);
    let connections: Vec<_> = spans.iter().filter(|span| span.starts_with("connect")).collect();
    assert_eq!(
        connections,
        ["connect a.test:80 unset", "connect c.test:80 error", "connect y.b.test:80 unset"]
    );
    for wrong in ["'*'", "https://a.test/", "a.test:0", "@other"] {
        assert_eq!(world.try_run(&format!("sandbox allow web {wrong}")).code, 2, "{wrong}");
    }
}

#[test]
fn an_allowed_name_opens_neither_an_inner_address_nor_another_name() {
    let (mut world, _servers) = outside();
    world.set("SSL_CERT_FILE", world.path("tmp/authority.pem").to_str().unwrap());
    world.run("sandbox create web --allow a.test --allow inner.test");
    assert_eq!(curl(&world, "https://a.test").stdout, "hello a.test\n");
    let fetch =
        "python3 -c \"import urllib.request as r; print(r.urlopen('https://a.test').read().decode())\"";
    assert_eq!(
        world.inside("web", &format!("! grep -rs 'PRIVATE KEY' /etc/ssl /usr/local/share; {fetch}")),
        "hello a.test"
    );

    assert_has(
        &curl(&world, "inner.test").stderr,
        "it resolves to 127.0.0.1, which is not allowed; allow it with `belay sandbox allow web 127.0.0.1:80`",
    );
    for disguised in [
        "-H 'Host: b.test' a.test",
        "--connect-to ::a.test: https://b.test",
        "a.test --next -H 'Host: b.test' a.test",
    ] {
        let outcome = curl(&world, disguised);
        assert_ne!(outcome.code, 0);
        assert_has(&outcome.stderr, "the request is for b.test, which is not allowed");
    }
    assert!(
        !asked(&world).contains("b.test") && !asked(&world).contains("http inner.test"),
        "{}",
        asked(&world)
    );

    world.run("sandbox allow web public");
    assert_eq!(curl(&world, "https://b.test 192.0.2.10").stdout, "hello b.test\nhello 192.0.2.10\n");
    assert_eq!([curl(&world, "inner.test").code, curl(&world, "host.internal").code], [REFUSED; 2]);
    world.run("sandbox allow web 127.0.0.1:80");
    assert_eq!(curl(&world, "inner.test host.internal").stdout, "hello inner.test\nhello host.internal\n");
    assert_has(&curl(&world, "absent.example").stderr, "cannot reach absent.example:80");
}

#[test]
fn the_hosts_proxy_is_used_and_kept_from_the_guest() {
    let (mut world, _servers) = outside();
    world.set("SSL_CERT_FILE", world.path("tmp/authority.pem").to_str().unwrap());
    world.set("http_proxy", "http://me:p%40ss@127.0.0.1:3128");
    world.set("HTTPS_PROXY", "me:p%40ss@127.0.0.1:3128");
    world.set("no_proxy", "a.test");
    world.run("sandbox create web --allow proxied.test --allow a.test --allow inner.test");
    assert_eq!(
        curl(&world, "proxied.test/x proxied.test/y https://proxied.test https://a.test").stdout,
        "proxied http://proxied.test/x\nproxied http://proxied.test/y\nhello proxied.test\nhello a.test\n"
    );
    for refused in
        ["b.test", "inner.test", "--proxy proxied.test:80 b.test", "--proxy proxied.test:80 https://b.test"]
    {
        assert_ne!(curl(&world, refused).code, 0, "{refused}");
    }
    let log = asked(&world);
    let through: Vec<&str> = log.lines().filter_map(|line| line.strip_prefix("proxy ")).collect();
    assert_eq!(
        through,
        ["GET http://proxied.test/x", "GET http://proxied.test/y", "CONNECT proxied.test:443"]
    );
    assert!(!world.inside("web", "env").contains("3128"));
}

#[test]
fn a_rewind_and_a_denial_reset_outside_connections_and_checkpoints_do_not() {
    let (world, _servers) = outside();
    world.run("sandbox create web --allow a.test");
    let sums = std::thread::scope(|scope| {
        let transfer = "head -c 20000000 /dev/urandom > /dev/shm/data; md5sum < /dev/shm/data; exec 3<>/dev/tcp/a.test/7
            (printf '\\0'; cat /dev/shm/data) >&3 & head -c 20000001 <&3 | tail -c +2 | md5sum; rm /dev/shm/data";
        let running = scope.spawn(|| world.inside("web", transfer));
        while !running.is_finished() {
            world.run("checkpoint web");
            std::thread::sleep(std::time::Duration::from_millis(300));
        }
        running.join().unwrap()
    });
    assert_eq!(sums.lines().next(), sums.lines().nth(1));

    let block = "rm -f ended; exec 3<>/dev/tcp/a.test/7; (cat <&3 2> why || mv why ended) >/dev/null 2>&1 &";
    let reason = || {
        let read = || Some(world.try_run("cat web /root/ended")).filter(|outcome| outcome.code == 0);
        eventually(|| "the reader to end".to_owned(), read).stdout
    };
    world.inside("web", block);
    world.inside("web", "mkfifo lines sent; (exec 3<>/dev/tcp/a.test/7; cat lines >&3; head -n 1 <&3 > sent) >/dev/null 2>&1 &");
    world.run("checkpoint web");
    assert_eq!(world.inside("web", "echo request > lines; cat sent"), "request");
    assert_has(&world.run("rewind web --dry-run"), "cannot undo: 1 connection to a.test");
    world.run("rewind web -y");
    assert_has(&reason(), "Connection reset");
    world.inside("web", block);
    world.run("sandbox deny web a.test");
    assert_has(&reason(), "Connection reset");
}

#[test]
fn a_published_port_works_after_a_rewind_and_a_restart_and_only_on_the_loopback() {
    let world = World::with_image().isolated();
    world.run("sandbox create web --publish 8080:6379");
    let taken = world.try_run("sandbox create other --publish 8080:80");
    assert_has(&taken.stderr, "cannot publish port 80 on 127.0.0.1:8080");
    let ask = |line: &str| {
        world.sh(&format!("exec 3<>/dev/tcp/127.0.0.1/8080; echo '{line}' >&3; timeout 60 head -n 1 <&3"))
    };
    world.sh("! (exec 3<>/dev/tcp/127.0.0.1/8080; head -n 1 <&3)");
    world.inside(
        "web",
        "redis-server --daemonize yes --bind 127.0.0.1; until redis-cli ping; do sleep 0.1; done",
    );
    assert_eq!(ask("INCR n"), ":1\r\n");
    world.sh("! (exec 3<>/dev/tcp/192.0.2.1/8080)");
    world.run("checkpoint web");
    assert_eq!(ask("INCR n"), ":2\r\n");
    world.run("rewind web -y");
    assert_eq!(ask("INCR n"), ":2\r\n");
    world.run("sandbox stop web");
    world.run("sandbox start web");
    assert_eq!(ask("INCR n"), ":3\r\n");
    assert_eq!(world.json("fork web copy")["published"], serde_json::json!([]));

    world.run("sandbox rm copy -y");

    let mut shell = Terminal::open(&world, &["shell", "web"], (120, 24));
    shell.see(&["root@web"]).press("curl a.test; exit\r");
    assert_eq!(shell.locate(&["note: refused a connection to a.test:80"]).0, 0);
    assert_eq!(shell.locate(&["curl: (7)"]).0, 0);
    assert_eq!(shell.finish(), Some(REFUSED));

    let dashboard = Terminal::open(&world, &[], (160, 48));
    dashboard
        .see(&["belay shell"])
        .show_tab("Log")
        .press("3")
        .see(&["refused a.test:80"])
        .press("/refused\r\x1b")
        .see(&["a allow"]);
    dashboard.press("a").see(&["web may reach a.test:80"]).see(&["rule", "allow a.test:80"]);
}

#[test]
fn a_preset_is_read_from_the_image_and_never_from_what_the_machine_has_written() {
    let world = World::with_image().isolated();
    world.run("sandbox create web");
    let sources = world.run("cat web /etc/apt/sources.list");
    world.run("exec web -- sh -c 'echo deb http://planted.test/ stable main >> /etc/apt/sources.list'");
    world.run("fork web copy");
    let rules = world.json("sandbox allow copy @apt")["network"].clone();
    let targets = fields(&rules, &["target"]);
    assert!(
        !targets.is_empty()
            && targets.iter().all(|target| sources.contains(target.split(':').next().unwrap())),
        "{rules}"
    );
    assert!(
        fields(&world.json("sandbox deny copy @apt")["network"], &["preset", "allowed"])
            .iter()
            .all(|rule| rule == "@apt false")
    );

    world.sh("mkdir few; command -v qemu-system-x86_64 | xargs -r ln -st few");
    assert_has(&world.sh("! PATH=$PWD/few \"$BELAY\" sandbox allow web @npm 2>&1"), "--package npm");
}
