//! Images from registries, layouts and archives.

use std::fs;
use std::process::Stdio;

use belay_tests::{Background, Outcome, World, eventually};

use crate::{assert_has, fields};

const REGISTRY: &str = "version: 0.1
storage: {filesystem: {rootdirectory: registry}}
http: {addr: '127.0.0.1:5000'}
auth: {htpasswd: {realm: test, path: passwords}}";

/// Writes `scripts/layout.py`'s image to `directory`. Returns the digest of its first layer.
fn layout(world: &World, directory: &str, architecture: &str) -> String {
    let script = include_str!("scripts/layout.py");
    Outcome::of(world.command("python3").args(["-c", script, directory, architecture]))
        .succeeded("layout")
        .trim()
        .to_owned()
}

fn sh(world: &World, flags: &str, script: &str) -> String {
    world.run(&format!("exec web {flags} -- sh -ec '{script}'"))
}

#[track_caller]
fn assert_is_the_layout(world: &World) {
    assert_eq!(
        sh(
            world,
            "",
            "echo $PWD $HOME $GREETING $PATH; id -u; id -G; touch mine; cat /data/kept > /dev/stdout"
        ),
        "/srv/app /home/app a=b /bin\n1000\n1001 50\nnew"
    );
    assert_eq!(
        sh(world, "", "test -d /run/app; cd /data; echo $(find . | sort)"),
        ". ./emptied ./emptied/deep ./emptied/deep/new ./file ./file/new ./kept ./replaced\n"
    );
}

#[test]
fn an_image_from_a_registry_boots_with_dockers_credentials_and_a_bad_one_leaves_nothing() {
    let world = World::with_image().isolated();
    fs::write(world.project().join("registry.yml"), REGISTRY).unwrap();
    world.sh("htpasswd -Bbc passwords me secret");
    let mut serve = world.command("docker-registry");
    let _registry = Background(
        serve.args(["serve", "registry.yml"]).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap(),
    );
    let login = "skopeo login --tls-verify=false --authfile ~/login.json -u me -p secret localhost:5000";
    eventually(
        || "the registry".to_owned(),
        || (Outcome::of(world.command("sh").args(["-c", login])).code == 0).then_some(()),
    );
    let layer = layout(&world, "amd64", "amd64");
    layout(&world, "arm64", "arm64");
    world.sh("for name in amd64 arm64; do skopeo --insecure-policy copy --authfile ~/login.json --dest-tls-verify=false oci:$name:v1 docker://localhost:5000/app:$name; done");

    let state = || {
        (
            world.json("image ls"),
            world.json("sandbox ls"),
            world.sh("cd ../store; ls packs; find . -path './tmp/*'"),
        )
    };
    let before = state();
    let fails = |image: &str, message: &str| {
        let outcome = world.try_run(&format!("sandbox create web --image {image}"));
        assert_eq!(outcome.code, 1);
        assert_has(&outcome.stderr, message);
        assert_eq!(state(), before);
    };
    fails("localhost:5000/app:amd64", "docker login localhost:5000");
    world.sh("mkdir ~/.docker; mv ~/login.json ~/.docker/config.json");
    fails("localhost:5000/app:absent", "localhost:5000 does not have it");
    fails("localhost:5001/app", "cannot reach localhost:5001");
    fails("localhost:5000/app:arm64", "it is for linux/arm64, and machines are linux/amd64");
    let stored = world.sh(&format!("echo -n registry/docker/registry/v2/blobs/sha256/*/{layer}/data"));
    world.sh(&format!("cp {stored} whole; printf damaged | dd of={stored} bs=1 seek=5000 conv=notrunc"));
    fails("localhost:5000/app:amd64", "layer 1 of 2 is damaged");
    world.sh(&format!("cp whole {stored}; mkdir shared"));

    world.run("sandbox create web --image localhost:5000/app:amd64 --mount shared:/shared");
    assert_is_the_layout(&world);
    assert_eq!(sh(&world, "", "touch /shared/a; stat -c %u /shared/a; cat /etc/hostname"), "1000\nweb\n");
    let overlay = "mkdir -p /o/a /o/b /o/c; mount -t overlay -o lowerdir=/o/a:/o/b none /o/c; grep -c ^overlay /proc/modules";
    assert_eq!(sh(&world, "--user root", overlay), "1\n");
    assert_has(&world.try_run("exec web --user absent -- id").stderr, "no user named");

    let listed = || fields(&world.json("image ls"), &["name", "default", "sandboxes"]);
    assert_eq!(listed(), ["debian-13+redis-server true []", "localhost:5000/app:amd64 false [\"web\"]"]);
    assert_eq!(world.try_run("image rm localhost:5000/app:amd64").code, 1);
    world.run("image rm localhost:5000/app:amd64 -y");
    assert_eq!(listed().len(), 1);
    world.run("rewind web --to 0 --boot -y");
    assert_is_the_layout(&world);
}

#[test]
fn a_registry_with_tls_tokens_platforms_redirects_and_outages_is_read_with_a_credential_helper() {
    let (mut world, _servers) = crate::network::outside();
    layout(&world, "../tmp/layout", "amd64");
    let create = "sandbox create web --image a.test/team/app";
    assert_has(&world.try_run(create).stderr, "cannot reach a.test");
    world.set("SSL_CERT_FILE", world.path("tmp/authority.pem").to_str().unwrap());
    assert_has(&world.try_run(create).stderr, "docker login a.test");

    world.sh(r#"mkdir ~/.docker; printf '\xef\xbb\xbf{"credsStore": "test"}\r\n' > ~/.docker/config.json
        printf '#!/bin/sh\ngrep -qx a.test && echo %q' '{"Username": "me", "Secret": "p@ss"}' > docker-credential-test; chmod +x docker-*"#);
    world.set("PATH", &format!("{}:/usr/bin:/bin", world.project().display()));
    assert_eq!(world.json(create)["image"], "a.test/team/app:latest");
    assert_has(&world.read("tmp/asked.log"), "blob from 5000");
    assert_is_the_layout(&world);
}

#[test]
fn layouts_archives_and_root_filesystems_are_told_apart_and_checked() {
    let world = World::with_image();
    let layer = layout(&world, "layout", "amd64");
    world
        .sh("skopeo --insecure-policy copy oci:layout:v1 docker-archive:saved.tar:app:v1; gzip -1 saved.tar");
    for image in ["layout:v1", "saved.tar.gz"] {
        world.run(&format!("sandbox create web --image {image}"));
        assert_is_the_layout(&world);
        world.run("sandbox rm web -y");
    }
    world.sh(&format!(
        "mkdir -p root/bin foreign empty; cp /bin/busybox root/bin/echo; tar -cf root.tar -C root .; head -c 100000 root.tar > cut.tar
        cp /bin/busybox foreign/program; printf '\\267' | dd of=foreign/program bs=1 seek=18 conv=notrunc; tar -cf foreign.tar foreign
        seq 1000 > text.tar; : > nothing.tar; cp -r layout holed; rm holed/blobs/sha256/{layer}; tar -cf holed.tar -C holed ."
    ));
    let before = world.json("image ls");
    for (image, message) in [
        ("cut.tar", "it is cut short"),
        ("foreign.tar", "it is for another processor"),
        ("text.tar", "is not a whole tar archive"),
        ("nothing.tar", "the archive is empty"),
        ("holed", "layer 1 of 2: it has no blobs/sha256/"),
        ("holed.tar", "layer 1 of 2: it has no blobs/sha256/"),
        ("layout:v2", "it holds these images: v1"),
        ("./empty", "not an OCI layout"),
        ("absent.tar", "does not exist"),
        ("'No Such'", "neither a file nor an image's name"),
    ] {
        assert_has(&world.try_run(&format!("sandbox create web --image {image}")).stderr, message);
    }
    assert_eq!(world.json("image ls"), before);

    // It has no shell, no libc and no /etc.
    world.run("sandbox create web --image root.tar");
    assert_eq!(world.run("exec web -- echo hello"), "hello\n");
    assert_eq!(world.try_run("shell web").code, 127);
}

#[test]
fn without_apt_a_kernel_can_be_supplied() {
    let (donor, mut world) = (World::with_image(), World::new());
    // A kernel's package has the modules, and not their index.
    donor.run("sandbox create web");
    donor.sh(&format!(
        "mkdir -p p/DEBIAN p/usr/lib; \"$BELAY\" cp web:/boot p/; \"$BELAY\" cp web:/usr/lib/modules p/usr/lib/; rm p/usr/lib/modules/*/modules.*
        printf 'Package: linux\\nVersion: 1\\nArchitecture: amd64\\nMaintainer: belay\\nDescription: test\\n' > p/DEBIAN/control
        dpkg-deb -Zgzip -z1 --build p {}/kernel.deb",
        world.project().display()
    ));
    layout(&world, "layout", "amd64");
    world.sh("mkdir few; ln -s \"$(command -v qemu-system-x86_64)\" /bin/sh few/");
    world.set("PATH", world.project().join("few").to_str().unwrap());

    assert_has(&world.try_run("setup -y --image layout").stderr, "machines need gpgv");
    assert_has(
        &world.try_run("setup --image layout --kernel layout/index.json").stderr,
        "it is not a Debian package",
    );
    world.run("setup --image layout --kernel kernel.deb");
    world.run("sandbox create web");
    assert_is_the_layout(&world);
    // The module for this needs another.
    assert_has(&sh(&world, "--user 0", "! mount -t xfs /dev/vda /tmp; cat /proc/modules"), "libcrc32c");
}
