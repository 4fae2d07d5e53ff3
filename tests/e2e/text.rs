//! Files that are not plain UTF-8.

use belay_tests::{Terminal, World};

use crate::dashboard::WIDE;
use crate::{assert_has, assert_refused, fields};

#[test]
fn one_invalid_byte_changes_how_nothing_else_is_read() {
    let world = World::new();
    world.write("project/app.log", "Größe: 10\n価格: 100円\n");
    world.track();
    world.sh(r"printf 'cut \xe4\xbe\n' >> app.log");
    let shown = world.run("diff --side-by-side");
    for part in ["価格: 100円", r"+ cut \xE4\xBE", "not UTF-8", "--encoding"] {
        assert_has(&shown, part);
    }
    assert_has(&world.run("diff --stat"), "1 line added, 0 removed");
    assert_eq!(world.run("search app 'Größe|cut'"), "app.log:1:Größe: 10\napp.log:3:cut \\xE4\\xBE\n");
}

#[test]
fn the_user_names_an_encoding_in_a_flag_or_in_the_dashboard() {
    let world = World::new();
    world.write("project/prices", b"\x89\xbf\x8a\x69 1\n");
    world.track();
    world.run("exec -- sed -i s/1$/2/ prices");
    assert_has(&world.run("diff app 0 --side-by-side --encoding Shift_JIS"), "+ 価格 2");
    assert_eq!(fields(&world.json("search app 価格 --encoding sjis"), &["text"]), ["価格 2"]);
    assert_refused(&world, "diff --encoding klingon", "is not the name of an encoding");

    let terminal = Terminal::open(&world, &[], WIDE);
    terminal.see(&["not UTF-8", "E reads it"]).press("Eshift_jis\r").see(&["+ 価格 2"]).see_no("not UTF-8");
}

#[test]
fn an_ignore_file_excludes_or_is_refused_by_name() {
    let wide = Vec::from_iter("build/\r\nsecret\r\n".encode_utf16().flat_map(u16::to_le_bytes));
    for (bytes, problem) in [
        (&b"# not saved\rbuild/\rsecret\r"[..], None),
        (&[b"\xff\xfe", &wide[..]].concat(), None),
        (&wide, Some("NUL")),
        (b"caf\xe9\nsecret\n", Some("line 1 is not UTF-8")),
    ] {
        let world = World::new();
        world.track();
        world.write("project/deep/.belayignore", bytes);
        world.write("project/deep/secret", "token");
        match problem {
            Some(problem) => ["deep/.belayignore", problem]
                .iter()
                .for_each(|why| assert_refused(&world, "checkpoint", why)),
            None => _ = world.run("checkpoint"),
        }
        assert_ne!(world.try_run("cat app deep/secret --at @").code, 0);
    }
}

#[test]
fn a_step_that_spoils_an_ignore_file_can_be_undone() {
    let world = World::new();
    world.sh("echo secret > .belayignore; echo token > secret");
    world.track();
    world.conversation("one").run(r"printf 'a\0\n\0' >> .belayignore");
    world.run("undo -y");
    assert_eq!(world.sh("cat .belayignore; $BELAY search token --all 2>/dev/null || true"), "secret\n");
}
