//! Fuzzes import by editing the records of a real archive. The hashes and the checksum are then corrected, as anyone
//! who crafts an archive would do.

use std::fs;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use belay_base::error::Result;
use belay_base::fuzzing::edit;
use belay_catalog::archive::Version;
use belay_history::host::Host;
use belay_history::removal::remove_sandbox;
use belay_history::sandbox::{AgentRules, Engine};
use belay_history::view::Moment;
use belay_store::Hash;
use belay_store::testing::{limit_of, with_fuzzing_paths};
use bstr::ByteSlice;

use crate::format::{Decoder, Encoder};
use crate::import::import;
use crate::records::Kind;

static RECORDS: LazyLock<(Vec<Kind>, Vec<Vec<u8>>)> = LazyLock::new(|| {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(include_bytes!("../../../tests/fixtures/format-1/app.belay")).unwrap();
    Decoder::new(&file, u64::MAX)
        .unwrap()
        .map(Result::unwrap)
        .map(|record| (record.kind, record.bytes))
        .unzip()
});
/// Each round corrects at least one level of hashes. This is more than the depth of the archive's trees.
const MENDING_ROUNDS: usize = 6;

pub fn run(input: &[u8]) -> bool {
    let mut records = RECORDS.1.clone();
    edit(&mut records, input);
    mend(&mut records);
    with_engine(|engine, directory| -> Result<()> {
        let (path, around) = (directory.join("archive"), directory.join("around"));
        let file = File::create(&path).unwrap();
        let mut encoder = Encoder::new(&file, Version::One)?;
        RECORDS.0.iter().zip(&records).try_for_each(|(&kind, bytes)| encoder.bytes(kind, bytes))?;
        encoder.finish()?;
        fs::create_dir(&around).unwrap();
        let imported = import(engine, &path, Some("copy".parse()?), None, &around);
        let made = Vec::from_iter(fs::read_dir(&around).unwrap().map(|entry| entry.unwrap().file_name()));
        assert_eq!(made, &["copy"][..usize::from(imported.is_ok())]);
        assert_eq!(fs::read_dir(directory).unwrap().count(), 2);
        let sandbox = imported?;
        let read = sandbox.timeline().and_then(|timeline| {
            let files = |number| sandbox.files(Moment::Checkpoint(number))?.census().map(drop);
            timeline.checkpoints.iter().try_for_each(|checkpoint| files(checkpoint.id.number()))
        });
        remove_sandbox(&sandbox).unwrap();
        read
    })
    .is_ok()
}

/// Updates each reference to an edited object with the object's new hash.
fn mend(records: &mut [Vec<u8>]) {
    let first = RECORDS.0.partition_point(|&kind| kind < Kind::Object);
    let mut names = Vec::from_iter(RECORDS.1[first..].iter().map(|object| Hash::of(object)));
    for _ in 0..MENDING_ROUNDS {
        for (name, index) in names.iter_mut().zip(first..) {
            let new = Hash::of(&records[index]);
            let old = std::mem::replace(name, new);
            if old != new {
                for record in &mut *records {
                    *record = record.replace(old.0, new.0).replace(hex::encode(old.0), hex::encode(new.0));
                }
            }
        }
    }
}

fn with_engine<T>(work: impl FnOnce(&Engine, &Path) -> T) -> T {
    with_fuzzing_paths(|store, directory| {
        let host = Host { limits: limit_of(64 << 20), ..Host::new(store.to_owned(), PathBuf::new()) };
        work(&belay_engine::wiring::open(host, AgentRules::NONE).unwrap(), directory)
    })
}

#[test]
fn seeds_are_understood_and_past_findings_do_no_harm() {
    belay_base::fuzzing::replay("archive", run);
}
