//! Access lists, capabilities, attributes and hard links come back with their files.

use belay_tests::World;

use crate::fields;

#[test]
fn access_lists_come_back_and_the_group_gains_nothing() {
    for world in [World::new(), World::new().unprivileged()] {
        world.sh("mkdir storage shared; touch secret plain shared/old; chmod 600 secret; setfacl -m u:1234:rw secret
            setfacl -m u:33:rwx -m d:u:33:rwx storage shared; touch storage/inherits");
        let lists = || world.sh("find . | sort | xargs getfacl -n");
        let before = lists();
        world.track();
        for line in [
            "echo oops >> secret; rm -r storage shared/old",
            "setfacl -b secret; setfacl -k storage; setfacl -m u:9:r plain",
            "setfacl -m u:1234:r -m m::rw secret",
        ] {
            for way_back in ["undo -y", "rewind --to 0 -y"] {
                world.run(&format!("exec -- sh -c '{line}'"));
                world.run(way_back);
                assert_eq!(lists(), before, "{line}; {way_back}");
            }
        }
        world.sh("setfacl --set u::rw,g::-,m::rw,o::- secret");
        assert_eq!(fields(&world.json("diff")["files"], &["change", "path"]), ["metadata secret"]);
    }
}

/// A user namespace gives any user the right to set them.
#[test]
fn capabilities_come_back_and_do_not_come_from_an_archive() {
    let world = World::new();
    let script = "cp /bin/true server; setcap cap_net_bind_service=ep server; $BELAY sandbox create app --folder . >&2
        $BELAY exec -- rm server; $BELAY undo -y >&2; getcap server
        $BELAY export app ../app.belay >&2; $BELAY import ../app.belay --name other --folder ../other >&2; getcap ../other/server";
    world.write("script", script);
    assert_eq!(world.sh("unshare -Ur bash -e ../script"), "server cap_net_bind_service=ep\n");
}

#[test]
fn a_restore_on_a_machines_disk_keeps_attributes_and_hard_links() {
    let world = World::with_image();
    world.run("sandbox create web");
    // Python has the calls, and the image has no tool for them. The list gives user 33 all rights.
    let prepare = r#"mkdir -p /srv/d/sub; cd /srv/d; echo 1 | tee a plain program > ../stays; ln a sub/b; ln ../stays linked
        python3 -c 'import os, struct
acl = struct.pack("<I" + "HHi" * 5, 2, 1, 7, -1, 2, 7, 33, 4, 0, -1, 16, 7, -1, 32, 0, -1)
for path, name, value in [("a", "user.note", b"two\nlines"), ("a", "system.posix_acl_access", acl), (".", "system.posix_acl_default", acl),
        ("sub", "user.note", b"kept"), ("program", "security.capability", struct.pack("<5I", 0x2000001, 1024, 0, 0, 0))]:
    os.setxattr(path, name, value)'"#;
    let look = r#"cd /srv; python3 -c 'import glob, os
for path in sorted(glob.glob("**", recursive=True)):
    print(path, os.stat(path).st_mode, os.path.isfile(path) and os.stat(path).st_nlink, {name: os.getxattr(path, name) for name in sorted(os.listxattr(path))})'"#;
    world.inside("web", prepare);
    let before = world.inside("web", look);
    world.run("checkpoint web --label good");
    for damage in [
        "rm -r /srv/d",
        r#"cd /srv/d; rm sub/b plain; python3 -c 'import os; os.removexattr("program", "security.capability"); os.setxattr("sub", "user.new", b"")'"#,
    ] {
        world.inside("web", damage);
        world.run("restore web /srv/d --from good -y");
        assert_eq!(world.inside("web", look), before, "{damage}");
    }
}
