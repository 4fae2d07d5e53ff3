//! Cuts a sandbox's records into pieces by their content, so that a new step changes only a few of them.

use std::collections::HashMap;

use belay_base::error::Result;
use belay_store::{Hash, encode};

use crate::records::{Kind, Record};

const AVERAGE_PIECE: u64 = 16 << 10;
const MAX_PIECE: usize = 128 << 10;
/// How many pieces a list names, on average.
const AVERAGE_LIST: u64 = 64;

/// The pieces so far. Each is a list of records.
#[derive(Default)]
pub(super) struct Cutter {
    open: Vec<Record>,
    open_bytes: usize,
    pieces: Vec<Hash>,
    objects: HashMap<Hash, Vec<u8>>,
}

impl Cutter {
    pub(super) fn add(&mut self, record: Record) -> Result<()> {
        let is_last = Hash::of(&record.bytes).prefix() % AVERAGE_PIECE < record.bytes.len() as u64
            || record.kind == Kind::Header;
        self.open_bytes += record.bytes.len();
        self.open.push(record);
        if is_last || self.open_bytes > MAX_PIECE {
            self.cut();
        }
        Ok(())
    }

    fn cut(&mut self) {
        let bytes = encode(&std::mem::take(&mut self.open));
        self.open_bytes = 0;
        self.pieces.push(Hash::of(&bytes));
        self.objects.insert(Hash::of(&bytes), bytes);
    }

    /// Returns the hashes of the lists of pieces, in order, and the bytes of all lists and pieces.
    pub(super) fn finish(mut self) -> (Vec<Hash>, HashMap<Hash, Vec<u8>>) {
        self.cut();
        let lists = Vec::from_iter(
            self.pieces.split_inclusive(|piece| piece.prefix().is_multiple_of(AVERAGE_LIST)).map(encode),
        );
        let hashes = Vec::from_iter(lists.iter().map(|list| Hash::of(list)));
        self.objects.extend(hashes.iter().copied().zip(lists));
        (hashes, self.objects)
    }
}

#[test]
fn a_record_in_the_middle_of_a_long_history_changes_little() {
    let cut = |added: Option<u32>| {
        let mut cutter = Cutter::default();
        for number in (0..50_000).chain(added).chain(50_000..100_000) {
            cutter.add(Record { kind: Kind::Row, bytes: format!("{number:200}").into_bytes() }).unwrap();
        }
        cutter.finish()
    };
    let ((_, before), (lists, after)) = (cut(None), cut(Some(u32::MAX)));
    let new: usize =
        after.iter().filter(|(hash, _)| !before.contains_key(hash)).map(|(_, bytes)| bytes.len()).sum();
    assert!(
        (1..MAX_PIECE + 20_000).contains(&new) && lists.len() < 50,
        "{new} bytes in {} lists",
        lists.len()
    );
}
