//! Package diffs against the managers themselves, and against the formats' traps.

use std::collections::BTreeSet;

use belay_tests::World;

use crate::{assert_has, fields};

/// Runs each step, and checks that belay's diff of it is the difference between the manager's own listings.
/// `list` prints a name and a version on each line.
fn agrees(world: &World, ecosystem: &str, list: &str, steps: &[(&str, &str)]) {
    let listed = || world.sh(list).lines().map(str::to_owned).collect::<BTreeSet<_>>();
    world.track();
    for (step, event) in steps {
        let mut expected = listed();
        world.run("checkpoint app");
        world.sh(step);
        let diff = world.json("diff app");
        assert_eq!(diff["unread"], serde_json::json!([]));
        for package in diff["packages"].as_array().unwrap() {
            let version = |side: &str| {
                package[side]
                    .as_str()
                    .map(|version| format!("{} {version}", package["name"].as_str().unwrap()))
            };
            assert_eq!(package["ecosystem"], ecosystem);
            assert!(version("from").is_none_or(|old| expected.remove(&old)), "{package}");
            assert!(version("to").is_none_or(|new| expected.insert(new)), "{package}");
        }
        assert_eq!(expected, listed(), "{step}");
        assert!(
            fields(&diff["packages"], &["change"]).contains(&(*event).to_owned()),
            "{step}: {}",
            diff["packages"]
        );
    }
}

#[test]
fn dpkg_agrees() {
    let world = World::new();
    world.sh(r"mkdir -p root/var/lib/dpkg; for version in 1:1.0~rc1 1:1.0; do p=../tool-$version; mkdir -p $p/DEBIAN $p/etc $p/usr/bin
        echo $version | tee $p/etc/tool > $p/usr/bin/tool; echo /etc/tool > $p/DEBIAN/conffiles
        printf 'Package: tool\nVersion: %s\nArchitecture: all\nMaintainer: belay\nDescription: a\n b\n' $version > $p/DEBIAN/control; dpkg-deb -b $p $p.deb; done");
    let dpkg = "dpkg --root=root --log=/dev/null --force-not-root";
    let list = r"dpkg-query --admindir=root/var/lib/dpkg -W -f '${db:Status-Status} ${Package} ${Version}\n' | sed -n 's/^installed //p'";
    let steps = ["-i ../tool-1:1.0~rc1.deb", "-i ../tool-1:1.0.deb", "-i ../tool-1:1.0~rc1.deb", "-r tool"]
        .map(|step| format!("{dpkg} {step}"));
    agrees(
        &world,
        "deb",
        list,
        &[(&steps[0], "added"), (&steps[1], "upgraded"), (&steps[2], "downgraded"), (&steps[3], "removed")],
    );
    assert!(!world.run("diff app").contains("usr/bin/tool"), "the package's own files are folded");
}

#[test]
fn rpm_agrees() {
    let world = World::new();
    world.sh(r#"for version in 1.9 1.10; do printf 'Name: tool\nEpoch: 2\nVersion: %s\nRelease: 1\nSummary: a\nLicense: MIT\nBuildArch: noarch\n%%description\n%%files\n' $version > ../spec
        rpmbuild --quiet -bb --define "_topdir $HOME/rpm" ../spec; done"#);
    let rpm = "rpm --dbpath $PWD/var/lib/rpm";
    let install = |version: &str| {
        format!("{rpm} -U --justdb --nodeps ../rpm/RPMS/noarch/tool-{version}-1.noarch.rpm 2>&1")
    };
    let list = format!(r"{rpm} -qa --qf '%{{NAME}} %{{EVR}}\n'");
    agrees(
        &world,
        "rpm",
        &list,
        &[
            (&install("1.9"), "added"),
            (&install("1.10"), "upgraded"),
            (&format!("{rpm} -e --justdb tool"), "removed"),
        ],
    );
}

#[test]
fn pip_agrees() {
    let world = World::new();
    world.sh("/usr/bin/python3 -m venv .venv");
    let pip = |step: &str| format!(".venv/bin/pip -q --disable-pip-version-check {step}");
    let list =
        ".venv/bin/pip --disable-pip-version-check list --format=freeze | sed 's/==/ /' | tr A-Z_ a-z-";
    let steps = [
        "install python-dateutil==2.8.2 six==1.9.0 typing_extensions==4.12.2",
        "install six==1.16.0",
        "uninstall -y python-dateutil",
    ]
    .map(pip);
    agrees(&world, "pypi", list, &[(&steps[0], "added"), (&steps[1], "upgraded"), (&steps[2], "removed")]);
    assert!(!world.run("diff app").contains("dateutil/parser"), "the package's own files are folded");
}

#[test]
fn npm_and_pnpm_agree() {
    let world = World::new();
    let npm = |step: &str| format!("npm --no-audit --no-fund --no-update-notifier --silent {step}");
    world.sh(&format!("echo '{{}}' > package.json; {}", npm("install --prefix ../tools pnpm@9.15.9")));
    let list = r"npm ls --all --parseable --long | sed -n 's/.*node_modules.*:\(.\+\)@\([^:]*\).*/\1 \2/p'";
    let steps = [
        "install is-odd@3.0.1 is-number@7.0.0 @types/ms@0.7.34 semver@7.5.4",
        "install semver@7.6.3",
        "uninstall is-odd",
    ]
    .map(npm);
    agrees(&world, "npm", list, &[(&steps[0], "added"), (&steps[1], "upgraded"), (&steps[2], "removed")]);

    world.run("checkpoint app");
    world.sh("mkdir web; cd web; echo '{}' > package.json; ../../tools/node_modules/.bin/pnpm add --silent is-odd@3.0.1");
    let found = fields(&world.json("diff app")["packages"], &["location", "name", "to"]);
    assert_eq!(found, ["web/node_modules is-number 6.0.0", "web/node_modules is-odd 3.0.1"]);
}

#[test]
fn cargo_agrees() {
    let world = World::new();
    // The toolchain's own programs, since rustup's stand-ins would look for it in the scratch home.
    let cargo =
        format!("PATH={}:$PATH cargo", std::path::Path::new(env!("CARGO")).parent().unwrap().display());
    world.sh(&format!("{cargo} new -q --vcs none ../tool"));
    let install = |version: &str| {
        format!(
            "sed -i 's/^version.*/version = \"{version}\"/' ../tool/Cargo.toml; {cargo} install -q --debug --root . --path ../tool"
        )
    };
    let list = format!(r"{cargo} install --list --root . | sed -n 's/^\([^ ]*\) v\([^ :]*\).*/\1 \2/p'");
    let remove = format!("{cargo} uninstall -q --root . tool");
    agrees(
        &world,
        "cargo",
        &list,
        &[(&install("1.0.0-rc.1"), "added"), (&install("1.0.0"), "upgraded"), (&remove, "removed")],
    );
}

#[test]
fn go_agrees() {
    let world = World::new();
    // A module proxy in a directory, so that the programs have versions.
    world.sh(r#"mkdir -p bin ../proxy/tool.test/cli/@v; cd ../proxy; for version in v1.9.0 v1.10.0; do source=tool.test/cli@$version at=tool.test/cli/@v; mkdir $source
        echo 'module tool.test/cli' | tee $source/go.mod > $at/$version.mod; echo 'package main; func main() {}' > $source/main.go
        echo "{\"Version\":\"$version\"}" > $at/$version.info; echo $version >> $at/list
        /usr/bin/python3 -c 'import sys, zipfile; z = zipfile.ZipFile(sys.argv[1], "w"); [z.write(f) for f in sys.argv[2:]]; z.close()' $at/$version.zip $source/*; done"#);
    let install = |version: &str| {
        format!(
            "GOFLAGS=-modcacherw GOBIN=$PWD/bin GOSUMDB=off GOPROXY=file://$HOME/proxy go install tool.test/cli@{version}"
        )
    };
    let list = "go version -m bin | awk '$1 == \"mod\" { print $2, $3 }'";
    agrees(
        &world,
        "golang",
        list,
        &[(&install("v1.9.0"), "added"), (&install("v1.10.0"), "upgraded"), ("rm bin/cli", "removed")],
    );
}

#[test]
fn gem_agrees() {
    let world = World::new();
    world.sh(r#"cd ..; touch tool.rb; for version in 1.0.0.rc1 1.0.0; do
        echo "Gem::Specification.new('my-tool', '$version') { |s| s.summary = 'a'; s.authors = ['belay']; s.files = ['tool.rb'] }" > tool.gemspec; gem build tool.gemspec 2>&1; done"#);
    let gem = |step: &str| format!("GEM_HOME=$PWD/gems gem {step}");
    let list = gem(r"list -e my-tool | tr -d '(),' | awk '{ for (i = 2; i <= NF; i++) print $1, $i }'");
    let upgrade = gem("install -N -l ../my-tool-1.0.0.gem") + ";" + &gem("uninstall my-tool -v 1.0.0.rc1");
    agrees(
        &world,
        "gem",
        &list,
        &[
            (&gem("install -N -l ../my-tool-1.0.0.rc1.gem"), "added"),
            (&upgrade, "upgraded"),
            (&gem("uninstall my-tool"), "removed"),
        ],
    );
}

#[test]
fn databases_are_read_past_their_traps_wherever_they_lie() {
    let world = World::new();
    world.track();
    world.sh(r#"put() { mkdir -p "$(dirname "$1")"; printf "$2" > "$1"; }
        put alpine/lib/apk/db/installed 'P:musl\nV:1.2.4-r2\np:so:libc\nF:lib\nR:ld.so\n\nP:zlib\nV:1.3-r0\n'
        put arch/var/lib/pacman/local/a-b-1.0-2/desc '%%NAME%%\na-b\n\n%%VERSION%%\n1.0-2\n'
        put env/conda-meta/numpy-2.0-0.json '{"name": "numpy", "version": "2.0", "files": []}'
        put brew/Cellar/jq/1.7_1/INSTALL_RECEIPT.json '{}'; put brew/Caskroom/app/3.1/app.bin ''
        put slim/var/lib/dpkg/status.d/base 'Package: base\nVersion: 12\n'; put slim/var/lib/dpkg/status.d/base.md5sums 'x'
        put deb/var/lib/dpkg/status 'Package: gone\nStatus: deinstall ok config-files\nVersion: 1\n\nPackage: here\nStatus: deinstall ok installed\nVersion: 2\n\nPackage:\n'
        put py/site-packages/My._Pkg-1.0.DIST-INFO/METADATA 'Name: My._Pkg\r\nVersion: 1.0\r\n\r\nVersion: 9'
        put py/site-packages/bare-0.3-py3.8.egg-info ''; put py/site-packages/pip/_vendor/six-1.dist-info/METADATA 'Name: six'
        put node_modules/alias/package.json '\xef\xbb\xbf{"name": "real", "version": "1.0.0", "author": []}'
        put node_modules/alias/test/node_modules/stub/package.json '{"name": "stub", "version": "0.0.0"}'
        put node_modules/broken/package.json '{"name":'; put suse/usr/lib/sysimage/rpm/Packages.db 'x'; put bad/var/lib/rpm/rpmdb.sqlite 'not a database at all'"#);
    let diff = world.json("diff app");
    let expected = [
        "deb deb here 2",
        "deb slim base 12",
        "apk alpine musl 1.2.4-r2",
        "apk alpine zlib 1.3-r0",
        "alpm arch a-b 1.0-2",
        "pypi py/site-packages bare 0.3",
        "pypi py/site-packages my-pkg 1.0",
        "conda env numpy 2.0",
        "npm node_modules real 1.0.0",
        "brew brew app 3.1",
        "brew brew jq 1.7_1",
    ];
    assert_eq!(fields(&diff["packages"], &["ecosystem", "location", "name", "to"]), expected);
    assert_eq!(
        fields(&diff["unread"], &["path"]),
        [
            "bad/var/lib/rpm/rpmdb.sqlite",
            "suse/usr/lib/sysimage/rpm/Packages.db",
            "node_modules/broken/package.json"
        ]
    );
    assert_has(&world.run("diff app"), "unread: node_modules/broken/package.json: it is not JSON");
}

#[test]
fn the_isolated_layouts_of_bun_deno_and_yarn_are_listed() {
    let world = World::new().with_javascript_tools();
    world.track();
    for (directory, install) in [
        ("bun", "bun install --linker isolated"),
        ("deno", "DENO_TLS_CA_STORE=system,mozilla deno install"),
        (
            "yarn",
            "touch yarn.lock; YARN_NPM_REGISTRY_SERVER=$(npm config get registry) YARN_NODE_LINKER=pnpm YARN_ENABLE_TELEMETRY=0 yarn install",
        ),
    ] {
        let manifest = r#"{"dependencies": {"is-odd": "3.0.1", "@types/ms": "0.7.34"}}"#;
        world.write(&format!("project/{directory}/package.json"), manifest);
        world.sh(&format!("$BELAY checkpoint; cd {directory}; {install}"));
        let found = fields(&world.json("diff app")["packages"], &["name", "to"]);
        assert_eq!(found, ["@types/ms 0.7.34", "is-number 6.0.0", "is-odd 3.0.1"], "{directory}");
        assert!(!world.run("diff app").contains("index.js"), "{directory}");
    }
}
