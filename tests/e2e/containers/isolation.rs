//! What a container's programs can and cannot reach. Every target is the test's own.

use belay_tests::{Background, Outcome, World, eventually, started};

use super::{container, real_home, step};
use crate::{assert_has, assert_refused, fields};

const SECRETS: &str = ".ssh/id_ed25519 .gnupg/key .aws/credentials .kube/config .docker/config.json .netrc .config/gh/hosts.yml \
    .config/gcloud/token .mozilla/cookies .local/share/keyrings/login .bash_history .cargo/credentials.toml .pypirc \
    .claude/.credentials.json .codex/auth.json .config/belay/themes/own private/diary";

/// Serves Unix sockets at the paths that it is given, and HTTP on the loopback.
const SERVERS: &str = "import http.server, socket, sys
kept = [socket.socket(socket.AF_UNIX) for _ in sys.argv[1:]]
for own, path in zip(kept, sys.argv[1:]):
    own.bind(path.replace('@', '\\0'))
    own.listen()
server = http.server.HTTPServer(('127.0.0.1', 8710), http.server.SimpleHTTPRequestHandler)
print('ready', flush=True)
server.serve_forever()";

fn serve(world: &World, sockets: &[&str]) -> Background {
    Background(started(
        world.command("python3").args(["-c", SERVERS]).args(sockets).stderr(std::process::Stdio::null()),
    ))
}

#[test]
fn credentials_sockets_processes_the_store_and_the_real_home_are_out_of_reach() {
    // `/mnt` stands for any part of the host that a container sees. The home is mounted there a second time.
    let mut world = World::for_containers(
        "mount -t tmpfs -o mode=777 none /mnt; mkdir /mnt/again; mount --bind . /mnt/again",
    );
    world.sh(&format!(
        "cd; for file in {SECRETS} ../project/private /mnt/run/token /mnt/dotfiles/pgpass; do mkdir -p $(dirname $file); echo SECRET > $file; done
        ln -s /mnt/dotfiles/pgpass .pgpass; ln -s ~/.ssh ../project/keys; echo visible > /mnt/plain
        printf 'prefix=~/.npm\\n//r.test/:_authToken=SECRET\\n' > .npmrc"
    ));
    [("XDG_RUNTIME_DIR", "/mnt/run"), ("GITHUB_TOKEN", "SECRET"), ("EDITOR", "mine")]
        .iter()
        .for_each(|(name, value)| world.set(name, value));
    let (home, tmp) =
        (world.path("home/socket").display().to_string(), world.path("tmp/socket").display().to_string());
    let sockets = ["/mnt/run/bus", "/mnt/daemon.socket", &home, &tmp, "@belay-test"];
    let server = serve(&world, &sockets);
    world.run("sandbox create app --container . --hide ~/private --hide private");
    world.sh("mkdir -p ~/.gem; echo SECRET | tee ~/.git-credentials > ~/.gem/credentials; echo visible > ~/.gem/plain");
    let before = real_home(&world);

    let search = format!(
        "grep -RsIl SECRET . ~ /mnt /tmp /run /proc/[0-9]*/environ /proc/1/root/ /proc/1/cwd/ /proc/1/fd/ --exclude=belay || true; ls {:?} 2>/dev/null || true",
        world.store()
    );
    assert_eq!(world.inside("app", &search), "");
    assert_eq!(
        world.inside("app", "cat /mnt/plain ~/.gem/plain ~/.npmrc; echo $EDITOR"),
        "visible\nvisible\nprefix=~/.npm\nmine"
    );
    // As root of a namespace of its own, a program can mount, but cannot lift what covers the real files.
    let lift = format!(
        "for point in ~ /mnt/run /mnt/again/.ssh private /tmp; do umount $point || umount -l $point; done 2>/dev/null
        mkdir /run/alone; for top in /tmp /mnt /mnt/again .; do mount --bind $top /run/alone 2>/dev/null && echo $top; done
        mount -o remount,bind,rw /mnt 2>/dev/null; touch /mnt/again/written ~/written 2>/dev/null; {search}"
    );
    let nested = world
        .belay(["exec", "app", "--", "unshare", "--user", "--map-root-user", "--mount", "bash", "-c", &lift])
        .output()
        .unwrap();
    assert_eq!(String::from_utf8_lossy(&nested.stdout), "");
    // The tests run as root of a user namespace if they are not root, and that root can make no further one.
    assert!(nested.status.success() || !rustix::process::geteuid().is_root(), "{nested:?}");

    let connect = "import socket, sys; sys.exit(socket.socket(socket.AF_UNIX).connect_ex(sys.argv[1].replace('@', '\\0')))";
    for socket in sockets {
        assert_eq!(Outcome::of(world.command("python3").args(["-c", connect, socket])).code, 0, "{socket}");
        assert_ne!(
            Outcome::of(&mut world.belay(["exec", "app", "--", "python3", "-c", connect, socket])).code,
            0,
            "{socket}"
        );
    }
    for line in [
        "touch /mnt/again/a",
        "touch /etc/a",
        "touch /run/belay/a",
        "cat /proc/1/environ",
        "curl -s 127.0.0.1:8710",
        "curl -s host.internal:8710",
    ] {
        assert_ne!(world.try_run(&format!("exec app -- {line}")).code, 0, "{line}");
    }
    assert_eq!(world.inside("app", "kill -9 -1 2>/dev/null || true; grep -c -e '^CapPrm:.0*$' -e '^NoNewPrivs:.1' /proc/self/status; ps -eo comm= | grep -c python || true"), "2\n0");
    assert!(belay_tests::is_alive(server.0.id()));
    assert_eq!(real_home(&world), before);
    assert_eq!(
        world.try_run("search app SECRET --all").stdout.lines().filter(|line| !line.contains("grep")).count(),
        0
    );
}

#[test]
fn shares_are_live_and_only_what_is_named_is_uncovered() {
    let world = World::for_containers("");
    world.sh("cd; mkdir .ssh .aws library; echo 1 | tee .ssh/id .ssh/known_hosts .aws/config > library/a");
    world.run("sandbox create app --container . --share ~/library --share ~/.ssh/known_hosts:ro --share ~/.aws:ro --gpu");
    assert_eq!(
        step(&world, "cd; echo 2 >> library/a; ls .ssh .aws; ! echo 2 2>/dev/null >> .aws/config"),
        ".aws:\nconfig\n\n.ssh:\nknown_hosts\n"
    );
    assert_eq!(world.sh("cat ~/library/a"), "1\n2\n");
    world.run("undo app -y");
    assert_eq!(world.sh("cat ~/library/a"), "1\n");
    assert_eq!(fields(&world.json("sandbox show app")["shares"], &["read_only"]), ["false", "true", "true"]);
}

#[test]
fn the_allow_list_and_published_ports_work_as_for_a_machine() {
    let world = World::for_containers("");
    world.sh("echo hello > page");
    let _server = serve(&world, &[]);
    world.run("sandbox create app --container . --publish 8711:80");
    assert_refused(
        &world,
        "exec app -- curl -s host.internal:8710/page",
        "belay sandbox allow app 127.0.0.1:8710",
    );
    world.run("sandbox allow app host.internal:8710");
    assert_eq!(step(&world, "curl -s host.internal:8710/page"), "hello\n");
    world.run("exec app --detach -- python3 -m http.server 80");
    eventually(
        || "the published port".to_owned(),
        || (world.sh("curl -s 127.0.0.1:8711/page || true") == "hello\n").then_some(()),
    );
    world.run("sandbox deny app host.internal:8710");
    assert_ne!(world.try_run("exec app -- curl -s host.internal:8710/page").code, 0);
    assert_eq!(fields(&world.json("sandbox show app")["contacts"], &["host"])[0], "127.0.0.1");
}

#[test]
fn without_a_tunnel_device_a_container_runs_and_says_that_it_has_no_network() {
    let world = World::for_containers("mount -t tmpfs none /dev/net");
    assert_has(&world.try_run("sandbox create app --container . --allow a.test").stderr, "/dev/net/tun");
    assert_eq!(
        step(&world, "python3 -c 'import socket; socket.create_server((\"127.0.0.1\", 80)); print(1)'"),
        "1\n"
    );
    assert_has(&world.try_run("doctor").stdout, "containers reach no host");
}

#[test]
fn where_there_are_no_namespaces_nothing_runs() {
    let world = container("");
    world.run("sandbox stop app");
    let without = |line: &str| {
        let script = format!(
            "echo 0 > /proc/sys/user/max_user_namespaces; exec setpriv --bounding-set -all $BELAY {line}"
        );
        Outcome::of(world.command("unshare").args(["--user", "--map-root-user", "sh", "-c", &script]))
    };
    for line in [
        "exec app -- touch ran",
        "sandbox create other --container .",
        "agent run --container --name other -- touch ran",
    ] {
        let outcome = without(line);

        assert!(outcome.code != 0 && outcome.stderr.contains("needs user namespaces"), "{line}: {outcome:?}");
    }
    assert_has(&without("doctor").stdout, "user.max_user_namespaces");
    assert_eq!([world.sh("ls"), fields(&world.json("sandbox ls"), &["name"]).concat()], ["", "app"]);
}
