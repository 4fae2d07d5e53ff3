//! `belay export` and `belay import`.

use belay_tests::World;
use serde_json::{Value, json};

use crate::inventory::{Times, inventory};
use crate::machine::{SERVICES, ask_in};
use crate::{assert_has, assert_refused, fields};

const MAGIC: usize = 16;
const OBJECT: u8 = 4;
type Records = Vec<(u8, Vec<u8>)>;

/// By the documented format alone.
fn unpack(archive: &[u8]) -> Records {
    let plain = zstd::decode_all(&archive[MAGIC..archive.len() - 32]).unwrap();
    let (mut rest, mut records) = (&plain[..], Vec::new());
    while let [kind, a, b, c, d, more @ ..] = rest {
        let (bytes, next) = more.split_at(u32::from_le_bytes([*a, *b, *c, *d]) as usize);
        records.push((*kind, bytes.to_vec()));
        rest = next;
    }
    records
}

fn pack(records: &Records) -> Vec<u8> {
    let record =
        |(kind, bytes): &(u8, Vec<u8>)| [&[*kind][..], &(bytes.len() as u32).to_le_bytes(), bytes].concat();
    let plain: Vec<u8> = records.iter().flat_map(record).collect();
    let body = [&b"belay archive 2\n"[..], &zstd::encode_all(&plain[..], 1).unwrap()].concat();
    [&body[..], blake3::hash(&body).as_bytes()].concat()
}

/// Replaces `old` in every record, and mends the hashes of all that refers to an object that changed.
fn replace(records: &mut Records, old: &[u8], new: &[u8]) {
    for index in 0..records.len() {
        let (kind, bytes) = &mut records[index];
        let before = blake3::hash(bytes);
        *bytes = bstr::ByteSlice::replace(&bytes[..], old, new);
        let after = blake3::hash(bytes);
        if *kind == OBJECT && before != after {
            replace(records, before.as_bytes(), after.as_bytes());
            replace(records, before.to_hex().as_bytes(), after.to_hex().as_bytes());
        }
    }
}

#[test]
fn a_folder_arrives_with_its_history_log_and_spans() {
    let (world, other) = (World::new(), World::new());
    world.sh("mkdir d; echo 1 > d/a; ln d/a hard; ln -s d link; printf x > $'\\xff'; truncate -s 9M sparse");
    world.track();
    let first = inventory(&world.project(), Times::With);
    world.run("exec -- touch abandoned");
    world.run("undo -y --note no");
    world.run("sandbox retain --last 7");
    world.work("tidy", &["rm link"], "All tests pass.");
    world.run("run accept app-run-1");
    world.sh("echo unsaved > late");
    let (file, head) = (other.path("app.belay"), world.json("log verify")["head"].clone());
    assert_has(&world.try_run(&format!("export app {file:?}")).stderr, "credentials");
    assert_refused(&world, &format!("export app {file:?}"), "exists");

    // So that no row gets the number that it had.
    other.sh("mkdir own; \"$BELAY\" sandbox create own --folder own; \"$BELAY\" exec own -- true");
    assert_eq!(other.json("import ../app.belay")["retention"]["last"], 7);
    assert_eq!(inventory(&other.path("project/app"), Times::With), inventory(&world.project(), Times::With));
    let trace = format!("trace show {}", world.json("checkpoint ls")[1]["trace_id"]);
    for line in ["checkpoint ls app", "trace ls app", &trace, "run ls app", "history app link"] {
        assert_eq!(other.json(line), world.json(line), "{line}");
    }
    assert_eq!(other.json(&format!("log verify app --head {head}"))["ok"], true);
    assert_eq!(other.json("undo app -y")["command"], "rm link");
    other.run("rewind app --to 0 --exact-times -y");
    assert_eq!(inventory(&other.path("project/app"), Times::With), first);

    assert_refused(&other, "import ../app.belay", "--name");
    assert_refused(&other, "import ../app.belay --name own2 --folder own/../app", "not an empty directory");
    other.run("import ../app.belay --name twin");
    other.run("sandbox rm app -y");
    assert_eq!(other.run("cat twin late --at @"), "unsaved\n");
    assert_eq!(other.json(&trace).as_array().unwrap().len(), world.json(&trace).as_array().unwrap().len());
}

#[test]
fn an_archive_that_is_damaged_or_forged_is_refused_and_leaves_nothing() {
    let (world, other) = (World::new(), World::new());
    world.sh("mkdir QQ; echo contents > QQ/WWWW; touch tool; chmod 4755 tool");
    world.track();
    world.run("exec -- touch later");
    world.run("export app ../whole");
    // The other store has these bytes, and the archive must still bring its own.
    other.sh("mkdir own; echo contents > own/secret; \"$BELAY\" sandbox create own --folder own");
    let whole = std::fs::read(world.path("whole")).unwrap();
    let forged = |change: &dyn Fn(&mut Records)| {
        let mut records = unpack(&whole);
        change(&mut records);
        pack(&records)
    };
    let renamed = |old: &str, new: &str| forged(&|records| replace(records, old.as_bytes(), new.as_bytes()));
    let with_cell = |table: &str, column: usize, value: Value| {
        forged(&|records| {
            let (_, bytes) = records
                .iter_mut()
                .rfind(|(_, bytes)| bytes.starts_with(format!("{{\"table\":\"{table}\"").as_bytes()))
                .unwrap();
            let mut row: Value = serde_json::from_slice(bytes).unwrap();
            row["cells"][column] = value.clone();
            *bytes = row.to_string().into_bytes();
        })
    };
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    let packs = other.sh("ls ../store/packs");
    for (archive, why) in [
        (Vec::new(), "not one of belay's archives"),
        (whole[..whole.len() - 1].to_vec(), "checksum"),
        (flipped, "checksum"),
        ([&b"belay archive 3\n"[..], &whole[MAGIC..]].concat(), "newer belay"),
        (renamed("\x02QQ", "\x02.."), "a name that is no file's"),
        (renamed("\x04WWWW", "\x04../x"), "a name that is no file's"),
        (renamed("\x04tool", "\x02QQ"), "not in order"),
        (renamed("\"name\":\"app\"", "\"name\":\"../up\""), "not a sandbox name"),
        (renamed("\"head\":1", "\"head\":5"), "lacks its own head"),
        (forged(&|records| records.retain(|(_, bytes)| bytes != b"contents\n")), "data that it lacks"),
        (renamed("contents\n", "contents and more\n"), "a file of the wrong size"),
        (renamed("contents\n", "less\n"), "a file of the wrong size"),
        (with_cell("checkpoints", 2, json!(1)), "not one tree"),
        (with_cell("commands", 6, json!(77)), "not one tree"),
        (with_cell("commands", 3, json!("now")), "cannot be"),
        (renamed("\"table\":\"log\"", "\"table\":\"packs\""), "cannot be"),
    ] {
        other.write("archive", archive);
        assert_refused(&other, "import ../archive", why);
        assert_eq!(
            (other.sh("ls"), fields(&other.json("sandbox ls"), &["name"])),
            ("own\n".to_owned(), vec!["own".to_owned()])
        );
    }
    assert_eq!(other.sh("ls ../store/packs"), packs);

    other.write("archive", renamed("touch later", "touch other"));
    assert_has(&other.try_run("import ../archive").stderr, "lost their set-user-id");
    assert_eq!(other.sh("stat -c %a app/tool"), "755\n");
    assert_has(&other.try_run("log verify app").stdout, "was changed");
}

#[test]
fn a_name_that_claims_to_be_a_hard_link_still_gets_the_bytes_that_are_shown() {
    let world = World::new();
    world.sh("echo one > QQ; ln QQ QQ2; echo two > WW; ln WW WW2");
    world.track();
    world.run("export app ../whole");
    let mut records = unpack(&std::fs::read(world.path("whole")).unwrap());
    // The group's name is an option, so it has a 1 before its length.
    replace(&mut records, b"\x01\x02WW", b"\x01\x02QQ");
    assert_ne!(records, unpack(&std::fs::read(world.path("whole")).unwrap()));
    world.write("forged", pack(&records));
    world.run("import ../forged --name copy --folder ../copy");
    assert_eq!(world.sh("cd ../copy; cat QQ QQ2 WW WW2"), "one\none\ntwo\ntwo\n");
}

#[test]
fn a_running_machine_resumes_in_an_empty_store_with_private_mounts_and_no_network() {
    let (world, other) = (World::with_image().isolated(), World::new().isolated());
    world.sh("echo shared > note");
    world.run("sandbox create web --mount .:/work --allow example.test --publish 8080:6379");
    world.inside("web", SERVICES);
    assert_eq!(ask_in(&world, "web", "counter", ""), "1");
    assert_has(
        &world.try_run(&format!("export web {:?}", other.path("web.belay"))).stderr,
        "memory can hold credentials",
    );
    assert_eq!(ask_in(&world, "web", "counter", ""), "2");

    let imported = other.json("import ../web.belay");
    assert_eq!([&imported["network"], &imported["published"]], [&json!([]); 2]);
    assert_eq!(ask_in(&other, "web", "counter", ""), "2");
    assert_eq!(ask_in(&other, "web", "client", "incr b"), ":3");
    assert_eq!(other.inside("web", "cat /work/note; echo own > /work/note"), "shared");
    assert_eq!(world.read("project/note"), "shared\n");

    world.run(&format!("export web {:?} --no-memory", other.path("disk.belay")));
    other.run("import ../disk.belay --name disk");
    assert_eq!(other.inside("disk", "cat /work/note; test -p to-client; ! pgrep redis"), "shared");
    assert_eq!(other.json("rewind disk -y --to 0")["resumed"], false);
}
